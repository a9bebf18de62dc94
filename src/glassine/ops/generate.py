"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, f32
from glassine.errors import ShapeError
from glassine.ir import fresh, op
from glassine.ir.sizes import common_dtype, require_at_most
from glassine.ops.common import INDICES, NUMBERS, elements, expect_at_most, require_scalar, widen, widened


@op(dtypes={"shape": INDICES})
def ConstantOfShape(shape: TensorType, *, value: np.ndarray | None = None) -> TensorType:
    """A tensor of this shape, filled with the one element of `value`, by default a float32 zero."""
    if value is not None and value.size != 1:
        raise ShapeError(f"its value must be one element, but has {value.size}")
    dtype, sizes = f32 if value is None else DType.of(value.dtype), elements(shape)
    if sizes is None:
        return TensorType(dtype, None)
    for size in sizes:
        if size is not None:
            require_at_most(0, size, "the shape holds the size {}", size)
    return TensorType(dtype, tuple(fresh() if size is None else size for size in sizes))


@ConstantOfShape.reference
def _(shape: np.ndarray, *, value: np.ndarray | None) -> np.ndarray:
    return np.full(shape.ravel().tolist(), np.float32(0) if value is None else value.reshape(()))


def _count(start: Any, limit: Any, delta: int | float) -> Dim:
    """Return the length of a Range. Integers may be symbolic."""
    if delta == 0:
        raise ShapeError("its step is 0")
    if isinstance(delta, float):
        if not math.isfinite(steps := (limit - start) / delta):
            raise ShapeError(f"there is no range from {start} to {limit} in steps of {delta}")
        return max(math.ceil(steps), 0)
    span = limit - start if delta > 0 else start - limit
    if isinstance(span, int) or not expect_at_most(0, span):
        span = dims.maximum(span, 0)
    return dims.ceildiv(span, abs(delta))


@op(dtypes={"start": NUMBERS})
def Range(start: TensorType, limit: TensorType, delta: TensorType, *, stash_type: int = 1) -> TensorType:
    """start, start + delta, ... up to but without `limit`."""
    dtype = common_dtype((start, limit, delta))
    for what, t in (("the start", start), ("the limit", limit), ("the step", delta)):
        require_scalar(t, what)
    first, last, step = (None if t.contents is None else widen(t.contents).item() for t in (start, limit, delta))
    known = first is not None and last is not None and isinstance(step, int | float)
    return dtype[_count(first, last, step) if known else fresh()]  # type: ignore[arg-type]


@Range.reference
@widened
def _(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int) -> np.ndarray:
    (count,) = dims.fixed([_count(start.item(), limit.item(), delta.item())])
    return start.reshape(()) + np.arange(count).astype(start.dtype) * delta.reshape(())


@Range.symbolic
def _(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int) -> np.ndarray:
    first, step = start.item(), delta.item()
    return np.array([first + offset for offset in range(0, limit.item() - first, step)], object)
