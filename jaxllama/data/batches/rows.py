"""Cuts a span of tokens into rows: windows over running text, or whole examples packed together."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.data.corpus import examples
from jaxllama.data.corpus.spans import Span
from jaxllama.data.objectives import Causal, Packed
from jaxllama.data.shuffle import scrambled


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

    def for_evaluation(self) -> "Windows":
        return dataclasses.replace(self, keep_tail=True)

    def start(self, index: int) -> int:
        return self.span.start + index * self.objective.seq_len

    def row(self, index: int, draw: tuple[int, int] = (0, 0)) -> Batch:
        start = self.start(index)
        tokens = self.span.corpus.read(start, min(start + self.objective.seq_len + 1, self.span.stop))
        return self.objective.row(tokens, draw)


@dataclass(frozen=True)
class Packs:
    """Examples go whole into rows, in one fixed random order; one that does not fit starts the next row."""

    span: Span
    objective: Packed

    @functools.cached_property
    def _examples(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and lengths of the span's examples."""
        lengths = self.span.corpus.document_lengths().astype(np.int64)
        starts = np.cumsum(lengths) - lengths
        inside = (self.span.start <= starts) & (starts < self.span.stop)
        return starts[inside], lengths[inside]

    @functools.cached_property
    def _packing(self) -> tuple[np.ndarray, list[int]]:
        """The examples that fit, in order, and the place in that order at which each row begins."""
        _, lengths = self._examples
        room = self.objective.seq_len + 1
        order = np.argsort(scrambled(np.arange(len(lengths))), kind="stable")
        order = order[lengths[order] <= room]
        filled, firsts = np.concatenate([[0], np.cumsum(lengths[order])]), [0]
        while firsts[-1] < len(order):
            firsts.append(int(filled.searchsorted(filled[firsts[-1]] + room, side="right")) - 1)
        return order, firsts

    @property
    def examples(self) -> int:
        return len(self._examples[0])

    @property
    def too_long(self) -> int:
        return self.examples - len(self._packing[0])

    def length_for(self, share: float) -> int:
        """The shortest row in which this share of the examples fits."""
        return int(np.quantile(self._examples[1], share, method="higher")) - 1

    @property
    def count(self) -> int:
        return len(self._packing[1]) - 1

    @property
    def identity(self) -> str:
        return f"{self.span.corpus.fingerprint} {self.span.start}:{self.span.stop} packed {self.objective.seq_len}"

    def for_evaluation(self) -> "Packs":
        return self

    def _members(self, index: int) -> list[tuple[int, int]]:
        (starts, lengths), (order, firsts) = self._examples, self._packing
        return [(int(starts[i]), int(starts[i] + lengths[i])) for i in order[firsts[index] : firsts[index + 1]]]

    def start(self, index: int) -> int:
        return self._members(index)[0][0]

    def row(self, index: int, draw: tuple[int, int] = (0, 0)) -> Batch:
        return self.objective.row(list(map(examples.unmarked, self.span.corpus.read_each(self._members(index)))))


Rows = Windows | Packs


def ranges_by_corpus(identities: Iterable[str]) -> dict[str, list[tuple[int, ...]]]:
    """The spans that the identities of rows name, by their corpus's fingerprint."""
    ranges = collections.defaultdict(list)
    for fingerprint, cut, *_ in map(str.split, identities):
        ranges[fingerprint].append(tuple(map(int, cut.split(":"))))
    return ranges
