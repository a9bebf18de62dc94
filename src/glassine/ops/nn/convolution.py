"""Convolution and its transpose."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine.dims import Dim, Shape
from glassine.dtypes import TensorType
from glassine.ir import op
from glassine.ir.sizes import common_dtype, require_equal
from glassine.ops.common import FLOATS, require_least_rank, require_rank
from glassine.ops.nn.arrays import per_channel, wide
from glassine.ops.nn.checks import divide_evenly, require_count, require_shape
from glassine.ops.nn.window import Ints, Window, checked_output, sliding_window, spread, taps, transposed_window


def convolved_shape(x: TensorType, w: TensorType, bias: TensorType | None, group: int, **attributes: Any) -> Shape:
    """For a type rule: check the operands of a convolution of any element type, and return its output's shape."""
    _check_operands(x, w, group)
    problem = f"its input has {{}} channels, but its weights take {{}}{f' in {group} groups' * (group > 1)}"
    require_equal(x.shape[1], w.shape[1] * group, problem)
    divide_evenly(w.shape[0], group, "its output channels")
    return _result_shape(x, w, bias, w.shape[0], sliding_window(x.shape[2:], w.shape[2:], **attributes))


def convolve(x: np.ndarray, w: np.ndarray, group: int, **attributes: Any) -> np.ndarray:
    """Convolve as one matrix product for each group, over a copy of what each tap reads."""
    window = sliding_window(x.shape[2:], w.shape[2:], **attributes)
    return weigh_columns(np.stack(list(taps(x, window)), axis=2), w, group)


def weigh_columns(columns: np.ndarray, w: np.ndarray, group: int) -> np.ndarray:
    """Apply the weights `w` to `columns`, which is `[batch, channels, taps, *output]`."""
    batch, output, depth = len(columns), columns.shape[3:], math.prod(w.shape[1:])
    y = w.reshape(group, len(w) // group, depth) @ columns.reshape(batch, group, depth, math.prod(output))
    return y.reshape(batch, len(w), *output)


@op(dtypes={"x": FLOATS})
def Conv(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Correlate `x`, `[batch, channels, *sizes]`, with `w`, `[filters, channels / group, *kernel]`."""
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    shape = convolved_shape(x, w, bias, group, kernel_shape=kernel_shape, **geometry)
    return TensorType(common_dtype((x, w, bias)), shape)


@Conv.reference
def _(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, **attributes: Any) -> np.ndarray:
    y = convolve(wide(x), wide(w), **attributes)
    return y if bias is None else y + per_channel(bias, y.ndim)


@op(dtypes={"x": FLOATS})
def ConvTranspose(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Let each element of `x` add a scaled copy of `w`, `[channels, filters / group, *kernel]`, to the output."""
    _check_operands(x, w, group)
    require_equal(x.shape[1], w.shape[0], "its input has {} channels, but its weights take {}")
    divide_evenly(w.shape[0], group, "its input channels")
    window = transposed_window(
        x.shape[2:], w.shape[2:], kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads,
        auto_pad=auto_pad, output_padding=output_padding, output_shape=output_shape,
    )  # fmt: skip
    return TensorType(common_dtype((x, w, bias)), _result_shape(x, w, bias, w.shape[1] * group, window))


@ConvTranspose.reference
def _(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, *, group: int, **attributes: Any) -> np.ndarray:
    window = transposed_window(x.shape[2:], w.shape[2:], **attributes)
    batch, depth, sizes = len(x), len(w) // group, x.shape[2:]
    weights = wide(w).reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = weights @ wide(x).reshape(batch, group, depth, math.prod(sizes))
    columns = columns.reshape(batch, group * w.shape[1], math.prod(w.shape[2:]), *sizes)
    y = spread(columns, window, sizes, window.output)
    return y if bias is None else y + per_channel(bias, y.ndim)


def _check_operands(x: TensorType, w: TensorType, group: int) -> None:
    require_least_rank(x, "its input", 3)
    require_rank(w, "its weights", x.rank)
    require_count(group, "group")


def _result_shape(x: TensorType, w: TensorType, bias: TensorType | None, filters: Dim, window: Window) -> Shape:
    for found, declared in zip(w.shape[2:], window.kernel):
        require_equal(found, declared, "its weights have {} taps on an axis where kernel_shape says {}")
    require_shape(bias, "its bias", filters)
    return (x.shape[0], filters, *checked_output(window))
