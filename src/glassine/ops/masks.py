"""Operators that choose each element by its position."""

from __future__ import annotations

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, i64
from glassine.ir import Value, fresh, op
from glassine.ir.sizes import normalize_axis, require_at_most, require_equal
from glassine.ops.arithmetic import Equal, GreaterOrEqual, Less, LessOrEqual, Where
from glassine.ops.cast import Cast
from glassine.ops.common import (
    IN_PLACE,
    INDICES,
    NUMBERS,
    require_least_rank,
    require_rank,
    require_scalar,
    widen,
    zero,
)
from glassine.ops.gather import Gather
from glassine.ops.shapes import Reshape, Unsqueeze
from glassine.ops.spelling import extents, positions, ranked


def _diagonal_numbers(rows: int, columns: int) -> np.ndarray:
    return np.arange(columns) - np.arange(rows)[:, None]


def _spell_diagonal_numbers(x: Value) -> Value:
    rows, columns = extents(x)[-2:]
    return positions(x, columns) - positions(x, rows, 1)


@op(dtypes={"k": INDICES}, in_place=IN_PLACE)
def Trilu(x: TensorType, k: TensorType | None = None, *, upper: int = 1) -> TensorType:
    """Each matrix of x with zeros below its diagonal `k`, or above it unless `upper`."""
    require_least_rank(x, "its input", 2)
    require_scalar(k, "the diagonal")
    return x


@Trilu.reference
def _(x: np.ndarray, k: np.ndarray | None = None, *, upper: int) -> np.ndarray:
    compare = np.greater_equal if upper else np.less_equal
    return np.where(compare(_diagonal_numbers(*x.shape[-2:]), 0 if k is None else k.item()), x, zero(x.dtype))


@Trilu.decomposition
@ranked
def _(x: Value, k: Value | None = None, *, upper: int) -> Value:
    diagonal = 0 if k is None else Reshape(Cast(k, to=i64), [1])
    return Where(
        (GreaterOrEqual if upper else LessOrEqual)(_spell_diagonal_numbers(x), diagonal), x, zero(x.dtype.numpy)
    )


@op
def EyeLike(x: TensorType, *, dtype: DType | None = None, k: int = 0) -> TensorType:
    """A matrix shaped like x, with ones on its diagonal `k` and zeros elsewhere."""
    require_rank(x, "its input", 2)
    return x.with_dtype(dtype or x.dtype)


@EyeLike.reference
def _(x: np.ndarray, *, dtype: DType | None, k: int) -> np.ndarray:
    return (_diagonal_numbers(*x.shape) == k).astype(dtype.numpy if dtype else x.dtype)


@EyeLike.decomposition
@ranked
def _(x: Value, *, dtype: DType | None, k: int) -> Value:
    return Cast(Equal(_spell_diagonal_numbers(x), k), to=dtype or x.dtype)


@op(dtypes={"indices": NUMBERS, "depth": NUMBERS})
def OneHot(indices: TensorType, depth: TensorType, values: TensorType, *, axis: int = -1) -> TensorType:
    """A new `axis` of size `depth` that holds values[1] at each index and values[0] elsewhere."""
    require_scalar(depth, "the depth")
    require_rank(values, "the pair of values", 1)
    require_equal(values.size, 2, "it has {} values, but needs {}")
    given = None if depth.contents is None else widen(depth.contents).item()
    size: Dim | None = int(given) if isinstance(given, float) else given
    if size is not None:
        require_at_most(0, size, "the depth is {}", size)
    axis = normalize_axis(axis, indices.rank + 1)
    return values.with_shape((*indices.shape[:axis], fresh() if size is None else size, *indices.shape[axis:]))


@OneHot.reference
def _(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int) -> np.ndarray:
    size, indices = int(widen(depth).item()), widen(indices).astype(np.int64)
    hot = np.where(indices < 0, indices + size, indices)[..., None] == np.arange(size)
    return values[np.moveaxis(hot, -1, axis).astype(np.intp)]


@OneHot.decomposition
@ranked
def _(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    size = Reshape(Cast(depth, to=i64), [1])
    places = positions(indices, size, indices.rank - axis % (indices.rank + 1))
    indices = Unsqueeze(Cast(indices, to=i64), [axis])
    hot = Equal(Where(Less(indices, 0), indices + size, indices), places)
    return Where(hot, Gather(values, 1), Gather(values, 0))
