"""Convolutions in f32."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.kernels import dots, pairing
from glassine.kernels.depthwise import depthwise
from glassine.kernels.elementwise import copy, fill
from glassine.kernels.formula import Destination
from glassine.kernels.patches import Patches
from glassine.kernels.toom_cook import Axis
from glassine.lower import winograd
from glassine.lower.builder import Builder
from glassine.lower.geometry import Convolution
from glassine.lower.products import Packed, multiply, packed_at_run_time, packed_constant, with_axis
from glassine.lower.table import lowering, not_f32

_FEW_CHANNELS = 8
"""With fewer, a tap is too short a run for the tile's loop, so a row of taps is read as one."""

_PAIRED_SPEEDUP, _BF16_SPEEDUP = 1.15, 1.8  # of the direct sum


def unusual_weights(node: Node) -> str | None:
    """An obstacle: the weights are empty, or their shape is symbolic."""
    weights: Any = node.inputs[1]
    if not weights.tensor.is_static:
        return "the shape of its weights is not fixed"
    return "its weights are empty" if 0 in weights.shape else None


@lowering(ops.Conv, unless=(not_f32, unusual_weights), fuses=True, gaps=True)
def _convolution(node: Node, builder: Builder) -> None:
    problem, bias = Convolution.of(node, builder), (*node.inputs, None)[2]
    y = problem.destination()
    convolve(problem, y if bias is None else y.after("Add", builder.ordered(bias)))


def convolve(problem: Convolution, y: Destination) -> None:
    """Launch the best kernel for `problem`, into `y[image, *space, channel]`."""
    window, builder = problem.window, problem.builder
    if problem.groups > 1 and problem.groups == problem.weights.shape[0] and problem.channels == 1:
        geometry: Any = window.kernel, window.strides, window.dilations, window.begins
        launch = depthwise.launch(problem.pixels(), problem.by_tap(), y, *geometry)
        builder.launch(launch, "depthwise convolution", problem.flops(y))
    elif problem.is_pointwise:
        multiply(problem.cropped(problem.pixels()), _packed(problem), y, builder, "pointwise convolution as GEMM")
    elif axes := _winograd_tiling(problem):
        winograd.launch(problem, axes, builder.constant(np.zeros(problem.channels, np.float32)), y)
    else:
        _implicit_gemm(problem, y)


def _packed(problem: Convolution) -> Packed:
    """Return the weights as `[group, panel, taps * channel, column]`."""
    weights, order, builder = problem.weights, problem.order, problem.builder
    shape: Any = problem.groups, weights.shape[0] // problem.groups, dims.prod(weights.shape[1:])
    if weights.constant is None:
        w: Any = builder.ordered(weights, order).transposed(*order).reshaped(*shape)
        return packed_at_run_time(w.transposed(0, 2, 1), builder)
    key, rows = ("convolution", problem.groups), problem.image.shape[0] * dims.prod(problem.window.output)
    return packed_constant(weights, key, lambda w: w.transpose(order).reshape(shape).mT, rows, builder)


def _winograd_tiling(problem: Convolution) -> tuple[Axis, ...] | None:
    shape: Any = problem.weights.shape
    depth, columns = math.prod(shape[1:]), shape[0]
    if dots.pays(depth, columns):
        return None
    rival = _BF16_SPEEDUP if problem.builder.halves else _PAIRED_SPEEDUP if pairing.pays(depth, columns) else 1
    return winograd.tiling(problem, rival)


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
    x = problem.by_group(x)
    zeros = problem.builder.constant(np.zeros(x.shape[-1], np.float32))
    patches = Patches(x, zeros, window.output, kernel, window.strides, window.dilations, begins, padded)
    packed, y = _packed(problem), problem.rows_by_group(y)
    for _ in y.shape[1:-2] if problem.groups > 1 else ():
        packed = replace(packed, panels=with_axis(packed.panels, 1))
    problem.builder.launch(packed.launch(patches, y), "convolution as implicit GEMM" + packed.note, problem.flops(y))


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
