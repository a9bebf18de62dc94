"""Operators that pick elements by their values."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import TensorType, i64
from glassine.ir import Value, fresh, op
from glassine.ir.sizes import normalize_axis, require_at_most
from glassine.ops.common import BOOLEAN, INDICES, NUMBERS, replaced, require_rank, scalar, take, widen
from glassine.ops.gather import Gather
from glassine.ops.shapes import Reshape, Squeeze


@op
def NonZero(x: TensorType) -> TensorType:
    """The positions of the elements that are not zero, one column each, in row-major order."""
    return i64[fresh() if x.known_shape is None else x.rank, fresh()]


@NonZero.reference
def _(x: np.ndarray) -> np.ndarray:
    return np.argwhere(widen(x).astype(bool)).T.astype(np.int64, copy=False)


def _with_fresh_axis(x: TensorType, axis: int | None) -> tuple[TensorType, int]:
    """Return the type of a data-dependent choice of slices along `axis`, or of elements, and the axis chosen along."""
    if axis is None:
        return x.with_shape((fresh(),)), 0
    axis = normalize_axis(axis, x.rank)
    return x.with_shape(replaced(x.shape, axis, fresh())), axis


@op(dtypes={"condition": BOOLEAN})
def Compress(x: TensorType, condition: TensorType, *, axis: int | None = None) -> TensorType:
    """The slices of x along `axis`, or else its elements, at which `condition` holds. That may be shorter than x."""
    require_rank(condition, "the condition", 1)
    return _with_fresh_axis(x, axis)[0]


@Compress.reference
def _(x: np.ndarray, condition: np.ndarray, *, axis: int | None) -> np.ndarray:
    return take(x.ravel() if axis is None else x, np.flatnonzero(condition), axis or 0)


@Compress.decomposition
def _(x: Value, condition: Value, *, axis: int | None) -> Value:
    return Gather(Reshape(x, [-1]) if axis is None else x, Squeeze(NonZero(condition), [0]), axis=axis or 0)


@op(outputs=(1, 4))
def Unique(x: TensorType, *, axis: int | None = None, sorted: int = 1, outputs: int = 1) -> tuple[TensorType, ...]:
    """The distinct slices along `axis`, or elements; where each first occurs; which each of x is; and their counts."""
    distinct, chosen = _with_fresh_axis(x, axis)
    each = i64[distinct.shape[chosen]]
    return (distinct, each, i64[x.size if axis is None else x.shape[axis]], each)[:outputs]


@Unique.reference
def _(x: np.ndarray, *, axis: int | None, sorted: int, outputs: int) -> tuple[np.ndarray, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    # NumPy compares slices only if they hold plain numbers, so each element is replaced by its rank.
    ranks = np.unique(widen(x), return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return (x.take(first, axis), first, inverse.ravel(), counts)[:outputs]


@op(dtypes={"x": NUMBERS, "k": INDICES})
def TopK(
    x: TensorType, k: TensorType, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[TensorType, TensorType]:
    """The k largest or least elements along `axis`, in order, and their indices. Ties go to the lower index.

    NaN counts as larger than any number.
    """
    axis = normalize_axis(axis, x.rank)
    if (count := scalar(k, "k")) is None:
        count = fresh()
    else:
        require_at_most(0, count, "k is {}", count)
        require_at_most(count, x.shape[axis], "k is {}, but the axis has only {} elements")
    shape = replaced(x.shape, axis, count)
    return x.with_shape(shape), i64[shape]


@TopK.reference
def _(x: np.ndarray, k: np.ndarray, *, axis: int, largest: int, sorted: int) -> tuple[np.ndarray, np.ndarray]:
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(widen(x), axis), axis, stable=True), axis)
    else:
        order = np.argsort(widen(x), axis, stable=True)
    indices = order.take(np.arange(k.item()), axis)
    return np.take_along_axis(x, indices, axis), indices
