"""What every reader yields, and how a document's text is found in it."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

# The longest novels are under 10 MiB. A larger record is nearly always a file with no line breaks.
MAX_RECORD_BYTES = 64 * 2**20
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB; split it into several documents"


class BadRecord(Exception):
    """One record is unusable, but those after it can still be read."""


@dataclass(frozen=True)
class Passage:
    """A plain text file, or a stretch of one too large to tokenize at once."""

    text: str
    first: bool = True
    last: bool = True


class Record(NamedTuple):
    place: str  # such as "line 7"
    # Bytes are a line of JSON. Parsing it is left to the workers, so that one reader can feed many of them.
    content: bytes | dict[str, Any] | Passage | BadRecord
    size: int


def text_fields(present: Collection[str], wanted: str) -> list[str]:
    """The fields whose values, joined by a line break, are the document."""
    if wanted in present:
        return [wanted]
    spellings = {name.strip().lower(): name for name in present}
    if wanted.lower() in spellings:
        return [spellings[wanted.lower()]]
    if wanted == "text" and {"title", "content"} <= spellings.keys():  # Open-Llama's records
        return [spellings["title"], spellings["content"]]
    listed = ", ".join(repr(name[:60]) for name in list(present)[:30]) or "none"
    raise BadRecord(f"there is no field {wanted!r}; the fields present are {listed}; set data.text_field to one")


def passage_of(content: bytes | dict[str, Any] | Passage | BadRecord, wanted: str) -> Passage:
    if isinstance(content, BadRecord):
        raise content
    if isinstance(content, Passage):
        return content
    fields = _parse(content) if isinstance(content, bytes) else content
    values = {name: fields[name] for name in text_fields(fields, wanted) if fields[name] is not None}
    for name, value in values.items():
        if not isinstance(value, str):
            raise BadRecord(f"field {name!r} holds a {type(value).__name__}, not text; set data.text_field to a string")
    text = "\n".join(values.values())
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"the text holds half a character ({text[error.start]!r}); repair the record") from None
    return Passage(text)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line.decode().removeprefix("\ufeff"), strict=False)  # joined files keep their marks
    except UnicodeDecodeError as error:
        raise BadRecord(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"it is not valid JSON ({reason}); each line must hold one whole JSON object") from None
    if value is not None and not isinstance(value, dict):
        raise BadRecord(
            f'it holds a JSON {type(value).__name__}; each record must be an object, as in {{"text": "..."}}'
        )
    return value if value is not None else {"text": None}
