"""Plain text: a file is one document."""

import codecs
import io
import re
from collections.abc import Callable, Collection, Iterator

from jaxllama.common.errors import UserError
from jaxllama.data.files import File
from jaxllama.data.readers import json_files
from jaxllama.data.readers.records import NOT_UTF8, BadRecord, Passage, Record, Select, parsed
from jaxllama.data.readers.streams import blocks_of, open_utf8

_PASSAGE_CHARACTERS = 2**20
# Places to cut that tokenizers cut at too, best first: after a lone line break, after any, before a space.
_CUTS = [re.compile(pattern, re.S) for pattern in (r".*\S\n(?=\S)", r".*\n(?=\S)", r".*\S(?= )", r".*")]


def read(file: File, select: Select, on_read: Callable[[int], None]) -> Iterator[Record]:
    with open_utf8(file, on_read) as stream:
        yield from json_files.lines(stream) if _starts_with_a_record(stream, select) else _passages(file, stream)


def _starts_with_a_record(stream: io.BufferedReader, select: Select) -> bool:
    """JSON Lines under another name, such as Spark's `part-00000`, must not be learned with its braces and escapes."""
    start = stream.peek().lstrip()
    line, is_whole, _ = start.partition(b"\n")
    if not start.startswith(b"{"):
        return False
    if not is_whole and len(line) > 2**12:
        return _has_fields(select, re.findall(r'"(\w+)":', line.decode(errors="replace")))
    try:
        record = parsed(line)
    except BadRecord:
        return False
    return isinstance(record, dict) and _has_fields(select, record)


def _has_fields(select: Select, names: Collection[str]) -> bool:
    try:
        return bool(select(names))
    except BadRecord:
        return False


def _passages(file: File, stream: io.BufferedReader) -> Iterator[Record]:
    """A large file comes in passages, so that it takes little memory and every core can work on it."""
    pending, line, first = "", 1, True
    try:
        for text in _decoded(stream):
            pending += text
            while len(pending) > _PASSAGE_CHARACTERS:
                matches = (pattern.match(pending, _PASSAGE_CHARACTERS // 2, _PASSAGE_CHARACTERS) for pattern in _CUTS)
                cut = next(match.end() for match in matches if match)
                yield Record(f"line {line}", Passage(pending[:cut], first, last=False), cut)
                pending, line, first = pending[cut:], line + pending.count("\n", 0, cut), False
    except _NotText as error:
        place = f"line {line + pending.count(chr(10)) + error.lines_before}"
        if not first:  # its beginning is already tokenized, so it cannot be skipped
            raise UserError(f"{file.path}, {place}: {error}") from None
        yield Record(place, BadRecord(str(error)), 0)
        return
    yield Record(f"line {line}", Passage(pending, first), len(pending))


class _NotText(Exception):
    def __init__(self, message: str, before: bytes) -> None:
        super().__init__(message)
        self.lines_before = before.count(b"\n")


def _decoded(stream: io.BufferedReader) -> Iterator[str]:
    # Line endings are the editor's doing and not the author's, so Windows' read as any other.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    try:
        for block in blocks_of(stream):
            if b"\0" in block:
                advice = "leave it out of the source, or save it as UTF-8"
                raise _NotText(f"a NUL byte shows that this is not a text file; {advice}", block[: block.index(0)])
            yield decoder.decode(block)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _NotText(NOT_UTF8, error.object[: error.start]) from None
