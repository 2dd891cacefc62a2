"""Cuts a span of tokens into rows, and turns a row into what the model is to predict."""

from dataclasses import dataclass

import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.data.spans import Span


@dataclass(frozen=True)
class Windows:
    """Row k holds tokens k * seq_len to (k + 1) * seq_len inclusive, so each token but the first is a target once."""

    span: Span
    seq_len: int
    keep_tail: bool = False  # whether the last, short window is a row too

    @property
    def count(self) -> int:
        full, tail = divmod(max(0, self.span.tokens - 1), self.seq_len)
        return full + bool(tail and self.keep_tail)

    @property
    def identity(self) -> str:
        """Equal for equal rows, wherever the files are."""
        return f"{self.span.corpus.fingerprint} {self.span.start}:{self.span.stop} {self.seq_len}"

    def row(self, index: int) -> Batch:
        start = self.span.start + index * self.seq_len
        return causal(self.span.corpus.read(start, min(start + self.seq_len + 1, self.span.stop)), self.seq_len)


def causal(tokens: np.ndarray, seq_len: int) -> Batch:
    """Each position predicts the next token. Padding is marked by its weight, since any id may be a real token."""
    padded = np.zeros(seq_len + 1, np.int32)
    padded[: len(tokens)] = tokens
    weights = np.zeros(seq_len, np.float32)
    weights[: len(tokens) - 1] = 1
    return Batch(padded[:-1], padded[1:], weights)
