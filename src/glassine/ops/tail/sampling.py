"""Random draws. A node with a `seed` gives the same draws each time it runs; one without gives new ones."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType, bf16, f16, f32, i32
from glassine.errors import RunError, SchemaError
from glassine.ir import op
from glassine.ops.tail._common import shape_of_rank

_DIGITS = {f32: 24, f16: 11, bf16: 8}


def _drawn(dtype: DType, shape: tuple[int, ...]) -> TensorType:
    if any(size < 0 for size in shape):
        raise SchemaError(f"the shape {list(shape)} has a negative size")
    return TensorType(dtype, tuple(shape))


def seed_key(seed: float) -> int:
    """Return the key of the stream that a `seed` attribute stands for."""
    return int(np.float32(seed).view(np.uint32))


def _words(shape: tuple[int, ...], seed: float | None) -> np.ndarray:
    """Return the SplitMix64 stream, as native code draws it too: each word depends only on the key and its position."""
    key = int.from_bytes(os.urandom(8)) if seed is None else seed_key(seed)
    z = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)).reshape(shape)


def _fractions(shape: tuple[int, ...], seed: float | None) -> np.ndarray:
    """Return uniform draws from [0, 1) with all the digits of f64."""
    return np.asarray((_words(shape, seed) >> 11) / 2**53)


def _normal(*, shape: tuple[int, ...], mean: float, scale: float, seed: float | None, **_: Any) -> np.ndarray:
    words = _words(shape, seed)
    radius = np.sqrt(-2 * np.log(((words >> 32) + 0.5) / 2**32))
    return mean + scale * radius * np.sin(np.pi * ((words & 0xFFFFFFFF) / 2**32 - 0.5))


def _uniform(*, shape: tuple[int, ...], low: float, high: float, seed: float | None, dtype: DType | None) -> np.ndarray:
    # With no more digits than the result has, since rounding could give 1.
    digits = _DIGITS.get(dtype or f32, 53)
    return low + (high - low) * ((_words(shape, seed) >> (64 - digits)) / 2**digits)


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
    return _fractions(p.shape, seed) < p.astype(np.float64)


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
    exact = logits.astype(np.float64)
    totals = np.exp(exact - exact.max(1, keepdims=True)).cumsum(1)
    if np.isnan(totals).any():
        raise RunError("the greatest logit of each row must be finite")
    draws = _fractions((len(logits), sample_size), seed) * totals[:, -1:]
    return np.array([np.searchsorted(*row, side="right") for row in zip(totals, draws)]).reshape(draws.shape)
