"""Convolutions. Images are kept channels-last, so that a pixel is a row of a matrix product."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels import tiles
from glassine.kernels.depthwise import depthwise
from glassine.kernels.elementwise import copy, fill
from glassine.kernels.formula import Destination
from glassine.kernels.gemm import gemm
from glassine.kernels.patches import Patches
from glassine.lower.builder import Builder, channels_last
from glassine.lower.products import multiply, packed_at_run_time, with_axis
from glassine.lower.table import lowering, not_f32
from glassine.ops.nn.window import Window, sliding_window

_FEW_CHANNELS = 8
"""With fewer, a tap is too short a run for the tile's loop, so a row of taps is read as one."""


def _unusual_weights(node: Node) -> str | None:
    weights: Any = node.inputs[1]
    if not weights.tensor.is_static:
        return "the shape of its weights is not fixed"
    return "its weights are empty" if 0 in weights.shape else None


@lowering(ops.Conv, unless=(not_f32, _unusual_weights), fuses=True)
def _convolve(node: Node, builder: Builder) -> None:
    image, weights, bias = (*node.inputs, None)[:3]
    assert image is not None and weights is not None
    order, groups = channels_last(image.rank), node.attributes["group"]
    window = sliding_window(image.shape[2:], weights.shape[2:], **node.attributes)
    window = replace(window, output=node.output.shape[2:])
    y = builder.destination(order).transposed(*order)
    if bias is not None:
        y = y.after("Add", builder.ordered(bias))
    if groups > 1 and groups == weights.shape[0] and weights.shape[1] == 1:
        _depthwise(node, window, y, builder)
    elif groups == 1 and set(window.kernel) == set(window.strides) == {1} and not any(padded_axes(window)):
        a = pixels(node, builder)
        multiply(a, _panels(node, builder), y, builder, "pointwise convolution as GEMM")
    else:
        _implicit_gemm(node, window, y, builder)


def padded_axes(window: Window) -> tuple[bool, ...]:
    """Say for each axis whether the window may reach outside the image."""
    return tuple(begin != 0 or end != 0 for begin, end in zip(window.begins, window.ends))


def pixels(node: Node, builder: Builder) -> Tensor:
    """Return the image as `[image, *space, channel]` with its channels contiguous."""
    x = builder.peek(node.inputs[0])
    order = channels_last(x.rank)
    contiguous = x.strides[1] == 1 or x.shape[1] == 1
    x = (builder.read(node.inputs[0]) if contiguous else builder.ordered(node.inputs[0], order)).transposed(*order)
    return replace(x, shape=(*x.shape[:-1], node.attributes["group"] * node.inputs[1].shape[1]))  # type: ignore[union-attr]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Split the last axis, and bring the groups to the front."""
    each = x.shape[-1] // groups
    return replace(x, shape=(groups, *x.shape[:-1], each), strides=(x.strides[-1] * each, *x.strides))


def _panels(node: Node, builder: Builder) -> Tensor:
    """Return the weights as `[group, panel, taps * channel, column]`."""
    weights: Any = node.inputs[1]
    groups, order = node.attributes["group"], channels_last(weights.rank)
    shape = groups, weights.shape[0] // groups, dims.prod(weights.shape[1:])
    if weights.constant is not None:
        return builder.prepared(
            weights, ("convolution", groups), lambda w: tiles.pack(w.transpose(order).reshape(shape).swapaxes(1, 2))
        )
    w = builder.ordered(weights, order)
    return packed_at_run_time(
        Tensor(w.base, f32, shape, (shape[1] * shape[2], shape[2], 1), w.offset).transposed(0, 2, 1), builder
    )


def _implicit_gemm(node: Node, window: Window, y: Destination, builder: Builder) -> None:
    groups, channels = node.attributes["group"], node.inputs[1].shape[1]  # type: ignore[union-attr]
    kernel: Any = window.kernel
    begins, padded = window.begins, padded_axes(window)
    if groups == 1 and dims.is_at_most(channels, _FEW_CHANNELS - 1) and window.dilations[-1] == 1 and kernel[-1] > 1:
        x = _padded_along_rows(node, window, builder)
        x = replace(x, shape=(*x.shape[:-1], channels * kernel[-1]))
        kernel, begins, padded = (*kernel[:-1], 1), (*begins[:-1], 0), (*padded[:-1], False)
    else:
        x = pixels(node, builder)
    x = _by_group(x, groups)
    zeros = builder.constant(np.zeros(x.shape[-1], np.float32))  # type: ignore[type-var]
    patches = Patches(x, zeros, window.output, kernel, window.strides, window.dilations, begins, padded)
    weights = _panels(node, builder)
    flops = 2 * y.y.size * weights.shape[-2]
    y = y.over(coalesce(y.tensors, keep=1)).viewed(lambda t: _by_group(t, groups))
    for _ in y.shape[1:-2]:
        weights = with_axis(weights, 1)
    weights = weights.expanded((*y.shape[:-2], *weights.shape[-3:]))
    builder.launch(gemm.launch(patches, weights, y), "convolution as implicit GEMM", flops)


def _padded_along_rows(node: Node, window: Window, builder: Builder) -> Tensor:
    """Return the image dense and channels-last, with real zeros around its last axis."""
    image: Any = node.inputs[0]
    order, axis = channels_last(image.rank), image.rank - 2
    if not padded_axes(window)[-1]:
        return builder.ordered(image, order).transposed(*order)
    x = builder.read(image).transposed(*order)
    before, size, after = window.begins[-1], x.shape[axis], window.ends[-1]
    padded = builder.temporary(f32, *x.shape[:axis], before + size + after, x.shape[-1])
    builder.launch(copy(x, padded.sliced(axis, before, size)))
    for start, count in ((0, before), (before + size, after)):
        if count != 0:
            builder.launch(fill(padded.sliced(axis, start, count)))
    return padded


def _depthwise(node: Node, window: Window, y: Destination, builder: Builder) -> None:
    weights: Any = node.inputs[1]
    w = builder.ordered(weights, (*range(1, weights.rank), 0)).transposed(*range(1, weights.rank), 0)
    w = Tensor(w.base, f32, (dims.prod(window.kernel), weights.shape[0]), (weights.shape[0], 1), w.offset)
    geometry: Any = window.kernel, window.strides, window.dilations, window.begins
    launch = depthwise.launch(pixels(node, builder), w, y, *geometry)
    builder.launch(launch, "depthwise convolution", 2 * y.y.size * w.shape[0])
