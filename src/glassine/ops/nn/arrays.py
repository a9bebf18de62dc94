"""NumPy idioms that the references of several layers share."""

from __future__ import annotations

import math

import numpy as np


def wide(x: np.ndarray) -> np.ndarray:
    """Return `x` in the precision that references compute in: float32, unless it is float64."""
    return x if x.dtype == np.float64 else x.astype(np.float32, copy=False)


def mean(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Average over `axes` and keep them. Sums run in float64, and the mean of nothing is NaN without a warning."""
    return (x.sum(axes, np.float64, keepdims=True) / np.float64(math.prod(x.shape[i] for i in axes))).astype(x.dtype)


def per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    """Shape a vector so that it broadcasts along axis 1 of a tensor of `rank`."""
    return wide(values).reshape(values.shape + (1,) * (rank - 2))


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-x))."""
    return 1 / (1 + np.exp(-x))
