"""CSV and TSV, as programs and spreadsheets write them. The header row is the first that names the text's column."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator

from jaxllama.common.errors import UserError, require
from jaxllama.data.files import File
from jaxllama.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record, Select
from jaxllama.data.readers.streams import open_utf8

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 50


def read(file: File, select: Select, on_read: Callable[[int], None]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with open_utf8(file, on_read) as stream:
        lines = _lines(file, io.TextIOWrapper(stream, "utf-8", "surrogateescape"))
        if found := _find_header(file, lines, select):
            yield from _records(file, lines, *found, select)


def _lines(file: File, text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
        require(len(line) <= MAX_RECORD_BYTES, f"{file.path}, line {number}: {TOO_LARGE}")
        yield line


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(file: File, lines: Iterator[str], select: Select) -> tuple[int, list[str], str] | None:
    """The header's line number, its names and the delimiter. Nothing for an empty file."""
    closest: tuple[int, str] | None = None
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        readings = sorted(((_cells(line, mark), mark) for mark in _DELIMITERS), key=lambda reading: -len(reading[0]))
        for names, delimiter in readings if line.strip() else ():
            try:
                select(names)
            except BadRecord as error:
                # A title has fewer columns than the header, and the rows below have no more.
                width = sum(bool(name.strip()) for name in names)
                if closest is None or (number <= 5 and closest[0] <= 1 < width):
                    closest = (width, f"{file.path}, line {number}: {error}")
            else:
                # With one column, a spreadsheet quotes only its own delimiter, which the header does not reveal.
                return number, names, delimiter if len(names) > 1 else _NO_DELIMITER
    if closest:
        raise UserError(f"{closest[1]}, or add a header row")
    return None


def _records(
    file: File, lines: Iterator[str], header_line: int, names: list[str], delimiter: str, select: Select
) -> Iterator[Record]:
    columns = {name: names.index(name) for name in select(names)}
    for name in columns:
        require(names.count(name) == 1, f"{file.path}, line {header_line}: two columns are called {name!r}; rename one")
    width = max(index for index, name in enumerate(names, 1) if name.strip())
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    quoting = "put quotes around a cell that holds the delimiter, a quote or a line break, and double its own quotes"
    while True:
        place = f"line {header_line + rows.line_num + 1}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = TOO_LARGE if "field limit" in str(error) else f"the row is malformed ({error}); {quoting}"
            if header_line + rows.line_num > int(place.split()[1]):  # skipping would drop the rows that it swallowed
                raise UserError(f"{file.path}, {place}: {problem}") from None
            yield Record(place, BadRecord(problem), 0)
            continue
        if not "".join(row).strip():
            yield from [Record(place, dict.fromkeys(columns), 0)] * (len(row) > 1 or row == [""])
        elif len(row) <= max(columns.values()) or any(row[max(width, len(names)) :]):
            yield Record(place, BadRecord(f"it has {len(row)} cells, and the header {width}; {quoting}"), 0)
        elif row != names:  # joined files repeat their header
            yield Record(place, {name: row[index] for name, index in columns.items()}, sum(map(len, row)))
