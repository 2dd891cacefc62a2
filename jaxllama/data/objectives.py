"""Turns a row of tokens into what the model sees and is scored on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.data.shuffle import noise


@dataclass(frozen=True)
class DocumentMarks:
    """The ids that close or open a document. Text never gives them, even where it spells them."""

    eos_id: int | None
    bos_id: int | None  # if documents have one

    def starts(self, inputs: np.ndarray) -> np.ndarray:
        """Where a document begins. An EOS belongs to the one that it closes."""
        starts = inputs == self.bos_id if self.eos_id is None else np.roll(inputs == self.eos_id, 1)
        if self.eos_id == self.bos_id:  # one id closes a document and then opens the next
            starts &= inputs == self.bos_id
        starts[0] = True
        return starts


def _padded(values: np.ndarray, length: int, dtype: type) -> np.ndarray:
    result: np.ndarray = np.zeros(length, dtype)
    result[: len(values)] = values
    return result


def _segmented(row: Batch, starts: np.ndarray) -> Batch:
    places = np.arange(len(starts), dtype=np.int32)
    positions = places - np.maximum.accumulate(places * starts)
    return row._replace(positions=positions, segments=np.cumsum(starts, dtype=np.int32))


@dataclass(frozen=True)
class Causal:
    """Each position predicts the next token."""

    seq_len: int
    documents: DocumentMarks | None = None  # keeps attention and positions inside each document

    def row(self, tokens: np.ndarray, draw: tuple[int, int] = (0, 0)) -> Batch:
        """`draw` is the seed and the row's number in the run, for an objective that needs chance."""
        padded = _padded(tokens, self.seq_len + 1, np.int32)
        # Padding is marked by its weight, since any id may be a real token.
        row = Batch(padded[:-1], padded[1:], _padded(np.ones(len(tokens) - 1), self.seq_len, np.float32))
        return _segmented(row, self.documents.starts(row.inputs)) if self.documents else row


@dataclass(frozen=True)
class Prefix(Causal):
    """The tokens of a random prefix see each other. With documents masked, each has a prefix of its own."""

    targets_only: bool = True
    reweight: bool = False

    def row(self, tokens: np.ndarray, draw: tuple[int, int] = (0, 0)) -> Batch:
        row, length = super().row(tokens), len(tokens) - 1
        starts = np.flatnonzero(row.positions[:length] == 0).tolist() if self.documents else [0]
        pieces = zip(starts, [*starts[1:], length], strict=True)
        # As in Megatron, a prefix stops short of the token that closes its document.
        choices = [(start, max(1, stop - start - (stop < length))) for start, stop in pieces]
        return self.with_prefixes(row, [(start, start + 1 + noise(*draw, start) % count) for start, count in choices])

    def with_prefixes(self, row: Batch, prefixes: Sequence[tuple[int, int]]) -> Batch:
        in_prefix, weights = np.zeros(self.seq_len, bool), row.weights.copy()
        for start, stop in prefixes:
            in_prefix[start:stop] = True
            if self.targets_only:  # the prefix's last position predicts the first target
                weights[start : stop - 1] = 0
        if self.reweight:  # an early position is a target less often
            weights *= 2 * (self.seq_len - np.arange(self.seq_len, dtype=np.float32)) / (self.seq_len + 1)
        return row._replace(weights=weights, in_prefix=in_prefix)


@dataclass(frozen=True)
class Packed:
    """Whole examples side by side, each computed as if it were alone."""

    seq_len: int
    inputs_see_each_other: bool
    targets_only: bool = True

    def row(self, examples: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
        """An example is its ids, and which of them are targets."""
        ids, is_target = (np.concatenate(arrays) for arrays in zip(*examples, strict=True))
        row, room = Causal(self.seq_len).row(ids), self.seq_len + 1
        starts = np.zeros(room + 1, bool)
        starts[np.cumsum([0, *(len(example) for example, _ in examples)])] = True  # the padding is a segment too
        scored = _padded(is_target | (not self.targets_only), room, bool) & ~starts[:room]
        row = _segmented(row._replace(weights=scored[1:].astype(np.float32)), starts[: self.seq_len])
        return row._replace(in_prefix=_padded(~is_target, room, bool)[:-1]) if self.inputs_see_each_other else row


class Objective(NamedTuple):
    create: Callable[[Any, DocumentMarks | None], Causal | Packed]  # from `DataSettings`
    examples: str = ""  # the kind of record that it packs whole, `pairs` or `chat`; empty for running text
    has_prefix: bool = False  # whether a part of each row is read in both directions


OBJECTIVES = {
    "causal": Objective(lambda data, documents: Causal(data.seq_len, documents)),
    "prefix": Objective(
        lambda data, documents: Prefix(data.seq_len, documents, data.loss_on_targets_only, data.reweight_by_position),
        has_prefix=True,
    ),
    "pairs": Objective(lambda data, _: Packed(data.seq_len, True), examples="pairs", has_prefix=True),
    "chat": Objective(lambda data, _: Packed(data.seq_len, False, data.loss_on_targets_only), examples="chat"),
}
