"""NumPy's archives, as tables with a row for each index of the first axis."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from glassine.batch.columns import from_numpy
from glassine.batch.formats.base import BLOCK_BYTES, TableFile


class Npz(TableFile):
    """An NPZ file."""

    name = "NPZ"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with zipfile.ZipFile(path) as archive:
            arrays = _arrays(archive)
            if not arrays:
                raise ValueError("it is a ZIP archive with no NumPy arrays; unpack it, or save a workbook as CSV")
            if len({array.shape[0] for array in arrays.values()}) != 1:
                listed = ", ".join(f"{name} has {array.shape[0]}" for name, array in arrays.items())
                raise ValueError(f"its arrays must have one number of rows, but {listed}")
            self.rows = max(array.shape[0] for array in arrays.values())
            first = {name: array.read(min(self.rows, 1)) for name, array in arrays.items()}
        self.schema = pa.schema({name: _type_of(row) for name, row in first.items()})

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.Table]:
        """Yield every row."""
        with zipfile.ZipFile(self.path) as archive:
            arrays = {name: array for name, array in _arrays(archive).items() if name in columns}
            step = BLOCK_BYTES // (sum(array.row_bytes for array in arrays.values()) + 1) + 1
            for start in range(0, self.rows, step):
                count = min(step, self.rows - start)
                yield pa.table({name: from_numpy(array.read(count)) for name, array in arrays.items()})


def _type_of(array: np.ndarray) -> pa.DataType:
    """Return the type of an array's column. One that Arrow lacks is an error only if the column is read."""
    try:
        return from_numpy(array).type
    except pa.ArrowNotImplementedError:
        return pa.null()


def _arrays(archive: zipfile.ZipFile) -> dict[str, _Array]:
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): _Array(archive.open(name), name) for name in names}


class _Array:
    """One member of an archive, which `numpy.load` would read whole."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, is_by_column, self._dtype = read_header(file)
        self._file, self.row_bytes = file, math.prod(self.shape[1:]) * self._dtype.itemsize
        if self._dtype.hasobject:
            raise ValueError(f"{name} holds pickled objects; write ragged rows as lists in Parquet")
        if not self.shape:
            raise ValueError(f"{name} is one number, not one for each row")
        if is_by_column:
            raise ValueError(f"{name} is stored column by column; save numpy.ascontiguousarray of it")

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._file.read(count * self.row_bytes), self._dtype).reshape(count, *self.shape[1:])
