"""Which reader reads which file."""

from collections.abc import Callable, Iterator

from jaxllama.data.files import File, reaching
from jaxllama.data.readers import json_files, text
from jaxllama.data.readers.records import Record
from jaxllama.data.readers.streams import suffixes

Reader = Callable[[File, str, Callable[[int], None]], Iterator[Record]]

# Any other suffix is plain text, so that source code needs no list of languages.
READERS: dict[str, Reader] = {".jsonl": json_files.read, ".ndjson": json_files.read, ".json": json_files.read}


def read(file: File, text_field: str, on_read: Callable[[int], None] = lambda count: None) -> Iterator[Record]:
    with reaching(file.path):
        yield from READERS.get(suffixes(file)[0], text.read)(file, text_field, on_read)
