"""Random draws. A node with a `seed` gives the same draws each time it runs; one without gives new ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType, f32, i32
from glassine.errors import RunError, SchemaError
from glassine.ir import op
from glassine.ops.tail._common import shape_of_rank


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _drawn(dtype: DType, shape: tuple[int, ...]) -> TensorType:
    if any(size < 0 for size in shape):
        raise SchemaError(f"the shape {list(shape)} has a negative size")
    return TensorType(dtype, tuple(shape))


def _normal(*, shape: tuple[int, ...], mean: float, scale: float, seed: float | None, **_: Any) -> np.ndarray:
    return mean + scale * _generator(seed).standard_normal(shape)


def _uniform(*, shape: tuple[int, ...], low: float, high: float, seed: float | None, dtype: DType | None) -> np.ndarray:
    # Drawn in float32 where that is the result's type, since rounding a wider draw could give 1.
    unit = _generator(seed).random(shape, np.float32 if dtype in (None, f32) else np.float64)
    return low + (high - low) * unit


@op(random=True)
def RandomNormal(
    *,
    shape: tuple[int, ...],
    dtype: DType | None = f32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> TensorType:
    """Draws from a normal distribution."""
    return _drawn(dtype or f32, shape)


@op(random=True)
def RandomUniform(
    *, shape: tuple[int, ...], dtype: DType | None = f32, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> TensorType:
    """Draws from a uniform distribution."""
    return _drawn(dtype or f32, shape)


RandomNormal.reference(_normal)
RandomUniform.reference(_uniform)


@op(random=True)
def RandomNormalLike(
    x: TensorType, *, dtype: DType | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> TensorType:
    """Draws from a normal distribution, in the shape of `x`."""
    return x.with_dtype(dtype or x.dtype)


@RandomNormalLike.reference
def _(x: np.ndarray, **attributes: Any) -> np.ndarray:
    return _normal(shape=x.shape, **attributes)


@op(random=True)
def RandomUniformLike(
    x: TensorType, *, dtype: DType | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> TensorType:
    """Draws from a uniform distribution, in the shape of `x`."""
    return x.with_dtype(dtype or x.dtype)


@RandomUniformLike.reference
def _(x: np.ndarray, *, dtype: DType | None, **attributes: Any) -> np.ndarray:
    return _uniform(shape=x.shape, dtype=dtype or DType.of(x.dtype), **attributes)


@op(random=True)
def Bernoulli(p: TensorType, *, dtype: DType | None = None, seed: float | None = None) -> TensorType:
    """One with probability `p`, else zero."""
    return p.with_dtype(dtype or p.dtype)


@Bernoulli.reference
def _(p: np.ndarray, *, dtype: DType | None, seed: float | None) -> np.ndarray:
    return _generator(seed).random(p.shape) < p.astype(np.float64)


@op(random=True)
def Multinomial(
    logits: TensorType, *, dtype: DType | None = i32, sample_size: int = 1, seed: float | None = None
) -> TensorType:
    """For each row, `sample_size` classes drawn with the probabilities softmax(logits)."""
    rows, _ = shape_of_rank(logits, 2, "the logits")
    if sample_size < 0:
        raise SchemaError(f"sample_size is {sample_size}, but must not be negative")
    return TensorType(dtype or i32, (rows, sample_size))


@Multinomial.reference
def _(logits: np.ndarray, *, dtype: DType | None, sample_size: int, seed: float | None) -> np.ndarray:
    wide = logits.astype(np.float64)
    totals = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1)
    if np.isnan(totals).any():
        raise RunError("the greatest logit of each row must be finite")
    draws = _generator(seed).random((len(logits), sample_size)) * totals[:, -1:]
    return np.array([np.searchsorted(*row, side="right") for row in zip(totals, draws)]).reshape(draws.shape)
