"""JSON Lines."""

import io
import itertools
from collections.abc import Callable, Iterator

from jaxllama.data.files import File
from jaxllama.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record
from jaxllama.data.readers.streams import BLOCK_BYTES, open_utf8


def read(file: File, text_field: str, on_read: Callable[[int], None]) -> Iterator[Record]:
    with open_utf8(file, on_read) as stream:
        yield from _lines(stream)


def _lines(stream: io.BufferedReader) -> Iterator[Record]:
    for number in itertools.count(1):
        line = stream.readline(MAX_RECORD_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_BYTES:
            yield Record(f"line {number}", BadRecord(TOO_LARGE), 0)
            while line and not line.endswith(b"\n"):
                line = stream.readline(BLOCK_BYTES)
        elif not line.isspace():
            yield Record(f"line {number}", line, len(line))
