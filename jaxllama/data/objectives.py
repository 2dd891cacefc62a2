"""Turns a row of tokens into what the model sees and is scored on."""

from dataclasses import dataclass

import numpy as np

from jaxllama.common.batch import Batch


@dataclass(frozen=True)
class DocumentMarks:
    """The ids that close or open a document. Text never gives them, even where it spells them."""

    eos_id: int | None
    bos_id: int | None

    def starts(self, inputs: np.ndarray) -> np.ndarray:
        """Where a document begins. An EOS belongs to the one that it closes."""
        starts = inputs == self.bos_id if self.eos_id is None else np.roll(inputs == self.eos_id, 1)
        starts[0] = True
        return starts


@dataclass(frozen=True)
class Causal:
    """Each position predicts the next token."""

    seq_len: int
    documents: DocumentMarks | None = None  # keeps attention and positions inside each document

    def row(self, tokens: np.ndarray) -> Batch:
        padded = np.zeros(self.seq_len + 1, np.int32)
        padded[: len(tokens)] = tokens
        # Padding is marked by its weight, since any id may be a real token.
        weights = np.zeros(self.seq_len, np.float32)
        weights[: len(tokens) - 1] = 1
        row = Batch(padded[:-1], padded[1:], weights)
        if self.documents is None:
            return row
        starts, places = self.documents.starts(row.inputs), np.arange(self.seq_len, dtype=np.int32)
        positions = places - np.maximum.accumulate(places * starts)
        return row._replace(positions=positions, segments=np.cumsum(starts, dtype=np.int32))
