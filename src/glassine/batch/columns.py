"""Make Arrow's columns from NumPy's arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from glassine.dtypes import DType, string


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
