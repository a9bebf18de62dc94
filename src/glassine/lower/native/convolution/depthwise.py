"""Depthwise convolutions."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from glassine import dims
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.jit import target
from glassine.kernels.convolution.depthwise import depthwise
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import (
    Offer,
    Order,
    channels_last,
    contiguous_channels,
)
from glassine.lower.layout import Operands
from glassine.lower.native.convolution.problem import Convolution
from glassine.lower.weights import is_constant


def offer_depthwise(problem: Convolution, context: Context) -> Offer | str:
    """Offer the kernel that takes a vector of groups at a time."""
    if not problem.groups == problem.filters > 1 or problem.channels != 1 or problem.weights.dtype is not f32:
        return "it is not depthwise"
    window, weights, taps_first = problem.window, problem.weights, (*range(1, problem.weights.rank), 0)
    # The kernel itself pads with zeros.
    copies = any(problem.padded) and (problem.fixed_padding is None or bool(problem.fixed_padding))

    def reads(node: Node, operands: Operands) -> Mapping[int, Order]:
        return dict({} if copies else contiguous_channels(node, operands)) | (
            {} if is_constant(weights) else {1: taps_first}
        )

    def emit(node: Node, builder: Builder) -> None:
        x, begins = (
            problem.with_margins(range(len(problem.taps)), builder)
            if copies
            else (problem.pixels(builder), window.begins)
        )
        if is_constant(weights):
            (w,) = builder.packed(weights, "depthwise", lambda w: [np.ascontiguousarray(w.transpose(taps_first))])
        else:
            w = builder.input(1).transposed(*taps_first)
        w, y = w.viewed_as(math.prod(problem.taps), problem.groups), problem.destination(builder)
        builder.launch(
            depthwise.launch(x, w, y, problem.taps, window.strides, window.dilations, begins), problem.flops(y)
        )

    vectors = problem.typical(dims.prod(window.output)) * dims.ceildiv(problem.groups, target().lanes)
    return Offer(
        kernel="depthwise convolution", emit=emit, cycles=vectors * math.prod(problem.taps) / 2,
        precision="f32" if problem.image.dtype is f32 else "int8", takes_epilogue=True, reads=reads,
        writes=channels_last, writes_gaps=True,
    )  # fmt: skip
