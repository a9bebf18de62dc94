"""Convolutions. Images are kept channels-last, so that a pixel is a row of a matrix product."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.jit import Tensor, target
from glassine.jit.tensor import coalesce
from glassine.kernels import dots, pairing, tiles, winograd
from glassine.kernels.depthwise import depthwise
from glassine.kernels.elementwise import copy, fill
from glassine.kernels.formula import Destination
from glassine.kernels.patches import Patches
from glassine.lower.builder import Builder, channels_last
from glassine.lower.products import Packed, multiply, packed_at_run_time, packed_constant, with_axis
from glassine.lower.table import lowering, not_f32
from glassine.ops.nn.window import Window, sliding_window

_FEW_CHANNELS = 8
"""With fewer, a tap is too short a run for the tile's loop, so a row of taps is read as one."""

# The cost model that picks Winograd's tile, in cycles of one core; fitted on resnet50 and piper.
_TRANSFORM_CYCLES = 2.5  # for a vector, for each axis
_BYTES_PER_CYCLE = 3.5  # of weights from main memory
_PAIRED_SPEEDUP, _BF16_SPEEDUP = 1.15, 1.8  # of the direct sum


@dataclass(frozen=True)
class Convolution:
    """One convolution to be launched, and the views of its operands that the kernels want."""

    builder: Builder
    image: Value
    weights: Value
    groups: int
    window: Window

    @property
    def order(self) -> tuple[int, ...]:
        return channels_last(self.image.rank)

    @property
    def channels(self) -> Any:
        """The input channels of one group."""
        return self.weights.shape[1]

    @property
    def padded(self) -> tuple[bool, ...]:
        """For each axis, whether the window may reach outside the image."""
        margins = zip(self.window.begins, self.window.ends)
        return tuple(not dims.is_at_most(dims.maximum(begin, end), 0) for begin, end in margins)

    def pixels(self) -> Tensor:
        """Return the image as `[image, *space, channel]` with its channels contiguous."""
        x = self.builder.peek(self.image)
        contiguous = x.strides[1] == 1 or x.shape[1] == 1
        x = self.builder.read(self.image) if contiguous else self.builder.ordered(self.image, self.order)
        x = x.transposed(*self.order)
        return replace(x, shape=(*x.shape[:-1], self.groups * self.channels))

    def packed(self) -> Packed:
        """Return the weights as `[group, panel, taps * channel, column]`."""
        shape: Any = self.groups, self.weights.shape[0] // self.groups, dims.prod(self.weights.shape[1:])
        if self.weights.constant is None:
            w: Any = self.builder.ordered(self.weights, self.order).transposed(*self.order).reshaped(*shape)
            return packed_at_run_time(w.transposed(0, 2, 1), self.builder)
        order, key = self.order, ("convolution", self.groups)
        rows = self.image.shape[0] * dims.prod(self.window.output)
        return packed_constant(self.weights, key, lambda w: w.transpose(order).reshape(shape).mT, rows, self.builder)

    def zeros(self, count: Any) -> Tensor:
        """Return what a tap in the padding reads."""
        return self.builder.constant(np.zeros(count, np.float32))


def unusual_weights(node: Node) -> str | None:
    """An obstacle: the weights are empty, or their shape is symbolic."""
    weights: Any = node.inputs[1]
    if not weights.tensor.is_static:
        return "the shape of its weights is not fixed"
    return "its weights are empty" if 0 in weights.shape else None


@lowering(ops.Conv, unless=(not_f32, unusual_weights), fuses=True)
def _convolution(node: Node, builder: Builder) -> None:
    image, weights, bias = (*node.inputs, None)[:3]
    assert image is not None and weights is not None
    window = sliding_window(image.shape[2:], weights.shape[2:], **node.attributes)
    window = replace(window, output=node.output.shape[2:])
    problem = Convolution(builder, image, weights, node.attributes["group"], window)
    y = builder.destination(problem.order).transposed(*problem.order)
    convolve(problem, y if bias is None else y.after("Add", builder.ordered(bias)))


def convolve(problem: Convolution, y: Destination) -> None:
    """Launch the best kernel for `problem`, into `y[image, *space, channel]`."""
    window = problem.window
    if problem.groups > 1 and problem.groups == problem.weights.shape[0] and problem.channels == 1:
        _depthwise(problem, y)
    elif problem.groups == 1 and {*window.kernel, *window.strides} == {1} and not any(problem.padded):
        a = problem.pixels()
        for axis, (begin, size) in enumerate(zip(window.begins, window.output), 1):
            a = a.sliced(axis, -begin, size)
        multiply(a, problem.packed(), y, problem.builder, "pointwise convolution as GEMM")
    elif axes := _winograd_tiling(problem):
        _winograd(problem, axes, y)
    else:
        _implicit_gemm(problem, y)


def by_group(x: Tensor, groups: int) -> Tensor:
    """Split the last axis, and bring the groups to the front."""
    each = x.shape[-1] // groups
    return replace(x, shape=(groups, *x.shape[:-1], each), strides=(x.strides[-1] * each, *x.strides))


def _implicit_gemm(problem: Convolution, y: Destination) -> None:
    window, begins, padded = problem.window, problem.window.begins, problem.padded
    kernel: Any = window.kernel
    adjacent = problem.groups == 1 and window.dilations[-1] == 1 and kernel[-1] > 1
    crops = not dims.is_at_most(0, dims.minimum(begins[-1], window.ends[-1]))
    if adjacent and problem.channels < _FEW_CHANNELS and not crops:
        x = _padded_along_rows(problem)
        x = replace(
            x, shape=(*x.shape[:-1], problem.channels * kernel[-1]), strides=(*x.strides[:-2], problem.channels, 1)
        )
        kernel, begins, padded = (*kernel[:-1], 1), (*begins[:-1], 0), (*padded[:-1], False)
    else:
        x = problem.pixels()
    x = by_group(x, problem.groups)
    zeros = problem.zeros(x.shape[-1])
    patches = Patches(x, zeros, window.output, kernel, window.strides, window.dilations, begins, padded)
    packed = problem.packed()
    flops = 2 * y.y.size * dims.prod(problem.weights.shape[1:])
    y = y.over(coalesce(y.tensors, keep=1)).viewed(lambda t: by_group(t, problem.groups))
    for _ in y.shape[1:-2] if problem.groups > 1 else ():
        packed = replace(packed, panels=with_axis(packed.panels, 1))
    problem.builder.launch(packed.launch(patches, y), "convolution as implicit GEMM" + packed.note, flops)


def _padded_along_rows(problem: Convolution) -> Tensor:
    """Return the image dense and channels-last, with real zeros around its last axis."""
    builder, axis = problem.builder, problem.image.rank - 2
    if not problem.padded[-1]:
        return builder.ordered(problem.image, problem.order).transposed(*problem.order)
    x = builder.read(problem.image).transposed(*problem.order)
    before, size, after = problem.window.begins[-1], x.shape[axis], problem.window.ends[-1]
    padded = builder.temporary(f32, *x.shape[:axis], before + size + after, x.shape[-1])
    builder.launch(copy(x, padded.sliced(axis, before, size)))
    for start, count in ((0, before), (before + size, after)):
        if count != 0:
            builder.launch(fill(padded.sliced(axis, start, count)))
    return padded


def _depthwise(problem: Convolution, y: Destination) -> None:
    window, taps_first = problem.window, (*range(1, problem.weights.rank), 0)
    w: Any = problem.builder.ordered(problem.weights, taps_first).transposed(*taps_first)
    w = w.reshaped(dims.prod(window.kernel), problem.groups)
    geometry: Any = window.kernel, window.strides, window.dilations, window.begins
    launch = depthwise.launch(problem.pixels(), w, y, *geometry)
    problem.builder.launch(launch, "depthwise convolution", 2 * y.y.size * w.shape[0])


def _winograd_tiling(problem: Convolution) -> tuple[winograd.Axis, ...] | None:
    """Return the tiles with which Winograd's algorithm is expected to be fastest, if it beats the direct one."""
    window, rank = problem.window, len(problem.window.kernel)
    if problem.groups > 1 or problem.weights.constant is None or rank > 2 or set(window.strides) != {1}:
        return None
    columns: Any = problem.weights.shape[0]
    if dots.pays(math.prod(problem.weights.shape[1:]), columns):  # type: ignore[arg-type]
        return None
    inputs, outputs = problem.channels, dims.estimate(dims.round_up(columns, tiles.width(columns)))
    images = dims.estimate(problem.image.shape[0], 1)

    def cycles(places: dims.Dim, products: Any, transforms: int) -> float:
        multiplying = inputs * outputs / 2 + transforms * _TRANSFORM_CYCLES * (inputs + outputs)
        computing = images * dims.estimate(places, 256) * products * multiplying / target().lanes
        return max(computing, products * inputs * outputs * f32.itemsize / _BYTES_PER_CYCLE)

    def cost(axes: tuple[winograd.Axis, ...]) -> float:
        return cycles(dims.prod(axis.count for axis in axes), math.prod(axis.points for axis in axes), rank)

    sizes = [points for points in winograd.POINTS if rank == 1 or points <= 6]  # 8 by 8 rounds too badly
    geometry: Any = zip(window.kernel, window.dilations, window.begins, window.output)
    choices = [
        [winograd.Axis(points, taps, *rest) for points in sizes if 1 < taps < points] for taps, *rest in geometry
    ]
    best = min(itertools.product(*choices), key=cost, default=None)
    paired = pairing.pays(inputs * math.prod(window.kernel), columns)
    speedup = _BF16_SPEEDUP if problem.builder.halves else _PAIRED_SPEEDUP if paired else 1
    direct = cycles(dims.prod(window.output), dims.prod(window.kernel), 0) / speedup
    return best if best and inputs >= _FEW_CHANNELS and cost(best) < 0.9 * direct else None


def _winograd(problem: Convolution, axes: tuple[winograd.Axis, ...], y: Destination) -> None:
    builder, x = problem.builder, problem.pixels()
    key = "winograd", *(axis.points for axis in axes)
    u = builder.prepared(problem.weights, key, lambda w: winograd.transform_weights(w, axes))
    detail = f"Winograd convolution, {'x'.join(str(axis.outputs) for axis in axes)} outputs a tile"
    flops = 2 * y.y.size * dims.prod(problem.weights.shape[1:])
    builder.launch(winograd.winograd.launch(x, problem.zeros(x.shape[-1]), u, y, axes), detail, flops)
