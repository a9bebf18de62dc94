"""Reductions along axes, and the operators that normalise along one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import DType, TensorType, boolean, f64, i64
from glassine.ir import Op, Value, fresh, op
from glassine.ir.sizes import normalize_axes, normalize_axis, require_at_most
from glassine.ops.arithmetic import Equal, Where, divide
from glassine.ops.cast import Cast
from glassine.ops.common import FLOATS, IN_PLACE, INDICES, NUMBERS, Axes, integers, widened
from glassine.ops.shapes import with_more_axes
from glassine.ops.spelling import extents, in_float32, positions, ranked
from glassine.ops.unary import Abs, Exp, IsInf, Log, Sqrt


def reduced_axes(x: TensorType, axes: TensorType | None = None, noop_with_empty_axes: int = 0) -> Axes | None:
    """Return the axes that a reduction of `x` runs over, in order, or `None` if they depend on data."""
    listed = () if axes is None else integers(axes)
    if listed is None:
        return None
    return tuple(sorted(normalize_axes(listed, x.rank)) if listed or noop_with_empty_axes else range(x.rank))


def _reduced(x: TensorType, axes: Axes, keepdims: int) -> TensorType:
    return x.with_shape(tuple(1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes))


def _reduction(
    name: str, doc: str, reduce: Callable[..., Any], dtypes: Collection[DType] = NUMBERS, *, on_sizes: bool = False
) -> Op:
    """Define a reduction from a function of an array, `axis` and `keepdims`."""

    def rule(
        x: TensorType, axes: TensorType | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> TensorType:
        if x.known_shape is None and axes is None and not keepdims and not noop_with_empty_axes:
            return x.with_shape(())
        if (chosen := reduced_axes(x, axes, noop_with_empty_axes)) is not None:
            return _reduced(x, chosen, keepdims)
        assert axes is not None
        return x.with_shape(tuple(fresh() for _ in x.shape)) if keepdims else with_more_axes(x, axes, -1)

    def reference(x: np.ndarray, axes: np.ndarray | None = None, *, keepdims: int, noop_with_empty_axes: int) -> Any:
        listed = () if axes is None else tuple(map(int, axes.flat))
        return reduce(
            x, axis=listed if listed or noop_with_empty_axes else tuple(range(x.ndim)), keepdims=bool(keepdims)
        )

    rule.__doc__ = doc
    defined = op(rule, name=name, dtypes={"x": dtypes, "axes": INDICES})
    defined.reference(widened(reference))
    if on_sizes:
        defined.symbolic(reference)
    return defined


def _sum(x: np.ndarray, **where: Any) -> np.ndarray:
    # NumPy sums pairwise only along the last axis; float64 keeps the others as accurate.
    return np.sum(x, dtype=np.float64 if x.dtype.kind == "f" else x.dtype, **where)


def _mean(x: np.ndarray, *, axis: Axes, keepdims: bool) -> np.ndarray:
    wide = np.dtype(f"{x.dtype.kind}8")
    total = np.sum(x, axis, wide, keepdims=keepdims)
    return divide(total, np.array(math.prod(x.shape[i] for i in axis), wide))


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _max(x: np.ndarray, **where: Any) -> np.ndarray:
    return np.max(x, initial=_limits(x.dtype)[0], **where)


def _min(x: np.ndarray, **where: Any) -> np.ndarray:
    return np.min(x, initial=_limits(x.dtype)[1], **where)


def _log_sum_exp(x: np.ndarray, *, axis: Axes, keepdims: bool) -> np.ndarray:
    x = x.astype(np.float64)
    peak = _max(x, axis=axis, keepdims=True)
    peak = np.where(np.isinf(peak), 0, peak)
    result = np.log(np.sum(np.exp(x - peak), axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, axis)


ReduceSum = _reduction("ReduceSum", "The sum along `axes`.", _sum, on_sizes=True)
ReduceProd = _reduction(
    "ReduceProd", "The product along `axes`.", lambda x, **where: np.prod(x, dtype=x.dtype, **where), on_sizes=True
)
ReduceMean = _reduction("ReduceMean", "The mean along `axes`; integers round toward zero.", _mean)
ReduceMax = _reduction("ReduceMax", "The largest element along `axes`, or NaN.", _max, (*NUMBERS, boolean))
ReduceMin = _reduction("ReduceMin", "The least element along `axes`, or NaN.", _min, (*NUMBERS, boolean))
ReduceL1 = _reduction("ReduceL1", "The sum of |x| along `axes`.", lambda x, **where: _sum(np.abs(x), **where))
ReduceSumSquare = _reduction("ReduceSumSquare", "The sum of x² along `axes`.", lambda x, **where: _sum(x * x, **where))
ReduceL2 = _reduction(
    "ReduceL2", "The Euclidean norm along `axes`.", lambda x, **where: np.sqrt(_sum(x * x, **where), dtype=np.float64)
)
ReduceLogSum = _reduction(
    "ReduceLogSum", "The log of the sum along `axes`.", lambda x, **where: np.log(_sum(x, **where), dtype=np.float64)
)
ReduceLogSumExp = _reduction("ReduceLogSumExp", "The log of the sum of exp(x) along `axes`.", _log_sum_exp)


def _as_float(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x) if x.dtype.is_float else Cast(function(Cast(x, to=f64)), to=x.dtype)


ReduceL1.decomposition(in_float32(lambda x, axes=None, **how: ReduceSum(Abs(x), axes, **how)))
ReduceSumSquare.decomposition(in_float32(lambda x, axes=None, **how: ReduceSum(x * x, axes, **how)))
ReduceL2.decomposition(in_float32(lambda x, axes=None, **how: _as_float(Sqrt, ReduceSum(x * x, axes, **how))))
ReduceLogSum.decomposition(in_float32(lambda x, axes=None, **how: _as_float(Log, ReduceSum(x, axes, **how))))


@ReduceLogSumExp.decomposition
@ranked
@in_float32
def _(x: Value, axes: Value | None = None, **how: int) -> Value | None:
    def spelled(x: Value) -> Value:
        peak = ReduceMax(x, axes, **(how | {"keepdims": 1}))
        peak = Where(IsInf(peak), 0.0, peak)
        return Log(ReduceSum(Exp(x - peak), axes, **how)) + (peak if how["keepdims"] else ReduceMax(peak, axes, **how))

    return _as_float(spelled, x) if axes is None or axes.constant is not None else None


def _arg_extreme(name: str, doc: str, find: Callable[..., Any]) -> Op:
    def rule(x: TensorType, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> TensorType:
        axis = normalize_axis(axis, x.rank)
        require_at_most(1, x.shape[axis], f"axis {axis} is empty")
        return _reduced(x, (axis,), keepdims).with_dtype(i64)

    def reference(x: np.ndarray, *, axis: int, keepdims: int, select_last_index: int) -> np.ndarray:
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    rule.__doc__ = doc
    defined = op(rule, name=name, dtypes={"x": NUMBERS})
    defined.reference(widened(reference))
    return defined


ArgMax = _arg_extreme("ArgMax", "The index of the largest element along `axis`; a NaN wins.", np.argmax)
ArgMin = _arg_extreme("ArgMin", "The index of the least element along `axis`; a NaN wins.", np.argmin)


def _along_axis(name: str, doc: str, reference: Callable[..., Any]) -> Op:
    def rule(x: TensorType, *, axis: int = -1) -> TensorType:
        normalize_axis(axis, x.rank)
        return x

    rule.__doc__ = doc
    defined = op(rule, name=name, dtypes={"x": FLOATS}, in_place=IN_PLACE)
    defined.reference(widened(reference))
    return defined


def softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    """Return exp(x) scaled to sum to 1 along `axis`."""
    weights = np.exp(x - _max(x, axis=axis, keepdims=True))
    return weights / _sum(weights, axis=axis, keepdims=True).astype(x.dtype)


def log_softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    """Return the logarithm of `softmax`, which stays finite where that underflows."""
    shifted = x - _max(x, axis=axis, keepdims=True)
    # The peak's own 1 is kept out of the sum, where it would swallow what a near certainty falls short by.
    peaks = shifted == 0
    rest = _sum(np.where(peaks, 0, np.exp(shifted)), axis=axis, keepdims=True) + (peaks.sum(axis, keepdims=True) - 1)
    return shifted - np.log1p(rest).astype(x.dtype)


def _hardmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, np.argmax(x, axis, keepdims=True), 1, axis)
    return result


Softmax = _along_axis("Softmax", "exp(x) scaled to sum to 1 along `axis`.", softmax)
LogSoftmax = _along_axis("LogSoftmax", "The logarithm of Softmax.", log_softmax)
Hardmax = _along_axis("Hardmax", "1 at the first largest element along `axis`, and 0 elsewhere.", _hardmax)


@LogSoftmax.decomposition
@in_float32
def _(x: Value, *, axis: int) -> Value:
    shifted = x - ReduceMax(x, [axis])
    return shifted - Log(ReduceSum(Exp(shifted), [axis]))


@Hardmax.decomposition
@ranked
def _(x: Value, *, axis: int) -> Value | None:
    axis %= x.rank
    if not dims.is_at_most(1, x.shape[axis]):
        return None  # ArgMax refuses an empty axis
    return Cast(Equal(positions(x, extents(x)[axis], x.rank - 1 - axis), ArgMax(x, axis=axis)), to=x.dtype)
