"""Phrases that the decompositions of several layers share. All hold for symbolic sizes, and for sizes of zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType, f32, f64
from glassine.ir import Constant, Graph, Op, Value, building, composite, run_region
from glassine.ops.cast import Cast
from glassine.ops.movement import Expand, Slice
from glassine.ops.shapes import Shape, Unsqueeze
from glassine.ops.spelling import Extent, ranked, reshape, vector


def layer(**fields: Any) -> Callable[[Callable[..., Any]], Op]:
    """Register a `composite` operator that stays whole while the rank of an input is unknown."""

    def register(body: Callable[..., Any]) -> Op:
        defined = composite(**fields)(body)
        defined.decomposition(ranked(body))
        return defined

    return register


def defines(op: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a decomposition that is also the reference of `op`: `layer`, for an operator with its own rule."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        @op.reference
        def _(*arrays: np.ndarray | None, **attributes: Any) -> tuple[Any, ...]:
            graph = Graph()
            with building(graph):
                inputs = [None if x is None else graph.add_input("", TensorType.of(x)) for x in arrays]
                results = body(*inputs, **attributes)
            for index, value in enumerate(results if isinstance(results, tuple) else (results,)):
                graph.set_output(str(index), value)
            return tuple(run_region(graph, [x for x in arrays if x is not None]))

        return op.decomposition(ranked(body))

    return register


def constant(array: Any, beside: Value, dtype: DType | None = None) -> Value:
    """Return `array` as a value in the graph of `beside`, with its element type unless `dtype` gives another."""
    assert beside.graph is not None
    with building(beside.graph):
        return Constant(value=np.asarray(array).astype((dtype or beside.dtype).numpy))


def cast(x: Value, dtype: DType) -> Value:
    """Return `x` with the element type `dtype`."""
    return x if x.dtype is dtype else Cast(x, to=dtype)


def widen(x: Value) -> Value:
    """Return `x` in the precision that layers compute in: float32, unless it is float64."""
    return x if x.dtype is f64 else cast(x, f32)


def size(x: Value, axis: int) -> Extent:
    """Return the size of one axis of `x`."""
    axis %= x.rank
    return x.shape[axis] if isinstance(x.shape[axis], int) else Shape(x, start=axis, end=axis + 1)


def expand(x: Value, *shape: Extent) -> Value:
    """Return `x` broadcast to the given sizes."""
    return Expand(x, vector(*shape))


def section(x: Value, axis: int, start: Extent, stop: Extent, step: int = 1) -> Value:
    """Return `x[start:stop:step]` along `axis`."""
    return Slice(x, vector(start), vector(stop), vector(axis), vector(step))


def along(values: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along `axis` of a tensor of `rank`."""
    trailing = rank - 1 - axis % rank
    return Unsqueeze(values, list(range(1, trailing + 1))) if trailing else values


def scalar(x: Value) -> Value:
    """Return a tensor of one element without its axes."""
    return reshape(x) if x.rank else x


def plus(x: Value, bias: Value | None) -> Value:
    """Return `x + bias` in the precision of `x`, or `x` if `bias` is left out."""
    return x if bias is None else x + cast(bias, x.dtype)


def times(x: Value, factor: float) -> Value:
    """Return `x * factor`, without a node if the factor is 1."""
    return x if factor == 1 else x * float(factor)
