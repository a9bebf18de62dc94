"""Dynamic quantisation, of a whole tensor or row by row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.kernels.quantization.dynamic import find_ranges, pieces, quantize_rows, quantize_to_range
from glassine.lower.builder import Builder
from glassine.lower.candidate import (
    Order,
    candidate,
    dense,
    like_input,
)
from glassine.lower.layout import Operands
from glassine.lower.operators import MIDDLE_BYTE, QuantizeRows


def _without_gaps(node: Node, operands: Operands) -> Mapping[int, Order]:
    return {0: like_input(node, operands)}


@candidate("dynamic quantisation", ops.DynamicQuantizeLinear, reads=_without_gaps, writes=like_input)
def _whole_tensor(node: Node, builder: Builder) -> None:
    x, y = (replace(tensor, shape=(tensor.size,), strides=(1,)) for tensor in (builder.input(0), builder.output()))
    ranges = builder.temporary(f32, pieces(x.size), 2)
    builder.launch(find_ranges.launch(x, ranges))
    builder.launch(quantize_to_range.launch(x, ranges, y, builder.output(1), builder.output(2)), 4 * x.size)


@candidate("quantisation by rows", QuantizeRows, reads=dense())
def _by_rows(node: Node, builder: Builder) -> None:
    *leading, length = node.output.shape
    x, y = (tensor.viewed_as(dims.prod(leading), length) for tensor in (builder.input(0), builder.output()))
    steps = builder.output(1).viewed_as(dims.prod(leading))
    builder.launch(quantize_rows.launch(x, y, steps, zero=MIDDLE_BYTE, **node.attributes), 4 * x.size)


CANDIDATES = _whole_tensor, _by_rows
