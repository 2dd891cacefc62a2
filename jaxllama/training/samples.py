"""Continues prompts as text: `eval.prompts` during training, and the `generate` command."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxllama.data.encoding import Encoder
from jaxllama.model.blueprint import Weights
from jaxllama.model.sampling import Sampling, generate
from jaxllama.training.engine import Runner
from jaxllama.training.reporting import Line


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Sampler:
    def __init__(
        self,
        runner: Runner,
        encoder: Encoder,
        prompts: Sequence[str],
        seed: int,
        sampling: Sampling,
        new_tokens: int,
        min_capacity: int = 0,
    ) -> None:
        self._tokenizer = tokenizer = encoder.tokenizer
        self._prompts, self._seed, self._new_tokens = prompts, np.uint32(seed), np.int32(new_tokens)
        start = [tokenizer.bos_id or 0] if encoder.add_bos else []
        self._ids = [[*start, *ids] or [tokenizer.eos_id or 0] for ids in map(tokenizer.encode_prompt, prompts)]
        longest_prompt = max(map(len, self._ids), default=1)
        self.longest = longest_prompt + new_tokens
        _, rows = runner.layout.batch_shape(max(1, len(prompts)), 0)
        self._tokens = np.zeros((rows, _power_of_two(max(16, longest_prompt))), np.int32)
        self._lengths = np.zeros(rows, np.int32)
        for row, ids in enumerate(self._ids):
            self._tokens[row, : len(ids)], self._lengths[row] = ids, len(ids)
        capacity = _power_of_two(max(16, self.longest, min_capacity))
        stop_ids = (*sampling.stop_ids, *[tokenizer.eos_id or 0] * (tokenizer.eos_id is not None))
        sampling = dataclasses.replace(sampling, stop_ids=stop_ids, known_ids=tokenizer.vocab_size)

        def sample(
            weights: Weights, tokens: jax.Array, lengths: jax.Array, count: jax.Array, seed: jax.Array
        ) -> jax.Array:
            model = runner.blueprint.assemble(runner.blueprint.compute_copy(weights))
            return generate(model, tokens, lengths, count, jax.random.key(seed), capacity, sampling)

        self._sample = runner.jit(sample, out_shardings=runner.layout.replicated)

    def continuations(self, weights: Weights) -> list[str]:
        if not self._prompts:
            return []
        rows = np.asarray(self._sample(weights, self._tokens, self._lengths, self._new_tokens, self._seed))
        # Decoded with the prompt, or the space before the first new word would be lost.
        decode = self._tokenizer.decode
        return [
            decode([*ids, *row[row >= 0]]).removeprefix(decode(ids)) for ids, row in zip(self._ids, rows, strict=False)
        ]

    def lines(self, step: int, weights: Weights) -> Iterator[Line]:
        for index, (prompt, text) in enumerate(zip(self._prompts, self.continuations(weights), strict=True)):
            yield {"kind": "sample", "step": step, "name": str(index), "prompt": prompt, "text": text}
