"""The records of a file: JSON Lines, a JSON array, Parquet, or a spreadsheet's table."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down a header may stand
_SPACE = re.compile(r"\s*")

_Cells = list[tuple[int, list[str]]]  # rows, each with the line on which it starts


class Record(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]


class _Spelled(float):
    """A number that keeps its spelling as text: the answer 1.50 is not the answer 1.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def folded(name: str) -> str:
    return name.strip().lower()


def read_records(path: Path, known: Collection[str]) -> list[Record]:
    """A table's header is the row that has the most of the `known` column names."""
    if path.suffix.lower() == ".parquet":
        return _parquet_records(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            "it is not UTF-8 text. Save it as JSON Lines or 'CSV UTF-8', or if it is Parquet, "
            "end its name in .parquet"
        ) from None
    text = text.replace("\n\ufeff", "\n")  # files that were joined keep their byte-order marks
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"[\s\[]*\{", text):
        return list(_json_records(text))
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    return list(_table_records(io.StringIO(text).readlines(), delimiters, known))


def _parquet_records(path: Path) -> list[Record]:
    import pyarrow.parquet  # slow to import

    try:
        table = pyarrow.parquet.read_table(path)
    except pyarrow.ArrowException as error:
        raise ValueError(f"it cannot be read as Parquet: {str(error).rstrip('.')}") from None
    rows = table.to_pylist()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pyarrow.types.is_floating(column.type):  # or a float32's 0.1 would be 0.10000000149
            for row, spelling in zip(rows, column.cast("string").to_pylist(), strict=True):
                row[name] = None if spelling in (None, "nan") else _Spelled(spelling)
    return [Record(f"row {number}", row) for number, row in enumerate(rows, start=1)]


def _json_records(text: str) -> Iterator[Record]:
    for line, value in _json_values(text):
        places = {f"line {line}": value}
        if isinstance(value, list):
            places = {f"item {n} of the array": item for n, item in enumerate(value, start=1)}
        for place, item in places.items():
            if not isinstance(item, dict):
                raise ValueError(f"{place}: expected an object with a prompt and an answer")
            yield Record(place, item)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The values that follow one another, however each is spread over lines."""
    decoder, line, start, end = json.JSONDecoder(parse_float=_Spelled), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            opened = f", in the value that starts on line {line}" * (error.lineno != line)
            near = text[max(start, error.pos - 15) : error.pos + 15]
            raise ValueError(
                f"line {error.lineno}: not JSON near {near!r} ({error.msg}){opened}"
            ) from None
        yield line, value


class _Header(NamedTuple):
    line: int
    last_line: int  # a name can hold a line break
    delimiter: str
    names: list[str]


def _find_header(lines: list[str], delimiters: str, known: Collection[str]) -> _Header | None:
    """A title may stand above the header, and the header tells the delimiter."""
    candidates = []
    for index in range(min(len(lines), _TITLE_LINES)):
        for delimiter in delimiters:
            following = lines[index : index + _TITLE_LINES]
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True)
            if any(names := [cell.strip() for cell in next(reader)]):
                candidates.append(_Header(index + 1, index + reader.line_num, delimiter, names))

    def known_names(header: _Header) -> int:
        return len({folded(name) for name in header.names} & set(known))

    if any(map(known_names, candidates)):
        return max(candidates, key=known_names)
    # It has no column that we can use, and the error will list those that it has.
    return max(candidates[: len(delimiters)], key=lambda header: len(header.names), default=None)


def _table_records(lines: list[str], delimiters: str, known: Collection[str]) -> Iterator[Record]:
    if (header := _find_header(lines, delimiters, known)) is None:
        return
    names, keys = header.names, [folded(name) for name in header.names]
    if repeated := [name for name in known if keys.count(name) > 1]:
        raise ValueError(f"line {header.line}: two columns are named {repeated[0]!r}")
    if not set(keys) & set(known):
        yield Record(f"line {header.line}", dict.fromkeys(filter(None, names)))
        return
    width = max(index for index, name in enumerate(names) if name) + 1
    read = _tab_separated if header.delimiter == "\t" else _quoted
    for line, cells in read(lines, header):
        if sorted(filter(None, map(folded, cells))) == sorted(filter(None, keys)):
            names = [cell.strip() for cell in cells]  # joined files repeat the header
        elif any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {line}: more cells than the header has; quote text that holds "
                f"{header.delimiter!r}"
            )
        else:
            yield Record(f"line {line}", dict(zip(names, cells, strict=False)))


def _cells(lines: list[str], header: _Header, **dialect: Any) -> _Cells:
    """The rows under the header that are not blank."""
    reader = csv.reader(lines[header.last_line :], delimiter=header.delimiter, **dialect)
    rows, line = [], header.last_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line, cells))
            line = header.last_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from None
    return rows


def _quoted(lines: list[str], header: _Header) -> _Cells:
    """Spaces before a cell are part of it, unless the file is typed as `a, "b"`."""
    padded = f"{header.delimiter} " in lines[header.line - 1] or any(
        cell.startswith(' "') for _, cells in _cells(lines, header) for cell in cells
    )
    return _cells(lines, header, skipinitialspace=padded, strict=True)


def _tab_separated(lines: list[str], header: _Header) -> _Cells:
    """A spreadsheet quotes the cells of a TSV file, while in a script's file a quote is text."""
    bare = _cells(lines, header, quoting=csv.QUOTE_NONE)
    if any(len(cells) != len(header.names) for _, cells in bare):
        return _quoted(lines, header)
    try:
        quoted = _quoted(lines, header)
    except ValueError:
        return bare
    if len(quoted) < len(bare) and len(header.names) > 1:
        line = next(line for line, cells in quoted if "\n" in "".join(cells))
        raise ValueError(
            f"line {line}: a quote opens here and closes on a later line, so these lines could be "
            "one row or several. Double the quotes inside a quoted cell, or use JSON Lines"
        )
    return quoted
