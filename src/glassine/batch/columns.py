"""Convert between Arrow's columns and an array for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glassine.dtypes import DType, string

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def rows_of(column: pa.ChunkedArray) -> list[np.ndarray | str]:
    """Return each row as an array, or else what is wrong with it."""
    return [row for chunk in column.chunks for row in _rows(chunk)]


def _rows(array: pa.Array) -> list[np.ndarray | str]:
    if isinstance(array, pa.FixedShapeTensorArray) and len(array) and not array.null_count:
        return list(array.to_numpy_ndarray())
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return [_tensor(array.slice(index, 1)) for index in range(len(array))]


def _tensor(cell: pa.Array) -> np.ndarray | str:
    shape = []
    while not cell.null_count and isinstance(cell.type, _LISTS):
        if len(cell) > 1 and len(pc.unique(cell.value_lengths())) > 1:
            return "holds lists of unequal lengths"
        shape.append(len(cell[0]) if len(cell) else 0)
        cell = cell.flatten()
    return "is null or holds a null" if cell.null_count else cell.to_numpy(zero_copy_only=False).reshape(shape)


def element_type(dtype: DType) -> pa.DataType:
    """Return Arrow's type for `dtype`. Those that Parquet lacks are widened."""
    if dtype is string:
        return pa.large_string()
    if dtype.numpy.type.__module__ != "numpy":
        return pa.float32() if dtype.is_float else pa.int8()
    return pa.from_numpy_dtype(dtype.numpy)


def column_of(rows: Sequence[np.ndarray | None], rank: int, element: pa.DataType) -> pa.Array:
    """Return lists nested `rank` deep, with a null for each `None`."""
    present = [row for row in rows if row is not None]
    flat = np.concatenate([row.ravel() for row in present]) if present else np.zeros(0, object)
    column = pa.array(flat if flat.dtype.kind in "OU" else flat.astype(element.to_pandas_dtype(), copy=False), element)
    for axis in reversed(range(rank)):
        lengths = np.repeat([row.shape[axis] for row in present], [math.prod(row.shape[:axis]) for row in present] or 0)
        column = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int64), column)
    if len(present) == len(rows):
        return column
    is_missing = np.array([row is None for row in rows])
    return column.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))


def from_numpy(array: Any) -> pa.Array:
    """Return a column with a row for each index of the first axis. Ragged rows come as arrays in an object array."""
    if isinstance(array, np.ndarray) and array.ndim > 1:
        column = from_numpy(array.ravel())
        for axis in reversed(range(1, array.ndim)):
            offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int64) * array.shape[axis]
            column = pa.LargeListArray.from_arrays(offsets, column)
        return column
    if isinstance(array, np.ndarray) and array.dtype != object:
        return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))
    first = next((row for row in array if row is not None), None)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        return column_of(array, first.ndim, element_type(DType.of(first.dtype)))
    return pa.array(list(array))
