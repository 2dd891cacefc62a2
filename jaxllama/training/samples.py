"""Continues `eval.prompts`, to show what the model writes."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxllama.common.errors import require
from jaxllama.data.encoding import Encoder
from jaxllama.model.blueprint import Weights
from jaxllama.model.sampling import continue_rows
from jaxllama.training.engine import Engine
from jaxllama.training.reporting import Line

_NEW_TOKENS = 64


class Sampler:
    def __init__(self, engine: Engine, encoder: Encoder, prompts: Sequence[str], seed: int) -> None:
        self._tokenizer = tokenizer = encoder.tokenizer
        self._prompts = prompts
        start = [tokenizer.bos_id or 0] if encoder.add_bos else []
        self._ids = [[*start, *ids] or [tokenizer.eos_id or 0] for ids in tokenizer.encode(prompts)]
        for prompt, ids in zip(prompts, self._ids, strict=True):
            require(
                len(ids) < engine.seq_len,
                f"eval.prompts: {prompt[:40]!r} has {len(ids)} tokens, and data.seq_len={engine.seq_len} leaves no "
                "room to continue it; shorten it, or set eval.prompts=''",
            )
        length = min(engine.seq_len, 8 * math.ceil((max(map(len, self._ids), default=0) + _NEW_TOKENS) / 8))
        _, rows = engine.layout.batch_shape(max(1, len(prompts)), 0)
        self._tokens, self._lengths = np.zeros((rows, length), np.int32), np.full(rows, length, np.int32)
        for row, ids in enumerate(self._ids):
            self._tokens[row, : len(ids)], self._lengths[row] = ids, len(ids)

        def sample(weights: Weights, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
            model = engine.blueprint.assemble(engine.blueprint.compute_copy(weights))
            return continue_rows(model, tokens, lengths, tokenizer.vocab_size, jax.random.key(np.uint32(seed)))

        self._sample = engine.jit(sample, out_shardings=engine.layout.replicated)

    def lines(self, step: int, weights: Weights) -> Iterator[Line]:
        rows = np.asarray(self._sample(weights, self._tokens, self._lengths)).tolist() if self._prompts else []
        for index, (prompt, ids, row) in enumerate(zip(self._prompts, self._ids, rows, strict=False)):
            end = [*row, self._tokenizer.eos_id].index(self._tokenizer.eos_id, len(ids))
            # Decoded with the prompt, or the space before the first new word would be lost.
            text = self._tokenizer.decode(row[:end]).removeprefix(self._tokenizer.decode(row[: len(ids)]))
            yield {"kind": "sample", "step": step, "name": str(index), "prompt": prompt, "text": text}
