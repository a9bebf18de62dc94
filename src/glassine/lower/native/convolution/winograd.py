"""Whether a convolution uses Winograd's algorithm, and with which tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from glassine import dims
from glassine.dtypes import f32, i16, u8
from glassine.ir import Node
from glassine.jit import target
from glassine.kernels.convolution import toom_cook
from glassine.kernels.convolution.toom_cook import Axis
from glassine.kernels.convolution.winograd import transform_weights, winograd
from glassine.kernels.matmul.format import BYTES_PER_CYCLE, Product
from glassine.kernels.matmul.rows import WORD, per_word
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Offer, channels_last, contiguous_channels
from glassine.lower.native.convolution.problem import Convolution
from glassine.lower.promise import weights_need_plain_sums
from glassine.lower.weights import array_of, is_constant

# The cost model, in cycles of one core; fitted on resnet50, in f32 and int8, and piper.
_TRANSFORM_CYCLES = {1: 1.8, 2: 5}  # for a vector, by the axes that are transformed
_DOUBT = 1 / 0.9  # a near tie goes to the direct sum
_LEAST_CHANNELS = 8
_LEAST_SAVING = 1.5  # of a tile on two axes, whose weights are much larger than those of a tile on one


def offer_winograd(problem: Convolution, context: Context) -> Offer | str:
    """Offer the tiles that are expected to be fastest."""
    weights, of_bytes = problem.weights, problem.image.dtype is u8
    if problem.channels < _LEAST_CHANNELS:
        return f"it takes groups of {_LEAST_CHANNELS} channels or more"
    if not is_constant(weights):
        return "its weights are not constant"
    if of_bytes and not target().is_x86:
        return "its tile for bytes needs x86"
    if not of_bytes and problem.image in context.raw:
        return "it reads raw data, which must stay inside its windows"
    choices = itertools.product(*(_ways(problem, axis) for axis in range(len(problem.taps))))
    tilings = sorted((axes for axes in choices if _is_usable(problem, axes)), key=lambda axes: _cycles(problem, axes))
    axes = next((axes for axes in tilings if not of_bytes or toom_cook.is_exact(weights.array, axes)), None)
    if axes is None:
        return "its sums could overflow" if tilings else "no tile suits its window"

    def emit(node: Node, builder: Builder) -> None:
        key = "winograd", problem.groups, *((axis.points, axis.segments, axis.steps) for axis in axes)
        (u,) = builder.packed(weights, key, lambda w: [transform_weights(w, problem.groups, axes)])
        x, y = problem.by_group(problem.pixels(builder)), problem.destination(builder).viewed(problem.by_group)
        builder.launch(winograd.launch(x, problem.margin(problem.channels, builder), u, y, axes), problem.flops(y))

    def veto() -> str | None:
        return None if of_bytes else weights_need_plain_sums(array_of(weights).reshape(problem.filters, -1))

    return Offer(
        kernel="Winograd convolution", notes=(f"{'x'.join(str(axis.outputs) for axis in axes)} outputs a tile",),
        emit=emit, cycles=_DOUBT * _cycles(problem, axes), precision="int8" if of_bytes else "f32",
        keeps_sums_exact=of_bytes, takes_epilogue=True, reads=contiguous_channels, writes=channels_last,
        writes_gaps=True, veto=veto,
    )  # fmt: skip


def _ways(problem: Convolution, axis: int) -> Iterator[Axis]:
    """Yield the ways to take one axis: summed directly, and with each size of tile that saves products."""
    window, taps, of_bytes = problem.window, problem.taps[axis], problem.image.dtype is u8
    stride, dilation = window.strides[axis], window.dilations[axis]
    direct = Axis(1, 1, taps, stride, dilation, window.begins[axis], window.output[axis], of_bytes)
    yield direct
    each = dims.ceildiv(taps, stride)
    for points in (toom_cook.WHOLE_POINTS if of_bytes else toom_cook.POINTS) if 1 in (stride, dilation) else ():
        counts = (dims.ceildiv(each, most) for most in range(points - 1, 1 + (points == 8), -1))
        cuts = (replace(direct, points=points, taps=dims.ceildiv(each, count), segments=count) for count in counts)
        best = min(cuts, key=lambda cut: cut.phases / cut.outputs)
        if points * best.phases < best.outputs * taps:
            yield best


def _is_usable(problem: Convolution, axes: Sequence[Axis]) -> bool:
    """Say whether such tiles suit the kernel, and in floats stay within four times the error of a plain sum."""
    transformed, depth = toom_cook.transformed(axes), _depth(problem, axes)
    if len(transformed) not in (1, 2):
        return False
    products = math.prod(axis.points * axis.phases / axis.outputs for axis in axes)
    if len(transformed) == 2 and products * _LEAST_SAVING > math.prod(problem.taps):
        return False
    if problem.image.dtype is u8:
        return depth == problem.channels or problem.channels % per_word(i16) == 0
    if any(axis.points == 8 for axis in transformed):
        return len(transformed) == 1 and transformed[0].taps > 2 and transformed[0].taps * depth >= 160
    return len(transformed) == 1 or all(axis.points == 4 or axis.taps > 2 for axis in transformed)


def _depth(problem: Convolution, axes: Sequence[Axis]) -> int:
    return problem.channels * math.prod(axis.phases for axis in axes)


def _cycles(problem: Convolution, axes: Sequence[Axis]) -> float:
    """Its products are of f32, or of i16 for bytes."""
    inputs, outputs = _depth(problem, axes), Product(0, 0, problem.filters // problem.groups).padded_columns
    words = outputs * inputs / per_word(f32 if problem.image.dtype is f32 else i16)
    tiles, points = problem.typical(dims.prod(axis.count for axis in axes)), math.prod(axis.points for axis in axes)
    transforming = _TRANSFORM_CYCLES[len(toom_cook.transformed(axes))] * (inputs + outputs)
    computing = tiles * (words / 2 + transforming) / target().lanes
    return problem.groups * points * max(computing, words * WORD / BYTES_PER_CYCLE)
