"""A table from a user's file: CSV in any dialect, JSON Lines, a JSON array or Parquet."""

import csv
import io
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from os import PathLike
from typing import Any

from vrambench.errors import InputError, first_few
from vrambench.files.parquet import MAX_ROWS, parquet_rows, too_many
from vrambench.files.text import decode, display_name, read_bytes

__all__ = ["Table", "csv_text", "parquet_rows", "parse_table", "read_table", "snake_case"]

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH_LINES = 200
_ALWAYS_DENSE_COLUMNS = 128
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060]")
_JSON_START = re.compile(r'^[^\S\n]*(?:\{\s*["\'}]|\[\s*[{\]])', re.MULTILINE)
_JSON_FILLER = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```)[^\n]*)*")


class _SparseRow(Sequence[str]):
    """A row that fills few of many columns. Stored in full, such rows would take quadratic space."""

    __slots__ = ("cells", "width")

    def __init__(self, cells: dict[int, str], width: int) -> None:
        self.cells, self.width = cells, width

    def __len__(self) -> int:
        return self.width

    def __getitem__(self, index: Any) -> Any:
        at = range(self.width)[index]
        return [self[each] for each in at] if isinstance(at, range) else self.cells.get(at, "")


def _row(cells: dict[int, str], width: int) -> Sequence[str]:
    if width > max(_ALWAYS_DENSE_COLUMNS, 4 * len(cells)):
        return _SparseRow(cells, width)
    return [cells.get(at, "") for at in range(width)]


class _Record(dict[str, str]):
    def __missing__(self, column: str) -> str:
        return ""


@dataclass(frozen=True, slots=True)
class Table:
    """Cells are text without surrounding space, and every row has one for each column."""

    name: str
    columns: tuple[str, ...]  # in snake case
    rows: list[Sequence[str]]
    lines: list[int]  # where each row starts in the file

    def records(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row by column, after its place for messages. A sparse row lists only the cells it has."""
        for line, row in zip(self.lines, self.rows, strict=True):
            record: dict[str, str]
            if type(row) is _SparseRow:
                record = _Record({self.columns[at]: cell for at, cell in row.cells.items()})
            else:
                record = dict(zip(self.columns, row, strict=True))
            yield f"{self.name}, line {line}", record

    def require(self, *columns: str) -> "Table":
        """This table, if it has the columns."""
        if missing := [column for column in columns if column not in self.columns]:
            raise InputError(
                f"{self.name} has no column {' or '.join(missing)}; its columns are "
                f"{first_few(map(repr, self.columns), 8)}. Add or rename it."
            )
        return self


@lru_cache(maxsize=1024)
def snake_case(text: str) -> str:
    """`Query ID`, `queryId` and `query-id` as `query_id`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-zD])", "_", text)).strip("_").lower()


def read_table(source: str | PathLike[str], known: Collection[str]) -> Table:
    """The table in a file, or on standard input for `-`. Its header is found by the `known` columns."""
    return parse_table(read_bytes(source), display_name(source), known)


def parse_table(data: bytes, name: str, known: Collection[str]) -> Table:
    """The table that `data` holds. `name` is for messages."""
    if data.startswith(b"PAR1"):
        return _from_objects(name, enumerate(parquet_rows(data, name), 1))
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{name} is a workbook or an archive. Save the table as CSV, or unpack it.")
    text = decode(data, name).rstrip("\x1a")
    text = text if text.isascii() else _INVISIBLE.sub("", text)
    if not text or text.isspace():
        raise InputError(f"{name} is empty.")
    head = text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]
    if start := _JSON_START.search("\n".join(head)):
        return _from_objects(name, _json_objects(text, start.start(), name, known))
    return _from_csv(text, name, *_find_header(head, name, known))


def _find_header(head: list[str], name: str, known: Collection[str]) -> tuple[int, str]:
    """The first line, and the delimiter, that give the most known column names."""
    best, found = (0, 0), (0, ",")
    for index, line in enumerate(head):
        for delimiter in _DELIMITERS:
            cells = line[:10_000].split(delimiter)
            count = len({snake_case(cell) for cell in cells}.intersection(known))
            if (count, len(cells) > 1) > best:
                best, found = (count, len(cells) > 1), (index, delimiter)
    if not best[0]:
        first = next((line for line in head if line.strip()), "")
        raise InputError(
            f"{name} has no header row: no line names a column such as {', '.join(islice(known, 2))}. "
            f"It starts with {first!r:.80}. Add the header."
        )
    return found


def _from_csv(text: str, name: str, skipped: int, delimiter: str) -> Table:
    stream = islice((f"{line}\n" for line in text.split("\n")), skipped, None)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows: list[Sequence[str]] = []
    lines, line = [], skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        line = skipped + reader.line_num + 1
        for cells in reader:
            row = list(map(sys.intern, map(str.strip, cells)))  # most cells repeat, so this saves memory
            if any(row) and row != header and not _is_decoration(row, len(header)):
                rows.append(row if len(row) == len(header) else _fitted(row, len(header), name, line))
                lines.append(line)
                if len(rows) > MAX_ROWS:
                    raise too_many(name, "too many", MAX_ROWS, "rows")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: not valid CSV ({error}). Is a quote left open?") from None
    columns = tuple(map(snake_case, header))
    firsts: dict[str, int] = {}
    for index, column in enumerate(columns):
        first = firsts.setdefault(column, index)
        if column and first != index and any(row[first] != row[index] for row in rows):
            raise InputError(f"{name}, line {skipped + 1}: two columns are named {column}. Remove one.")
    return Table(name, columns, rows, lines)


def _is_decoration(row: list[str], width: int) -> bool:
    """A comment, a code fence, or the rule under a Markdown table's header."""
    if row[0].startswith(("#", "```")):
        return len(row) != width or not any(row[1:])
    return row[0][:1] in "-:" and not "".join(row).strip("-:+ ")


def _fitted(row: list[str], width: int, name: str, line: int) -> Sequence[str]:
    if any(row[width:]):
        raise InputError(
            f"{name}, line {line}: {len(row)} cells under {width} column names. "
            "Quote any cell that holds the delimiter."
        )
    return _row(dict(enumerate(row[:width])), width)


def _json_objects(
    text: str, position: int, name: str, known: Collection[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects with their lines, whether they stand one to a line, in an array or under one key."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted = 1, 0
    while (filler := _JSON_FILLER.match(text, position)) and (start := filler.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except InputError as error:
            raise InputError(f"{name}, line {line}: {error}") from None
        except (RecursionError, ValueError):
            raise InputError(f"{name}, line {line}: JSON nested too deeply, or too long a number.") from None
        if not isinstance(value, dict):
            raise InputError(f"{name}, line {line}: expected an object in braces, not {value!r:.40}.")
        yield from ((line, item) for item in _unwrapped(value, known))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    for key, item in pairs if len(value) < len(pairs) else ():
        if item != value[key]:
            raise InputError(f"two keys are named {key!r:.80}. Remove one.")
    return value


def _unwrapped(value: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]]:
    """The rows in an object such as `{"predictions": [...]}`, or the object itself if it is a row."""
    lists = [item for item in value.values() if isinstance(item, list) and item]
    tables = [item for item in lists if all(isinstance(row, dict) for row in item)]
    return tables[0] if len(tables) == 1 and not any(snake_case(key) in known for key in value) else [value]


def _from_objects(name: str, objects: Iterator[tuple[int, dict[str, Any]]]) -> Table:
    columns: dict[str, int] = {}
    positions: dict[str, int] = {}
    filled, lines = [], []
    for line, item in objects:
        cells: dict[int, str] = {}
        for key, value in item.items():
            if key not in positions:
                positions[key] = columns.setdefault(snake_case(key), len(columns))
            if value is None:
                continue
            cell = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value).strip()
            if cell and cells.setdefault(positions[key], cell) != cell and snake_case(key):
                raise InputError(f"{name}, line {line}: two keys are named {snake_case(key)}. Remove one.")
        filled.append(cells)
        lines.append(line)
        if len(lines) > MAX_ROWS:
            raise too_many(name, "too many", MAX_ROWS, "rows")
    return Table(name, tuple(columns), [_row(cells, len(columns)) for cells in filled], lines)


def csv_text(columns: Collection[str], rows: Iterable[dict[str, Any]]) -> str:
    """CSV in which no text can be taken for a formula by a spreadsheet."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return stream.getvalue()


def _inert(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
