"""Operators that put the contents of windows back into an image, or read windows at displaced positions."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, i64
from glassine.errors import ShapeError
from glassine.ir import Value, fresh, op
from glassine.ir.sizes import common_dtype, require_equal
from glassine.ops.common import FLOATS, require_least_rank, require_rank
from glassine.ops.movement import Expand
from glassine.ops.nn.arrays import per_channel, wide
from glassine.ops.nn.checks import divide_evenly, listed_sizes, per_axis, require_count, require_shape
from glassine.ops.nn.convolution import convolved_shape, weigh_columns
from glassine.ops.nn.spelling import constant, layer
from glassine.ops.nn.window import Ints, checked_output, sliding_window, spread
from glassine.ops.scatter import ScatterElements
from glassine.ops.shapes import Reshape
from glassine.ops.spelling import extents, reshape, vector


@layer(dtypes={"x": FLOATS, "indices": (i64,), "output_shape": (i64,)})
def MaxUnpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Put each element at the flat index that MaxPool gave for it, in a tensor of zeros."""
    require_least_rank(x, "its input", 3)
    require_rank(indices, "its indices", x.rank)
    shape, (batch, channels, *pooled), rank = output_shape, extents(x), x.rank - 2
    if shape is None:
        margins = per_axis(pads, "pads", 2 * rank, 0)
        axes = zip(pooled, per_axis(strides, "strides", rank, 1), per_axis(kernel_shape, "kernel_shape", rank, 1))
        image = [(n - 1) * step + (taps - sum(margins[axis::rank])) for axis, (n, step, taps) in enumerate(axes)]
        shape = vector(batch, channels, *image)
    count = batch * channels * math.prod(pooled)
    zeros = Reshape(Expand(constant(0, x), shape), [-1])
    return Reshape(ScatterElements(zeros, reshape(indices, count), reshape(x, count)), shape, allowzero=1)


@op(dtypes={"image_shape": (i64,), "block_shape": (i64,)})
def Col2Im(
    x: TensorType,
    image_shape: TensorType,
    block_shape: TensorType,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Add the columns of `x`, `[batch, channels * taps, windows]`, into the windows of an image."""
    require_rank(x, "its input", 3)
    require_rank(image_shape, "image_shape", 1)
    if x.dtype.kind == "string":
        raise ShapeError("strings cannot be added")
    rank = image_shape.shape[0]
    if not isinstance(rank, int):
        return x.with_shape(None)
    require_count(rank, "the length of image_shape", most=32)
    require_shape(block_shape, "block_shape", rank)
    image, block = listed_sizes(image_shape, "image_shape", rank), block_shape.sizes
    if block is None:
        return x.with_shape((x.shape[0], fresh(), *image))
    window = sliding_window(image, block, dilations=dilations, pads=pads, strides=strides)
    if image_shape.sizes is not None:
        require_equal(x.shape[2], dims.prod(checked_output(window)), "it has {} columns for an image of {} windows")
    taps = dims.prod(block)
    require_equal(x.shape[1] % taps, 0, "columns of {} elements do not hold whole blocks of {}", x.shape[1], taps)
    return x.with_shape((x.shape[0], x.shape[1] // taps, *image))


@Col2Im.reference
def _(x: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray, **attributes: Any) -> np.ndarray:
    image, taps = tuple(image_shape.tolist()), int(block_shape.prod())
    window = sliding_window(image, block_shape.tolist(), **attributes)
    columns = (x if x.dtype.kind in "biuc" else wide(x)).reshape(len(x), x.shape[1] // taps, taps, *window.output)
    return spread(columns, window, dims.fixed(window.output), image)


@op(dtypes={"x": FLOATS})
def DeformConv(
    x: TensorType,
    w: TensorType,
    offset: TensorType,
    bias: TensorType | None = None,
    mask: TensorType | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Convolve, moving each tap by its `offset` and weighing it by its `mask`. Between elements, interpolate."""
    shape = convolved_shape(
        x, w, bias, group, dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides
    )
    divide_evenly(x.shape[1], require_count(offset_group, "offset_group"), "its channels")
    taps = offset_group * dims.prod(w.shape[2:])
    require_shape(offset, "its offset", shape[0], taps * (x.rank - 2), *shape[2:])
    require_shape(mask, "its mask", shape[0], taps, *shape[2:])
    return TensorType(common_dtype((x, w, offset, bias, mask)), shape)


@DeformConv.reference
def _(
    x: np.ndarray,
    w: np.ndarray,
    offset: np.ndarray,
    bias: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    window = sliding_window(x.shape[2:], w.shape[2:], **attributes)
    (batch, channels, *image), groups = x.shape, attributes["offset_group"]
    kernel, begins, output = map(dims.fixed, (window.kernel, window.begins, window.output))
    rank, taps, count = len(image), math.prod(kernel), math.prod(output)
    by_tap = np.indices(kernel).reshape(rank, taps).T * window.dilations - begins
    by_window = np.indices(output).reshape(rank, count).T * window.strides
    moves = wide(offset).reshape(batch, groups, taps, rank, count).swapaxes(3, 4)
    points = (by_tap[:, None] + by_window + moves).reshape(batch, groups, 1, taps * count, rank)
    columns = _sample(wide(x).reshape(batch, groups, channels // groups, *image), points)
    if mask is not None:
        columns = columns * wide(mask).reshape(batch, groups, 1, taps * count)
    y = weigh_columns(columns.reshape(batch, channels, taps, *output), wide(w), attributes["group"])
    return y if bias is None else y + per_channel(bias, y.ndim)


def _sample(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `x`, `[batch, groups, channels, *image]`, linearly at `points`. Outside the image it is zero."""
    image = x.shape[3:]
    framed = np.pad(x, [(0, 0)] * 3 + [(1, 1)] * len(image))
    flat = framed.reshape(*x.shape[:3], math.prod(framed.shape[3:]))
    below, total = np.floor(points), np.zeros((), x.dtype)
    for corner in itertools.product((0, 1), repeat=len(image)):
        weight = np.where(corner, points - below, 1 - (points - below)).prod(axis=-1).astype(x.dtype)
        places = tuple(np.moveaxis(below + corner + 1, -1, 0).astype(np.int64))
        total = total + weight * np.take_along_axis(flat, np.ravel_multi_index(places, framed.shape[3:], "clip"), 3)
    return total
