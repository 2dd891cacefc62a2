"""Cuts a span of tokens into rows."""

from dataclasses import dataclass

from jaxllama.common.batch import Batch
from jaxllama.data.objectives import Causal
from jaxllama.data.spans import Span


@dataclass(frozen=True)
class Windows:
    """Row k holds tokens k * seq_len to (k + 1) * seq_len inclusive, so each token but the first is a target once."""

    span: Span
    objective: Causal
    keep_tail: bool = False  # whether the last, short window is a row too

    @property
    def count(self) -> int:
        full, tail = divmod(max(0, self.span.tokens - 1), self.objective.seq_len)
        return full + bool(tail and self.keep_tail)

    @property
    def identity(self) -> str:
        """Equal for equal rows, wherever the files are."""
        return f"{self.span.corpus.fingerprint} {self.span.start}:{self.span.stop} {self.objective.seq_len}"

    def start(self, index: int) -> int:
        return self.span.start + index * self.objective.seq_len

    def row(self, index: int) -> Batch:
        start = self.start(index)
        return self.objective.row(self.span.corpus.read(start, min(start + self.objective.seq_len + 1, self.span.stop)))
