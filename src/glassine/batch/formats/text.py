"""CSV and JSON Lines. Each is read through once at the start, to count its rows and to find any damage early."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from glassine.batch.formats.base import BLOCK_BYTES, TableFile, decompressed

_DELIMITERS = ",;\t|"
_NUMBER_WITH_COMMA = r"^\s*[-+]?[\d.]*\d,\d[\d.,]*([eE][-+]?\d+)?\s*$"
_NOT_UTF8 = 'it is not UTF-8 text\nhint: save it as UTF-8, which Excel calls "CSV UTF-8"'
_JSON_HINT = (
    "each line must be one JSON object with no comma after it, each key must keep one type, and numbers are finite; "
    'pandas writes that with to_json(orient="records", lines=True)'
)
_STRING_OR_NAN = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")|NaN')
HEADER_HINT = "the first line must name the columns, with no title above it"

_CSV_BLOCK_BYTES, _BYTES_PER_CELL = 128 << 10, 64
"""Arrow reads dozens of blocks ahead, so they are small. But a row must fit in one."""
_LONGEST_CELL = 2**31 - 1


class Csv(TableFile):
    """Delimited text with a header. Every column is read as text, so keys stay as they were written."""

    name = "CSV"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._delimiter, header = _header(path)
        self._block_bytes = max(_CSV_BLOCK_BYTES, _BYTES_PER_CELL * len(header))
        self._header = header
        self.schema = pa.schema((name.strip() or f"Unnamed: {i}", pa.string()) for i, name in enumerate(header))
        self.commas: dict[str, tuple[int, str]] = {}
        """For each column that has one, the row and the text of its first number with a comma."""
        while not self._scan():
            self._block_bytes *= 8

    def _scan(self) -> bool:
        """Count the rows. Return False if one is too long for a block."""
        self.rows, has_line_breaks = 0, False
        try:
            for batch in filter(len, self.batches(0, [])):
                for name, column in zip(batch.schema.names, batch.columns):
                    text = column.buffers()[2].to_pybytes()
                    has_line_breaks |= b"\n" in text or b"\r" in text
                    if name not in self.commas and b"," in text:
                        index = pc.match_substring_regex(column, _NUMBER_WITH_COMMA).index(True).as_py()
                        if index >= 0:
                            self.commas[name] = self.rows + index, column[index].as_py()
                self.rows += len(batch)
        except pa.ArrowInvalid as error:
            if "straddl" in str(error) and self._block_bytes < 64 * BLOCK_BYTES:
                return False
            if "UTF8" in str(error):
                raise ValueError(_NOT_UTF8) from error
            raise ValueError(
                f"{error}\nhint: {HEADER_HINT}, every row needs a cell for each, and quotes must be closed"
            ) from error
        if has_line_breaks:
            self._check_quotes()
        return True

    def _check_quotes(self) -> None:
        """Refuse a quote that is never closed. Arrow would take the rows after it for the text of one cell."""
        limit, line = csv.field_size_limit(_LONGEST_CELL), 1
        try:
            with _text(self.path) as file:
                for _ in (rows := csv.reader(file, delimiter=self._delimiter, strict=True)):
                    line = rows.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"a quote in the row at line {line:,} is not closed at the end of its cell\n"
                'hint: a cell that holds a quote must be in quotes, with that quote doubled, as in "5"" nail"'
            ) from error
        finally:
            csv.field_size_limit(limit)

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield every row."""
        with decompressed(self.path) as file:
            for batch in pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=self._block_bytes),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._header, pa.string())),
            ):
                yield pa.RecordBatch.from_arrays(batch.columns, schema=self.schema)


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(decompressed(path), "utf-8-sig", newline="")


def _header(path: Path) -> tuple[str, list[str]]:
    """Return the delimiter that splits the header into the most names, and those names."""
    try:
        with _text(path) as file:
            text = "".join(file.readlines(BLOCK_BYTES // 16)).lstrip("\r\n")
    except UnicodeDecodeError as error:
        raise ValueError(_NOT_UTF8) from error
    if "\0" in text[:2]:  # UTF-16 with no byte-order mark
        raise ValueError(_NOT_UTF8)
    if not text:
        raise ValueError("it is empty")
    splits = [(each, next(csv.reader(io.StringIO(text, newline=""), delimiter=each))) for each in _DELIMITERS]
    # The wrong delimiter may cut through a quoted name, which leaves its quotes behind.
    return max(splits, key=lambda split: (len(split[1]) > 1, not any('"' in name for name in split[1]), len(split[1])))


class JsonLines(TableFile):
    """An object on each line. The types are those that fit the whole file, not only its start."""

    name = "JSON Lines"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.schema, self.rows = pa.schema([]), 0
        for table in self._tables(None):
            found = pa.schema((field.name, _exact_type(table[field.name])) for field in table.schema)
            self.schema = pa.unify_schemas([self.schema, found], promote_options="permissive")
            self.rows += len(table)
        self.schema = pa.schema(map(self.schema.field, self._key_order()))

    def _key_order(self) -> list[str]:
        """Return the keys in the order that the objects agree on, or else in the order of their first appearance.

        The two differ where the first objects lack some keys, as when Spark leaves out nulls.
        """
        before: dict[str, dict[str, None]] = {name: {} for name in self.schema.names}
        with _text(self.path) as file, suppress(CycleError, json.JSONDecodeError):  # Arrow lets objects span lines
            for keys in (json.loads(line) or {} for line in file if line.strip()):
                if len(keys) == len(before):
                    return list(keys)
                for left, right in pairwise(keys):
                    before[right][left] = None
            return list(TopologicalSorter(before).static_order())
        return list(before)

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.Table]:
        """Yield every row."""
        return self._tables(self.schema)

    def _tables(self, schema: pa.Schema | None) -> Iterator[pa.Table]:
        line = 1
        with io.BufferedReader(decompressed(self.path)) as file:
            while lines := file.readlines(BLOCK_BYTES):
                block = b"".join(lines)
                if b"NaN" in block:  # which is not JSON, but is what Python writes for a missing number
                    block = _STRING_OR_NAN.sub(lambda match: match[1] or b"null", block)
                try:
                    block.decode()
                    yield pyarrow.json.read_json(
                        pa.BufferReader(block),
                        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                        pyarrow.json.ParseOptions(explicit_schema=schema),
                    )
                except UnicodeDecodeError as error:
                    raise ValueError("it is not UTF-8 text") from error
                except pa.ArrowInvalid as error:
                    raise ValueError(f"{error} (from line {line:,} on)\nhint: {_JSON_HINT}") from error
                line += len(lines)


def _exact_type(column: pa.ChunkedArray) -> pa.DataType:
    """Return a type that keeps a column as it was written. Arrow would round unsigned 64-bit keys to floats."""
    is_huge = column.type == pa.float64() and 2**63 <= pc.max(column).as_py() <= 2**64
    if is_huge and pc.all(pc.equal(pc.floor(pc.abs(column)), column)).as_py():
        return pa.decimal128(20)
    return _dates_as_text(column.type)


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _dates_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind
