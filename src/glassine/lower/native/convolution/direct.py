"""Convolutions as products whose rows are windows, in any number format."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from glassine import dims
from glassine.dtypes import f32, i8, u8, u16
from glassine.ir import Node
from glassine.jit.tensor import coalesce
from glassine.kernels.convolution.patches import Patches
from glassine.kernels.matmul.format import Format, Stage
from glassine.kernels.matmul.gemm import launch_product
from glassine.kernels.matmul.rows import per_word
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Offer, Order, channels_last, contiguous_channels
from glassine.lower.layout import Operands
from glassine.lower.native.convolution.problem import Convolution
from glassine.lower.native.matmul import Weights, in_whole_words, multiply, offer_product
from glassine.lower.weights import is_constant

_FEW_CHANNELS = {f32: 8, u16: 8, u8: 16}
"""With fewer, a tap is too short a run for the tile's loop, so a row of taps is read as one."""


def offer_gemm(form: Format, problem: Convolution, context: Context) -> Offer | str:
    """Offer to run `problem` on the GEMM driver."""
    if form.operand is not problem.image.dtype or (form.operand is u8) != (problem.weights.dtype is i8):
        return f"its kernel is not for {problem.image.dtype} times {problem.weights.dtype}"
    order, merges = channels_last(problem.node), _merges_rows_of_taps(problem)
    weights = Weights.filters(problem.weights, problem.groups, math.prod(problem.taps[: -1 if merges else None]), order)
    is_pointwise = problem.groups == 1 and {*problem.taps, *problem.window.strides} == {1} and not any(problem.padded)

    def reads(node: Node, operands: Operands) -> Mapping[int, Order]:
        if merges:
            of_image = {} if _copies_image(problem) else {0: order}
        else:
            of_image = dict(contiguous_channels(node, operands))
        return of_image | ({} if is_constant(problem.weights) else {1: order})

    def emit(node: Node, builder: Builder) -> None:
        (_pointwise if is_pointwise else _implicit_gemm)(problem, form, weights, builder)

    kernel = "pointwise convolution as GEMM" if is_pointwise else "convolution as implicit GEMM"
    rows, precision = problem.typical(dims.prod(problem.window.output)), context.precision(problem.node)
    offer = offer_product(
        form, weights, weights.product(rows, rows), precision, context, kernel=kernel, emit=emit, reads=reads,
        writes=channels_last,
    )  # fmt: skip
    if isinstance(offer, str) or form.operand is not f32 or form.stage is not Stage or form.driver:
        return offer
    return replace(offer, cycles=offer.cycles * problem.real_share)  # a format that copies its rows skips nothing


def _merges_rows_of_taps(problem: Convolution) -> bool:
    window = problem.window
    adjacent = problem.groups == 1 and window.dilations[-1] == 1 and problem.taps[-1] > 1
    crops = not dims.is_at_most(0, dims.minimum(window.begins[-1], window.ends[-1]))
    return adjacent and not crops and problem.channels < _FEW_CHANNELS[problem.image.dtype]


def _copies_image(problem: Convolution) -> bool:
    """A row of taps needs real padding, and one of bytes needs room to read its last word whole."""
    return problem.padded[-1] or problem.image.dtype is u8


def _pointwise(problem: Convolution, form: Format, weights: Weights, builder: Builder) -> None:
    x = in_whole_words(problem.pixels(builder), problem.channels, builder)
    for axis, (begin, size) in enumerate(zip(problem.window.begins, problem.window.output), 1):
        x = x.sliced(axis, -begin, size)
    multiply(x, weights.pack(form, builder), problem.destination(builder), builder, may_be_short=False)


def _implicit_gemm(problem: Convolution, form: Format, weights: Weights, builder: Builder) -> None:
    window, taps, padded = problem.window, problem.taps, problem.padded
    if _merges_rows_of_taps(problem):
        copies = _copies_image(problem)
        x, begins = (
            problem.with_margins([len(taps) - 1], builder) if copies else (problem.pixels(builder), window.begins)
        )
        x = replace(
            x, shape=(*x.shape[:-1], problem.channels * taps[-1]), strides=(*x.strides[:-2], problem.channels, 1)
        )
        taps, padded = (*taps[:-1], 1), (*padded[:-1], False)
    else:
        x, begins = in_whole_words(problem.pixels(builder), problem.channels, builder), window.begins
    x, y, b = problem.by_group(x), problem.destination(builder), weights.pack(form, builder)
    margin = problem.margin(dims.round_up(x.shape[-1], per_word(x.dtype)), builder)
    patches = Patches(x, margin, window.output, taps, window.strides, window.dilations, begins, padded)
    y = y.over([problem.by_group(tensor) for tensor in coalesce(y.tensors, keep=1)])
    for _ in y.shape[1:-2]:
        b = replace(b, panels=b.panels.unsqueezed(1))
    builder.launch(launch_product(patches, b, y), problem.flops(y))
