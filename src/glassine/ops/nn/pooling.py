"""Pooling over sliding windows and over whole images."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, i64
from glassine.ir import Value, op
from glassine.ops.common import FLOATS, require_choice, require_least_rank
from glassine.ops.nn.arrays import wide
from glassine.ops.nn.checks import BYTES, first, require_count
from glassine.ops.nn.spelling import cast, layer, widen
from glassine.ops.nn.window import Ints, checked_output, sliding_window, taps
from glassine.ops.reduce import ReduceMax, ReduceMean, ReduceSum
from glassine.ops.spelling import ranked
from glassine.ops.unary import Abs, Sqrt


def _pooled(
    x: TensorType, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int
) -> TensorType:
    require_least_rank(x, "its input", 3)
    require_choice("ceil_mode", ceil_mode, (0, 1))
    window = sliding_window(
        x.shape[2:], kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )  # fmt: skip
    return x.with_shape((*x.shape[:2], *checked_output(window)))


@op(dtypes={"x": (*FLOATS, *BYTES)})
def MaxPool(
    x: TensorType,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """Take the greatest element of each window, and optionally its flat index. Padding takes no part; NaN wins."""
    require_choice("storage_order", storage_order, (0, 1))
    y = _pooled(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return first((y, y.with_dtype(i64)), outputs)


@MaxPool.reference
def _(x: np.ndarray, *, storage_order: int, outputs: int, **attributes: Any) -> tuple[np.ndarray, ...]:
    window = sliding_window(x.shape[2:], **attributes)
    x, lowest = (x, np.iinfo(x.dtype).min) if x.dtype.kind in "iu" else (wide(x), -np.inf)
    y = functools.reduce(np.maximum, taps(x, window, lowest))
    if outputs == 1:
        return (y,)
    area = math.prod(x.shape[2:])
    within = np.arange(area).reshape(x.shape[2:], order="F" if storage_order else "C")
    flat = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * within.ndim) * area + within
    indices = np.full(y.shape, -1)
    for values, places in zip(taps(x, window, lowest), taps(flat, window, -1)):
        indices = np.where((indices < 0) & ((values == y) | (values != values)), places, indices)
    return y, indices


@op(dtypes={"x": FLOATS})
def AveragePool(
    x: TensorType,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Average each window. Padding counts if `count_include_pad`; what `ceil_mode` reaches beyond it never does."""
    require_choice("count_include_pad", count_include_pad, (0, 1))
    return _pooled(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)


@AveragePool.reference
def _(x: np.ndarray, *, count_include_pad: int, **attributes: Any) -> np.ndarray:
    window = sliding_window(x.shape[2:], **attributes)
    total = functools.reduce(np.add, taps(wide(x), window))
    counted = np.ones(x.shape[2:], total.dtype)
    if count_include_pad:
        counted = np.pad(counted, list(zip(dims.fixed(window.begins), dims.fixed(window.ends))), constant_values=1)
        window = replace(window, begins=(0,) * counted.ndim)
    return total / np.maximum(functools.reduce(np.add, taps(counted, window)), 1)


@op(dtypes={"x": FLOATS})
def LpPool(
    x: TensorType,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Take the p-norm of each window."""
    require_count(p, "p")
    return _pooled(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)


@LpPool.reference
def _(x: np.ndarray, *, p: int, **attributes: Any) -> np.ndarray:
    return functools.reduce(np.add, taps(np.abs(wide(x)) ** p, sliding_window(x.shape[2:], **attributes))) ** (1 / p)


@LpPool.decomposition
@ranked
def _(x: Value, *, p: int, **attributes: Any) -> Value | None:
    if attributes["ceil_mode"]:  # windows then differ in how many taps AveragePool counts
        return None
    average = AveragePool(Abs(widen(x)) ** float(p), count_include_pad=1, **attributes)
    return cast(_root(average * float(math.prod(attributes["kernel_shape"])), p), x.dtype)


@layer(dtypes={"x": FLOATS})
def GlobalAveragePool(x: Value) -> Value:
    """Average each channel of each image."""
    return ReduceMean(x, _spatial_axes(x))


@layer(dtypes={"x": FLOATS})
def GlobalMaxPool(x: Value) -> Value:
    """Take the greatest element of each channel of each image."""
    return ReduceMax(x, _spatial_axes(x))


@layer(dtypes={"x": FLOATS})
def GlobalLpPool(x: Value, *, p: int = 2) -> Value:
    """Take the p-norm of each channel of each image."""
    return cast(_root(ReduceSum(Abs(widen(x)) ** float(require_count(p, "p")), _spatial_axes(x)), p), x.dtype)


def _spatial_axes(x: Value) -> list[int]:
    require_least_rank(x, "its input", 3)
    return list(range(2, x.rank))


def _root(x: Value, p: int) -> Value:
    return x if p == 1 else Sqrt(x) if p == 2 else x ** (1 / p)
