"""Which convolutions slide a vector of filters along their rows, and from which kind of lines."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from glassine import dims
from glassine.dtypes import f32, i8, i32
from glassine.ir import Node
from glassine.jit import Tensor, target
from glassine.jit.bytes import QUAD, has_dot
from glassine.kernels.convolution.lines import ExpandedLines, GroupLines, GroupQuadLines, Lines, QuadLines
from glassine.kernels.convolution.sliding import Slide, sliding
from glassine.kernels.matmul import panels
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Offer, Order, candidate, channels_last, contiguous_channels
from glassine.lower.layout import Operands
from glassine.lower.native.convolution.problem import Convolution
from glassine.lower.operators import ExpandedConv
from glassine.lower.weights import array_of, is_constant

_EXACT_IN_FLOAT = 2**24 // (255 * 128)
"""How many products of an unsigned and a signed byte float32 is sure to add without rounding."""

# Where this kernel beats the GEMM driver, measured on single layers.
_MOST_PLANES = 16
_SHORT_ROW = 9
_FEW_VECTORS = 2
_MOST_ROWS, _MOST_STRIDE = 1024, 64
_ADVANTAGE = 1.25  # the driver's own bid does not count what narrow panels and short taps cost it


def offer_depthwise(problem: Convolution, context: Context) -> Offer | str:
    """Offer to put the filters of several groups into each vector."""
    filters = problem.filters // problem.groups
    if problem.groups == 1 or filters >= target().lanes or problem.channels > _MOST_PLANES:
        return "its groups are not thin"
    by_quads = _has_quads(problem) and problem.window.dilations[-1] == 1
    taps = math.prod(problem.taps[:-1]) * dims.ceildiv(problem.taps[-1], QUAD if by_quads else 1)
    staging = 0 if filters == 1 == problem.channels else 1 if target().lanes % filters == 0 else target().lanes
    products = dims.ceildiv(problem.filters, target().lanes) * problem.channels * (taps + staging)
    name = "depthwise convolution" if problem.channels == 1 else "grouped convolution, several groups to a vector"
    return _offer(problem, QuadLines if by_quads else Lines, name, products)


def offer_direct(problem: Convolution, context: Context) -> Offer | str:
    """Offer to take one group at a time, with each input in all lanes."""
    vectors = dims.ceildiv(problem.filters // problem.groups, target().lanes)
    if problem.taps[-1] <= problem.window.strides[-1] or problem.window.dilations[-1] > 1:
        return "neighbouring windows share no inputs"
    if vectors * problem.window.strides[-1] > _FEW_VECTORS and problem.channels * problem.taps[-1] > _SHORT_ROW:
        return "its groups are wide enough for a matrix product"
    if problem.image.dtype is not f32 and not _has_quads(problem):
        return "for bytes it needs constant weights and a dot product instruction"
    products = problem.groups * vectors * problem.channels * math.prod(problem.taps)
    if problem.image.dtype is f32:
        return _offer(problem, GroupLines, "direct convolution", products)
    return _offer(problem, GroupQuadLines, "direct convolution", products / QUAD)


def _has_quads(problem: Convolution) -> bool:
    return problem.weights.dtype is i8 and is_constant(problem.weights) and has_dot(target())


def _offer(problem: Convolution, kind: type[Lines], name: str, products: float) -> Offer | str:
    """Make the offer of a kernel that takes so many multiply-adds of vectors for each pixel."""
    weights, of_bytes = problem.weights, problem.image.dtype is not f32
    if weights.dtype is i8 and not is_constant(weights):
        return "its weights are not constant"
    if weights.dtype is i8 and kind.sums is f32 and problem.channels * math.prod(problem.taps) > _EXACT_IN_FLOAT:
        return "its sums are too long to be exact in float32"
    if math.prod(_slide(problem).extents[:-1]) > _MOST_ROWS or problem.window.strides[-1] > _MOST_STRIDE:
        return "its lines would be too many or too long"

    def reads(node: Node, operands: Operands) -> Mapping[int, Order]:
        is_planar = issubclass(kind, GroupLines) and operands.input(0).strides[-1] == 1
        of_image = {} if is_planar else dict(contiguous_channels(node, operands))
        return of_image | ({} if is_constant(weights) else {1: _by_line(weights.rank)})

    def emit(node: Node, builder: Builder) -> None:
        padding = None if problem.fixed_padding == 0 else builder.input(2)
        lines = kind(problem.pixels(builder), padding, problem.channels, problem.filters // problem.groups)
        _launch(problem, lines, builder)

    return Offer(
        kernel=name, emit=emit, cycles=problem.typical(dims.prod(problem.window.output)) * products / 2 / _ADVANTAGE,
        precision="int8" if of_bytes else "f32", takes_epilogue=True, reads=reads, writes=channels_last,
        writes_gaps=True,
    )  # fmt: skip


@candidate(
    "pointwise and depthwise convolution, row by row", ExpandedConv, takes_epilogue=True, reads=contiguous_channels,
    writes=channels_last, writes_gaps=True,
)  # fmt: skip
def expanded(node: Node, builder: Builder) -> None:
    """Compute each line of the wide image as the depthwise convolution needs it."""
    problem, x = Convolution.of(node), builder.input(0).transposed(*channels_last(node))
    width = panels.width(problem.filters)
    (packed,) = builder.packed(node.input(3), "expansion", lambda w: [panels.pack(w.reshape(len(w), -1).T, width)])
    bias = builder.constant(np.pad(array_of(node.input(4)), (0, -problem.filters % width)))
    lines = ExpandedLines(x, None, 1, 1, packed, bias, node.attributes["activation"])
    _launch(problem, lines, builder, 2 * x.size * problem.filters)


def _slide(problem: Convolution) -> Slide:
    window = problem.window
    return Slide(problem.taps, window.strides, window.dilations, window.begins)


def _by_line(rank: int) -> Order:
    """Order `[filter, channel, *taps]` so that the channels come just before the last axis."""
    return (0, *range(2, rank - 1), 1, rank - 1)


def _launch(problem: Convolution, lines: Lines, builder: Builder, flops: dims.Dim = 0) -> None:
    y, result = problem.destination(builder), i32 if problem.weights.dtype is i8 else f32
    launch = sliding.launch(lines, _packed(problem, lines, builder), y, _slide(problem), result)
    builder.launch(launch, flops + problem.flops(y))


def _packed(problem: Convolution, lines: Lines, builder: Builder) -> Tensor:
    """Return the weights as `[vector of filters, word, lane]`. A group that is a chunk starts a vector of its own."""
    sets, lanes = problem.groups if isinstance(lines, GroupLines) else 1, target().lanes
    order, filters = _by_line(problem.weights.rank), problem.filters // sets

    def pack(w: np.ndarray) -> list[np.ndarray]:
        return [panels.pack(lines.words(w.transpose(order)).reshape(sets, filters, -1).mT, lanes)]

    if is_constant(problem.weights):
        key = type(lines).__name__, sets, lines.steps(problem.taps[-1], 1)
        (packed,) = builder.packed(problem.weights, key, pack)
    else:
        words = problem.channels * math.prod(problem.taps)
        w = builder.input(1).transposed(*order).viewed_as(sets, filters, 1, words).transposed(0, 2, 3, 1)
        packed = builder.temporary(f32, sets, dims.ceildiv(filters, lanes), 1, words, lanes)
        builder.launch(panels.pack_panels.launch(w, packed))
    return packed.viewed_as(sets * packed.shape[1], *packed.shape[-2:])
