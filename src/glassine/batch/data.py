"""Parquet and NPZ files, read a range of rows at a time. Reading forwards never reads a row twice."""

from __future__ import annotations

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib import format as npy

from glassine.batch.columns import from_numpy
from glassine.errors import InputError

_BUFFER_BYTES = 1 << 20
_PIECE_ROWS = 64


class Data(ABC):
    """A table in files."""

    files: list[Path]
    columns: list[str]
    rows: int

    def read(self, start: int, stop: int, columns: Sequence[str]) -> pa.Table:
        """Return these rows of these columns. There must be at least one."""
        with _reading(self.files[0].parent if self.files[1:] else self.files[0]):
            return self._read(start, min(stop, self.rows), list(columns))

    @abstractmethod
    def _read(self, start: int, stop: int, columns: list[str]) -> pa.Table: ...


def open_data(path: Path) -> Data:
    """Open a Parquet file, a folder of them, or an NPZ file."""
    with _reading(path):
        if path.is_dir():
            found = (file for file in path.rglob("*.parquet") if file.is_file())
            files = sorted(x for x in found if not any(part[0] in "._" for part in x.relative_to(path).parts))
            if not files:
                raise InputError(f"there are no .parquet files in {path}")
            return _Parquet(files)
        with path.open("rb") as file:
            magic = file.read(4)
        if magic != b"PAR1" and not magic.startswith(b"PK"):
            raise InputError(f"{path} is neither Parquet nor NPZ")
        return _Parquet([path]) if magic == b"PAR1" else _Archive(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


class _Parquet(Data):
    def __init__(self, files: list[Path]) -> None:
        self.files, self.rows, schema = files, 0, pq.read_schema(files[0])
        self.columns = schema.names
        self._groups: list[tuple[Path, int, range]] = []
        for path in files:
            with _reading(path), pq.ParquetFile(path) as file:
                if not file.schema_arrow.equals(schema):
                    raise InputError(f"{path} and {files[0]} differ in their columns or their types")
                for index in range(file.num_row_groups):
                    start, self.rows = self.rows, self.rows + file.metadata.row_group(index).num_rows
                    self._groups.append((path, index, range(start, self.rows)))
        self._columns: list[str] = []
        self._position = 0
        self._ahead: pa.RecordBatch | None = None
        """The rows from `_position` on that have been decoded. `_pieces` gives the rest of their group."""
        self._pieces: Iterator[pa.RecordBatch] = iter(())

    def _read(self, start: int, stop: int, columns: list[str]) -> pa.Table:
        taken = []
        for path, index, rows in self._groups:
            first, last = max(start, rows.start), min(stop, rows.stop)
            if first >= last:
                continue
            if not rows.start < self._position <= first or columns != self._columns:
                self._pieces, self._position = _pieces(path, index, columns), rows.start
                self._ahead, self._columns = None, columns
            while self._position < last:
                piece = self._ahead or next(self._pieces)
                count = min(len(piece), (first if self._position < first else last) - self._position)
                if self._position >= first:
                    taken.append(piece.slice(0, count))
                self._ahead, self._position = piece.slice(count), self._position + count
        return pa.Table.from_batches(taken)


def _pieces(path: Path, group: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Decode a row group through a small buffer: it may be the whole file."""
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(_PIECE_ROWS, [group], columns, use_threads=False)


class _Archive(Data):
    def __init__(self, path: Path) -> None:
        archive = zipfile.ZipFile(path)
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        self._arrays = {name.removesuffix(".npy"): _Array(archive.open(name), name) for name in names}
        counts = {name: array.shape[0] for name, array in self._arrays.items()}
        if len(set(counts.values())) != 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items()) or "there are none"
            raise ValueError(f"its arrays must have one number of rows, but {listed}")
        self.files, self.columns, self.rows = [path], list(counts), max(counts.values())

    def _read(self, start: int, stop: int, columns: list[str]) -> pa.Table:
        return pa.table({name: from_numpy(self._arrays[name].read(start, stop)) for name in columns})


class _Array:
    """One member of an archive, which `numpy.load` would read whole."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, is_by_column, self._dtype = read_header(file)
        self._file, self._begins = file, file.tell()
        if self._dtype.hasobject:
            raise ValueError(f"{name} holds pickled objects; write ragged rows as lists in Parquet")
        if not self.shape:
            raise ValueError(f"{name} is one number, not one for each row")
        if is_by_column:
            raise ValueError(f"{name} is stored column by column; save numpy.ascontiguousarray of it")

    def read(self, start: int, stop: int) -> np.ndarray:
        each = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._file.seek(self._begins + start * each)
        return np.frombuffer(self._file.read((stop - start) * each), self._dtype).reshape(stop - start, *self.shape[1:])
