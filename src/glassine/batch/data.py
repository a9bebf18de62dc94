"""A data set: a file or a folder of files, read as one table, a range of rows at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from glassine.batch.formats import Csv, Npz, Parquet, TableFile, format_of, reading, suffix_of
from glassine.batch.keys import Key, implied_keys
from glassine.errors import InputError

_FORMATS = "Parquet, Arrow, NPZ, .csv, .tsv or .jsonl (the last three also as .gz, .bz2, .zst or .lz4)"
_NOTES = (".json", ".txt")
"""Beside other tables, files with these suffixes are taken for notes."""


class Data:
    """The files of a data set, and where each row is. It holds no open file, so it can be sent to a worker."""

    def __init__(self, files: list[TableFile], keys: list[dict[str, Key]], skipped: Sequence[Path]) -> None:
        self.files, self.keys, self.skipped = files, keys, skipped
        *self.starts, self.rows = accumulate((file.rows for file in files), initial=0)
        self.is_csv = isinstance(files[0], Csv)
        self.schema = pa.schema([])
        for file, implied in zip(files, keys):
            if twice := [name for name, count in Counter(file.schema.names).items() if count > 1]:
                raise InputError(f'{file.path} has two columns named "{twice[0]}"')
            schema = pa.schema([*file.schema, *(pa.field(name, key.type) for name, key in implied.items())])
            try:
                self.schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise InputError(f"{file.path} and the files before it differ in their types: {error}") from error

    def require(self, columns: Sequence[str], numbers: Sequence[str]) -> None:
        """Raise an error unless every file has `columns`, and those that are `numbers` can be read in only one way."""
        for file, keys in zip(self.files, self.keys):
            present = {*file.schema.names, *keys}
            if file.rows and (absent := [name for name in columns if name not in present]):
                raise InputError(f'{file.path} has no column "{absent[0]}", which other files have and the model needs')
            if isinstance(file, Csv) and (name := next((name for name in numbers if name in file.commas), None)):
                row, text = file.commas[name]
                raise InputError(
                    f'{file.path} has "{text}" in row {row + 1:,} of column "{name}": a decimal comma, or a thousands '
                    "separator\nhint: save numbers with a decimal point and no separators, as in 1234.5"
                )


def open_data(path: Path, *, as_first_release: bool = False) -> Data:
    """Open a file, or a folder of files of one format. Beside Parquet files, all others are skipped.

    `as_first_release` reads what version 0.1.0 read, to finish its jobs: only `*.parquet`, and no implied columns.
    """
    with reading(path):
        found = _files_under(path) if path.is_dir() else [path]
        if path.exists() and not path.is_dir() and not path.is_file():
            raise ValueError("it is a pipe or a device, and a job reads its data more than once; save it to a file")
    formats = {file: reader for file in found if (reader := format_of(file))}
    if path.is_dir():
        formats = {file: reader for file, reader in formats.items() if reader is not Npz}
        formats = {file: reader for file, reader in formats.items() if suffix_of(file) not in _NOTES} or formats
        formats = {file: reader for file, reader in formats.items() if reader is Parquet} or formats
        if as_first_release:
            formats = {file: formats[file] for file in sorted(path.rglob("*.parquet")) if file in formats} or formats
        if not formats:
            raise InputError(f"there are no Parquet, Arrow, CSV or JSON Lines files in {path}")
    elif not formats:
        raise InputError(f"{path} is neither a table nor named like one; the data must be {_FORMATS}")
    if len(examples := {reader.name: file for file, reader in formats.items()}) > 1:
        listed = " and ".join(f"{name} ({file.relative_to(path)})" for name, file in examples.items())
        raise InputError(f"{path} mixes {listed}; a folder must hold one format")

    files = []
    for file, reader in formats.items():
        with reading(file):
            files.append(reader(file))
    with reading(path):
        keys = [{} for _ in files] if as_first_release else implied_keys(path, files)
    return Data(files, keys, [file for file in found if file not in formats])


def _files_under(folder: Path) -> list[Path]:
    """List the files that `pyarrow.dataset` would: at any depth, but for names that begin with "." or "_"."""
    listed = fs.LocalFileSystem().get_file_info(fs.FileSelector(str(folder), recursive=True))
    files = (Path(entry.path) for entry in listed if entry.type != fs.FileType.Directory)
    return sorted(file for file in files if not any(part[0] in "._" for part in file.relative_to(folder).parts))


class Reader:
    """Reads some columns of a data set. Reading forwards never decodes a row twice."""

    def __init__(self, data: Data, columns: Sequence[str]) -> None:
        self._data, self._schema = data, pa.schema(data.schema.field(name).with_nullable(True) for name in columns)
        self._file: TableFile | None = None
        self._position = 0
        self._ahead: pa.RecordBatch | pa.Table | None = None
        """The rows of `_file` from `_position` on that have been decoded. `_batches` gives the rest."""
        self._batches: Iterator[pa.RecordBatch | pa.Table] = iter(())

    def read(self, start: int, stop: int) -> pa.Table:
        """Return these rows. There must be at least one."""
        data, tables = self._data, []
        while start < min(stop, data.rows):
            index = bisect_right(data.starts, start) - 1
            file, offset = data.files[index], data.starts[index]
            last = min(stop - offset, file.rows)
            with reading(file.path):
                stored = self._stored(file, start - offset, last)
                columns = [_column(field, stored, data.keys[index], start - offset) for field in self._schema]
                tables.append(pa.table(columns, schema=self._schema))
            start = offset + last
        return pa.concat_tables(tables)

    def _stored(self, file: TableFile, start: int, stop: int) -> pa.Table:
        first = bisect_right(file.starts, start) - 1
        if file is not self._file or not file.starts[first] <= self._position <= start:
            names, wanted = file.schema.names, set(self._schema.names)
            self._batches = file.batches(first, [name for name in names if name in wanted] or names[:1])
            self._file, self._position, self._ahead = file, file.starts[first], None
        taken = []
        while self._position < stop:
            batch = self._ahead or next(self._batches, None)
            if batch is None:
                raise ValueError("it has fewer rows than when the job began")
            count = min(len(batch), (start if self._position < start else stop) - self._position)
            if self._position >= start and count:
                piece = batch.slice(0, count)
                taken.append(piece if isinstance(piece, pa.Table) else pa.Table.from_batches([piece]))
            self._ahead = batch.slice(count) or None  # even an empty slice would keep the batch in memory
            self._position += count
        return pa.concat_tables(taken)


def _column(field: pa.Field, stored: pa.Table, keys: dict[str, Key], start: int) -> pa.Array | pa.ChunkedArray:
    if stored.schema.get_field_index(field.name) >= 0:
        column = stored[field.name]
    elif field.name in keys:
        column = keys[field.name].read(start, start + len(stored))
    else:
        column = pa.nulls(len(stored), field.type)
    return column if column.type == field.type else column.cast(field.type)
