"""Continues or answers `eval.prompts` during training."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.common.console import log
from jaxllama.common.errors import UserError
from jaxllama.data.prepare import prompts
from jaxllama.data.prepare.encoding import Encoder
from jaxllama.data.prepare.prompts import Prompt
from jaxllama.data.settings import DataSettings
from jaxllama.model.blueprint import Weights
from jaxllama.model.sampling import Sampling, generate
from jaxllama.training.callbacks.periodic import Periodic
from jaxllama.training.callbacks.protocol import RunView
from jaxllama.training.engine import ShardedModel


def padded_length(length: int) -> int:
    """A power of two, so that few lengths are compiled."""
    return 1 << (max(16, length) - 1).bit_length()


class Sampler:
    """All the prompts in one program, with no work for the host between tokens."""

    def __init__(self, sharded: ShardedModel, sampling: Sampling) -> None:
        self._layout = sharded.layout

        def sample(weights: Weights, tokens: Any, lengths: Any, count: Any, seed: Any, capacity: int) -> jax.Array:
            model = sharded.blueprint.assemble(sharded.blueprint.compute_copy(weights))
            return generate(model, tokens, lengths, count, jax.random.key(seed), capacity, sampling)

        self._sample = sharded.jit(sample, out_shardings=sharded.layout.replicated, static_argnums=5)

    def continuations(self, weights: Weights, starts: Sequence[list[int]], count: int, seed: int) -> list[list[int]]:
        if not starts:
            return []
        longest = max(map(len, starts))
        _, rows = self._layout.batch_shape(len(starts), 0)
        tokens, lengths = np.zeros((rows, padded_length(longest)), np.int32), np.zeros(rows, np.int32)
        for row, ids in enumerate(starts):
            tokens[row, : len(ids)], lengths[row] = ids, len(ids)
        capacity = padded_length(longest + count)
        drawn = np.asarray(self._sample(weights, tokens, lengths, np.int32(count), np.uint32(seed), capacity))
        return [row[row >= 0].tolist() for row in drawn[: len(starts)]]


@dataclasses.dataclass
class Samples(Periodic):
    sampler: Sampler
    prompts: Sequence[tuple[str, Prompt]]  # as the user wrote it, and as the model reads it
    seed: int

    @classmethod
    def create(
        cls,
        every_steps: int,
        sharded: ShardedModel,
        encoder: Encoder,
        data: DataSettings,
        texts: Sequence[str],
        stop_ids: Sequence[int],
        seed: int,
    ) -> "Samples":
        made = _prompts(encoder.for_prompts(data), texts, is_chat=data.examples == "chat")
        sampling = Sampling(
            temperature=0.7,
            top_k=40,
            stop_ids=(*stop_ids, *(made[0][1].stop_ids if made else ())),
            known_ids=encoder.tokenizer.vocab_size,
            bidirectional_prompt=data.has_prefix,
        )
        return cls(every_steps, None, Sampler(sharded, sampling), made, seed)

    def run(self, view: RunView) -> None:
        drawn = self.sampler.continuations(view._weights, [prompt.ids for _, prompt in self.prompts], 64, self.seed)
        for index, ((text, prompt), ids) in enumerate(zip(self.prompts, drawn, strict=True)):
            fields = {"prompt": text, "text": prompt.text_of(ids)} | ({"role": "assistant"} if prompt.is_chat else {})
            view._write({"kind": "sample", "step": view.step, "name": str(index), **fields})


def _prompts(encoder: Encoder, texts: Sequence[str], *, is_chat: bool) -> list[tuple[str, Prompt]]:
    try:
        if not (is_chat and texts):
            return [(text, prompts.plain(encoder, text)) for text in texts]
        chat = prompts.ChatFormat(encoder)
        return [(text, chat.prompt([{"role": "user", "content": text}])) for text in texts]
    except UserError as error:  # no reason to refuse a run, least of all one that is resuming
        log.warning(f"eval.prompts gives no samples: {error}")
        return []
