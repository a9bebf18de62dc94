"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glassine import ops
from glassine.dtypes import boolean, i32, i64
from glassine.ir import Op, Value
from glassine.torchio.aten.elementwise import scaled
from glassine.torchio.aten.table import Call, at_least_1d, cast, require, reshape, size, translates, vector


def _axes(x: Value, axes: Any) -> list[int]:
    """Return the axes to reduce, where none at all stands for every one."""
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.rank for axis in axes or range(x.rank)) if x.rank else []


def _reduce(op: Op, x: Value, axes: Any, keep: bool) -> Value:
    return op(x, cast(_axes(x, axes), i64), keepdims=int(keep)) if x.rank else x


def _reduction(op: Op) -> Callable[..., Value]:
    def translation(call: Call, x: Value, axes: Any = None, keep: bool = False, *_: Any) -> Value:
        return _reduce(op, _numeric(cast(x, call.dtype)), axes, keep)

    return translation


def _whole(op: Op) -> Callable[..., Value]:
    return lambda call, x, *_: _reduction(op)(call, x)


def _numeric(x: Value) -> Value:
    return cast(x, i32) if x.dtype is boolean else x


translates("sum.dim_IntList")(_reduction(ops.ReduceSum))
translates("mean.dim")(_reduction(ops.ReduceMean))
translates("prod.dim_int")(_reduction(ops.ReduceProd))
translates("amax max")(_reduction(ops.ReduceMax))
translates("amin min")(_reduction(ops.ReduceMin))
translates("mean")(_whole(ops.ReduceMean))
translates("prod")(_whole(ops.ReduceProd))


@translates("any any.dim any.dims")
def _any(call: Call, x: Value, axes: Any = None, keep: bool = False) -> Value:
    flags = cast(x, boolean)
    return flags if axes == [] else ops.Greater(_reduce(ops.ReduceMax, cast(flags, i32), axes, keep), 0)


def _position(op: Op) -> Callable[..., Value]:
    def translation(call: Call, x: Value, axis: int | None, keep: bool) -> Value:
        if axis is None or not x.rank:
            return reshape(op(ops.Reshape(_numeric(x), [-1]), axis=0), call.shape)
        return op(_numeric(x), axis=axis, keepdims=int(keep))

    return translation


def _extreme(reduction: Op, position: Op) -> Callable[..., tuple[Value, Value]]:
    return lambda *arguments: (_reduction(reduction)(*arguments), _position(position)(*arguments))


translates("argmax")(_position(ops.ArgMax))
translates("argmin")(_position(ops.ArgMin))
translates("max.dim")(_extreme(ops.ReduceMax, ops.ArgMax))
translates("min.dim")(_extreme(ops.ReduceMin, ops.ArgMin))


@translates("var_mean.correction")
def _var_mean(call: Call, x: Value, axes: Any, correction: Any, keep: bool) -> tuple[Value, Value]:
    centred = x - _reduce(ops.ReduceMean, x, axes, True)
    count = cast(1, i64)
    for axis in _axes(x, axes):
        count = count * size(x, axis)
    freedom = ops.Relu(cast(count, x.dtype) - cast(1 if correction is None else correction, x.dtype))
    return _reduce(ops.ReduceSum, centred * centred, axes, keep) / freedom, _reduce(ops.ReduceMean, x, axes, keep)


@translates("var.correction")
def _var(call: Call, *arguments: Any) -> Value:
    return _var_mean(call, *arguments)[0]


@translates("linalg_vector_norm")
def _norm(call: Call, x: Value, order: float, axes: Any, keep: bool, *_: Any) -> Value:
    x = cast(x, call.dtype)
    if order == 0:
        return _reduce(ops.ReduceSum, cast(cast(x, boolean), x.dtype), axes, keep)
    if op := {1: ops.ReduceSum, float("inf"): ops.ReduceMax, float("-inf"): ops.ReduceMin}.get(order):
        return _reduce(op, ops.Abs(x), axes, keep)
    if order == 2:
        return _reduce(ops.ReduceL2, x, axes, keep) if x.rank else ops.Abs(x)
    return _reduce(ops.ReduceSum, ops.Abs(x) ** float(order), axes, keep) ** (1 / order)


@translates("cumsum")
def _cumsum(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.CumSum(cast(x, call.dtype), axis) if x.rank else x


@translates("_softmax")
def _softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.Softmax(x, axis=axis) if x.rank else scaled(x, 0) + 1.0


@translates("_log_softmax")
def _log_softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.LogSoftmax(x, axis=axis) if x.rank else x - x


@translates("topk")
def _topk(call: Call, x: Value, k: Any, axis: int, largest: bool, *_: Any) -> tuple[Value, Value]:
    require(x.rank, "it sorts a scalar")
    return ops.TopK(x, vector([k]), axis=axis, largest=int(largest))


@translates("sort")
def _sort(call: Call, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    return _topk(call, x, size(at_least_1d(x), axis), axis, descending)


@translates("sort.stable")
def _stable_sort(call: Call, x: Value, stable: bool, axis: int, descending: bool) -> tuple[Value, Value]:
    return _sort(call, x, axis, descending)
