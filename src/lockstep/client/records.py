"""Rows of JSON Lines, JSON arrays and CSV, however people and spreadsheets have saved them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import Any, NoReturn

from lockstep.client.errors import DataError

# A column's name, and the other names that it goes by.
Columns = Mapping[str, Sequence[str]]
# A row's first line, and its values under the names that the file gives them.
_Row = tuple[int, list[tuple[str, Any]]]

_BINARY = {b"PAR1": "Parquet", b"PK\x03\x04": "zip or Excel", b"\x1f\x8b": "gzip"}
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 10
_ROW_START = re.compile(r"[^\s,\[\]\ufeff\x1a]")  # Joined files have byte-order marks and Ctrl-Z between rows.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Record:
    where: str  # The file and the line.
    fields: Mapping[str, Any]  # By the names in `Columns`.

    def text(self, name: str, *, may_be_empty: bool = False) -> str:
        value = self.fields.get(name)
        if value is None or value != value:  # pandas writes NaN for what it lacks.
            self.refuse(f"{name!r} is missing")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            self.refuse(f"{name!r} must be text, not {json.dumps(value)[:40]}")
        text = str(value)
        if not text.strip() and not may_be_empty:
            self.refuse(f"{name!r} is empty")
        if _SURROGATE.search(text):
            self.refuse(f"{name!r} is not valid Unicode")
        return text

    def choice(self, name: str, options: Sequence[str]) -> str:
        """The option that the field holds, in any letter case."""
        value = self.text(name).strip()
        by_folded_case = {option.casefold(): option for option in options}
        if value.casefold() not in by_folded_case:
            self.refuse(f"{name!r} must be one of {', '.join(options)}, not {value[:40]!r}")
        return by_folded_case[value.casefold()]

    def refuse(self, cause: str) -> NoReturn:
        raise DataError(f"{self.where}: {cause}")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def read_records(path: Path, columns: Columns, optional: Columns | None = None) -> list[Record]:
    return parse_records(str(path), read_bytes(path), columns, optional)


def parse_records(
    name: str, data: bytes, columns: Columns, optional: Columns | None = None, *, header_is_optional: bool = False
) -> list[Record]:
    """At least one row. A CSV file with no header must have just `columns`, in their order."""
    text = _decode(name, data)
    column_of = {}  # By `_key` of every name that a column goes by.
    for column, aliases in {**columns, **(optional or {})}.items():
        for alias in (column, *aliases):
            column_of[_key(alias)] = column
    if _is_json(name, text):
        rows = _json_rows(name, text)
    else:
        rows = _table_rows(name, text, list(columns), column_of, header_is_optional)
    records = [_record(f"{name}, line {line}", pairs, columns, column_of) for line, pairs in rows]
    if not records:
        raise DataError(f"{name} has no rows")
    return records


def _record(where: str, pairs: list[tuple[str, Any]], required: Columns, column_of: Mapping[str, str]) -> Record:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        column = column_of.get(_key(key))
        if column is None:
            continue
        if column in fields and fields[column] != value:
            raise DataError(f"{where}: {column!r} is given twice, with different values")
        fields[column] = value
    for column in required:
        if column not in fields:
            present = ", ".join(repr(key) for key, _ in pairs) or "nothing"
            raise DataError(f"{where}: {column!r} is missing; the row has {present}")
    return Record(where, fields)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _is_json(name: str, text: str) -> bool:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    if suffix in (".csv", ".tsv"):
        return False
    return re.match(r"\s*[\[{]", text) is not None


def _decode(name: str, data: bytes) -> str:
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise DataError(f"{name} is a {kind} file; give its rows as JSON Lines or CSV")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
        raise DataError(f"{name}, line {line}: {cause}; save the file as UTF-8") from error
    return re.sub(r"\r+\n|\r", "\n", text)


class _Object(dict[str, Any]):
    """A JSON object that remembers keys which it had twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json_rows(name: str, text: str) -> Iterator[_Row]:
    """Reads objects one after another, so JSON Lines and an array are the same, and each row has its line."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    line = 1
    begin = 0
    end = 0
    while next_row := _ROW_START.search(text, end):
        line += text.count("\n", begin, next_row.start())
        begin = next_row.start()
        try:
            value, end = decoder.raw_decode(text, begin)
        except json.JSONDecodeError as error:
            start = "" if error.lineno == line else f", in the row that begins on line {line}"
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno} ({found!r}){start}"
            raise DataError(f"{name}, line {error.lineno}: not valid JSON: {cause}") from error
        if not isinstance(value, _Object):
            raise DataError(f"{name}, line {line}: a row must be a JSON object, not {text[begin:end][:40]}")
        yield line, value.pairs
    if re.match(r"\s*\[", text) and "]" not in text[end:]:
        raise DataError(f"{name}, line {line}: the JSON array is never closed; the file may be cut short")


def _table_rows(
    name: str, text: str, columns: list[str], column_of: Mapping[str, str], header_is_optional: bool
) -> Iterator[_Row]:
    def missing_columns(cells: list[str]) -> list[str]:
        named = {column_of.get(_key(cell)) for cell in cells}
        return [column for column in columns if column not in named]

    def suitability(separator: str) -> tuple[bool, int, int]:
        first_rows = [cells for _, cells in _split(name, text[: 1 << 16], separator, strict=False)][:_MAX_TITLE_ROWS]
        has_header = any(not missing_columns(cells) for cells in first_rows)
        num_full_rows = sum(len(cells) == len(columns) for cells in first_rows)
        num_cells = sum(len(cells) for cells in first_rows)
        return has_header, num_full_rows, num_cells

    rows = list(_split(name, text, max(_SEPARATORS, key=suitability), strict=True))
    headers = [index for index, (_, cells) in enumerate(rows[:_MAX_TITLE_ROWS]) if not missing_columns(cells)]
    if headers:
        _, header = rows[headers[0]]
        rows = rows[headers[0] + 1 :]
    elif header_is_optional or not rows:
        header = columns
    else:
        line, cells = rows[0]
        missing = ", ".join(map(repr, missing_columns(cells)))
        raise DataError(f"{name}, line {line}: the header has no column {missing}")

    for line, cells in rows:
        is_too_long = len(cells) > len(header)
        is_too_short = len(cells) < len(header) and not headers  # Under a header, the last cells may be empty.
        if is_too_long or is_too_short:
            hint = "; quote text that holds the separator" if is_too_long else ""
            wanted = f"{len(header)} ({', '.join(header)[:80]})"
            raise DataError(f"{name}, line {line}: the row has {len(cells)} cells, not {wanted}{hint}")
        if cells != header:  # Files that were joined repeat it.
            yield line, list(zip_longest(header, cells, fillvalue=""))


def _split(name: str, text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line and without empty cells at its end."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # A space after a separator is text, as in the published files. It is padding only if every separator has one.
    unquoted = re.sub('"[^"]*"', " ", text)
    is_spaced = separator != "\t" and not re.search(rf"{re.escape(separator)}\S", unquoted)
    lines = io.StringIO(text.rstrip("\x1a"))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and not (line == 1 and cells[0].lower().startswith("sep=")):  # Excel's note to itself.
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{name}, line {line}: a quotation mark is unmatched or misplaced ({error})") from error
