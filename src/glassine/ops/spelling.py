"""What decompositions share: typed literals, sizes as values, and the conditions under which they apply."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias, cast

import numpy as np

from glassine.dtypes import f32
from glassine.ir import Value
from glassine.ops.cast import Cast
from glassine.ops.common import F, is_narrow
from glassine.ops.gather import Gather
from glassine.ops.generate import Range
from glassine.ops.movement import Concat
from glassine.ops.shapes import Reshape, Shape, Squeeze, Unsqueeze

Extent: TypeAlias = Any
"""A size inside a decomposition: an `int`, or an int64 `Value` of shape [1]. Both take `+`, `-` and `*`."""


def like(x: Value, literal: Any) -> np.ndarray:
    """Return `literal` as an array with the dtype of `x`."""
    return np.asarray(literal).astype(x.dtype.numpy)


def extents(x: Value) -> list[Extent]:
    """Return the size of each axis of `x`."""
    shape = None if x.tensor.is_static else Shape(x)
    return [size if isinstance(size, int) else Gather(shape, [axis]) for axis, size in enumerate(x.shape)]


def quotient(a: Extent, b: Extent) -> Extent:
    """Return `a // b` for sizes that are not negative."""
    return a / b if isinstance(a, Value) or isinstance(b, Value) else a // b


def vector(*sizes: Extent) -> Any:
    """Return sizes as the int64 vector that operators take."""
    if not any(isinstance(size, Value) for size in sizes):
        return np.array(sizes, np.int64)
    return sizes[0] if len(sizes) == 1 else Concat(*(x if isinstance(x, Value) else [x] for x in sizes), axis=0)


def reshape(x: Value, *shape: Extent) -> Value:
    """Return `x` with the given sizes, any of which may be zero."""
    return Reshape(x, vector(*shape), allowzero=1)


def positions(x: Value, size: Extent, trailing: int = 0) -> Value:
    """Return 0, 1, ... up to `size` in the graph of `x`, followed by `trailing` axes of size 1."""
    assert x.graph is not None
    limit = x.graph.add_constant(np.int64(size)) if isinstance(size, int) else Squeeze(size, [0])
    counted = Range(0, limit, 1)
    return Unsqueeze(counted, list(range(1, trailing + 1))) if trailing else counted


def ranked(decomposition: F) -> F:
    """Make a decomposition decline when the rank of an input is unknown."""

    @functools.wraps(decomposition)
    def wrapper(*inputs: Value | None, **attributes: Any) -> Any:
        return decomposition(*inputs, **attributes) if all(x is None or x.has_shape for x in inputs) else None

    return cast(F, wrapper)


def in_float32(decomposition: F) -> F:
    """Make a decomposition compute narrow floats in float32, so that like the reference it rounds only once."""

    @functools.wraps(decomposition)
    def wrapper(first: Value, *others: Value | None, **attributes: Any) -> Any:
        if not is_narrow(first.dtype):
            return decomposition(first, *others, **attributes)
        inputs = [Cast(x, to=f32) if x is not None and x.dtype is first.dtype else x for x in (first, *others)]
        result = decomposition(*inputs, **attributes)
        return result and Cast(result, to=first.dtype)

    return cast(F, wrapper)
