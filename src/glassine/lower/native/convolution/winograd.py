"""Whether a convolution uses Winograd's algorithm, and with which tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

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
_TRANSFORM_CYCLES = 2.5  # for a vector, for each axis
_DOUBT = 1 / 0.9  # a near tie goes to the direct sum
_LEAST_CHANNELS = 8


def offer_winograd(problem: Convolution, context: Context) -> Offer | str:
    """Offer the tiles that are expected to be fastest."""
    weights, window, of_bytes = problem.weights, problem.window, problem.image.dtype is u8
    if problem.groups > 1 or len(problem.taps) > 2 or set(window.strides) != {1} or problem.channels < _LEAST_CHANNELS:
        return f"it takes one group of {_LEAST_CHANNELS} channels or more, with stride 1 on one or two axes"
    if not is_constant(weights):
        return "its weights are not constant"
    if of_bytes and not target().is_x86:
        return "its tile for bytes needs x86"
    if not of_bytes and problem.image in context.raw:
        return "it reads raw data, which must stay inside its windows"
    known = toom_cook.WHOLE_POINTS if of_bytes else toom_cook.POINTS
    choices = [
        [Axis(points, taps, gap, begin, size, of_bytes) for points in known if _is_usable(points, taps, problem)]
        for taps, gap, begin, size in zip(problem.taps, window.dilations, window.begins, window.output)
    ]
    tilings = sorted(itertools.product(*choices), key=lambda axes: _cycles(problem, axes))
    axes = next((axes for axes in tilings if not of_bytes or toom_cook.is_exact(weights.array, axes)), None)
    if axes is None:
        return "its sums could overflow" if tilings else "no tile suits its window"

    def emit(node: Node, builder: Builder) -> None:
        (u,) = builder.packed(
            weights, ("winograd", *(axis.points for axis in axes)), lambda w: [transform_weights(w, axes)]
        )
        x, margin, y = problem.pixels(builder), problem.margin(problem.channels, builder), problem.destination(builder)
        builder.launch(winograd.launch(x, margin, u, y, axes), problem.flops(y))

    def veto() -> str | None:
        return None if of_bytes else weights_need_plain_sums(array_of(weights).reshape(problem.filters, -1))

    return Offer(
        kernel="Winograd convolution", notes=(f"{'x'.join(str(axis.outputs) for axis in axes)} outputs a tile",),
        emit=emit, cycles=_DOUBT * _cycles(problem, axes), precision="int8" if of_bytes else "f32",
        keeps_sums_exact=of_bytes, takes_epilogue=True, reads=contiguous_channels, writes=channels_last,
        writes_gaps=True, veto=veto,
    )  # fmt: skip


def _is_usable(points: int, taps: int, problem: Convolution) -> bool:
    """Say whether such a tile saves products, and in floats stays within four times the error of a plain sum."""
    rank, is_float = len(problem.taps), problem.image.dtype is f32
    if points == 8:
        return rank == 1 and 2 < taps < points and taps * problem.channels >= 160
    return 1 + (is_float and points == 6 and rank == 2) < taps < points


def _cycles(problem: Convolution, axes: Sequence[Axis]) -> float:
    """Its products are of f32, or of i16 for bytes."""
    inputs, outputs = problem.channels, Product(0, 0, problem.filters).padded_columns
    words = outputs * inputs / per_word(f32 if problem.image.dtype is f32 else i16)
    tiles, points = problem.typical(dims.prod(axis.count for axis in axes)), math.prod(axis.points for axis in axes)
    computing = tiles * (words / 2 + len(axes) * _TRANSFORM_CYCLES * (inputs + outputs)) / target().lanes
    return points * max(computing, words * WORD / BYTES_PER_CYCLE)
