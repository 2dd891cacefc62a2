"""`train:N`: a SentencePiece tokenizer learned from a sample of the training text."""

import contextlib
from collections.abc import Iterator, Sequence

from jaxllama.common.console import log
from jaxllama.common.errors import require
from jaxllama.data.catalog import Listing
from jaxllama.data.encoding import Encoder
from jaxllama.data.files import File
from jaxllama.data.readers import formats
from jaxllama.data.settings import DataSettings
from jaxllama.data.shuffle import shuffled
from jaxllama.data.tokenizers import sentence_piece
from jaxllama.data.tokenizers.base import Tokenizer
from jaxllama.data.tokenizers.byte import ByteTokenizer

_CHARACTERS_PER_PIECE = 2000  # 64 MB for Llama's 32,000 pieces
_FILES_AT_LEAST = 64


def _sample(files: Sequence[File], budget: int, reader: Encoder) -> Iterator[str]:
    """The beginnings of files from all over the source."""
    for turn in range(len(files)):
        if budget <= 0:
            return
        file = files[shuffled(turn, len(files), seed=0, epoch=0)]
        allowance = max(budget // min(len(files) - turn, _FILES_AT_LEAST), 2**14)
        with contextlib.closing(formats.read(file, reader.text_field)) as records:  # type: ignore[type-var]
            for text in (p.text for record in records for p in reader.passages([(file.path, record)])[0]):
                yield text[:allowance]
                budget -= min(len(text), allowance)
                allowance -= len(text)
                if allowance <= 0:
                    break


def train(settings: DataSettings, listings: Sequence[Listing], pieces: int) -> Tokenizer:
    for listing in listings:
        require(
            not listing.megatron_prefixes,
            f"{listing.path} is already tokenized, so data.tokenizer={settings.tokenizer} would not match it; "
            "set data.tokenizer to the tokenizer that made it",
        )
    texts = [listing.text_files for listing in listings if listing.text_files]
    require(texts, f"data.tokenizer={settings.tokenizer} needs text in data.train; for synthetic data use 'bytes'")
    log.info(f"training a SentencePiece tokenizer of {pieces:,} pieces")
    reader = Encoder(ByteTokenizer(b"", {}), settings.text_field, False, False, settings.skip_bad_records)
    budget = max(pieces, 1000) * _CHARACTERS_PER_PIECE // len(texts)
    return sentence_piece.train((text for files in texts for text in _sample(files, budget, reader)), pieces)
