"""What decompositions share: typed literals, sizes as values, and the conditions under which they apply."""

from __future__ import annotations

import functools
from collections.abc import Iterable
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


def as_shape(sizes: Iterable[Extent]) -> Value | np.ndarray:
    """Return `sizes` as one int64 tensor."""
    listed = list(sizes)
    if all(isinstance(size, int) for size in listed):
        return np.array(listed, np.int64)
    return Concat(*([size] if isinstance(size, int) else size for size in listed), axis=0)


def reshaped(x: Value, sizes: Iterable[Extent]) -> Value:
    """Return `x` with the shape `sizes`, any of which may be zero."""
    return Reshape(x, as_shape(sizes), allowzero=1)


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
