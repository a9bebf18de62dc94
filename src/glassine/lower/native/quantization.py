"""Dynamic quantisation, of a whole tensor or row by row, and the product of two tensors that were quantised so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from glassine import dims, ops
from glassine.dtypes import f32, i32, u8
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.bytes import QUAD
from glassine.jit.tensor import coalesce, dense_strides
from glassine.kernels.matmul.format import Packed
from glassine.kernels.matmul.formats.int8 import Int8
from glassine.kernels.quantization.centered import pack_columns, stage_rows
from glassine.kernels.quantization.dynamic import find_ranges, pieces, quantize_rows, quantize_to_range
from glassine.kernels.traversal import memory_order
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, dense, like_input
from glassine.lower.layout import Operands
from glassine.lower.native.attention.groups import by_group
from glassine.lower.native.matmul import multiply, with_slack
from glassine.lower.operators import MIDDLE_BYTE, CenteredMatMul, QuantizeRows

_LONG_RUN = 2048


def _as_runs(x: Tensor) -> Tensor | None:
    """View `x` as one contiguous run, or as a few long ones, like the heads of a cache that has room to grow."""
    (x,) = coalesce([x.transposed(*memory_order(x))])
    if x.strides[-1] != 1 or x.rank > 2 or (x.rank == 2 and dims.estimate(x.shape[1]) < _LONG_RUN):
        return None
    return x if x.rank == 2 else x.unsqueezed(0)


def _in_runs(node: Node, operands: Operands) -> Mapping[int, Order]:
    return {} if _as_runs(operands.input(0)) else {0: like_input(node, operands)}


@candidate("dynamic quantisation", ops.DynamicQuantizeLinear, reads=_in_runs, writes=like_input)
def _whole_tensor(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    x = _as_runs(x) or replace(x, shape=(1, x.size), strides=(0, 1))
    y, ranges = builder.output(), builder.temporary(f32, x.shape[0], pieces(x), 2)
    y = replace(y, shape=x.shape, strides=dense_strides(x.shape))
    builder.launch(find_ranges.launch(x, ranges))
    builder.launch(quantize_to_range.launch(x, ranges, y, builder.output(1), builder.output(2)), 4 * x.size)


@candidate("quantisation by rows", QuantizeRows, reads=dense())
def _by_rows(node: Node, builder: Builder) -> None:
    *leading, length = node.output.shape
    x, y = (tensor.viewed_as(dims.prod(leading), length) for tensor in (builder.input(0), builder.output()))
    steps = builder.output(1).viewed_as(dims.prod(leading))
    builder.launch(quantize_rows.launch(x, y, steps, zero=MIDDLE_BYTE, **node.attributes), 4 * x.size)


@candidate(
    "GEMM", CenteredMatMul, precision="int8", notes=("packing B as it runs",), takes_epilogue=True, writes_gaps=True
)
def _centered_product(node: Node, builder: Builder) -> None:
    (a, b, alpha, beta), y, form = map(builder.input, range(4)), builder.destination(), Int8()
    (*batch, depth, columns), sharing = b.shape, node.attributes["sharing"]
    width = form.width(columns)
    panels = builder.temporary(i32, *batch, dims.ceildiv(columns, width), dims.ceildiv(depth, QUAD), width)
    by_column, by_row = builder.temporary(i32, *batch, 1, columns), builder.temporary(i32, *a.shape[:-1], 1)
    rows = with_slack(builder, u8, *a.shape)
    builder.launch(pack_columns.launch(b, alpha, panels, by_column))
    builder.launch(stage_rows.launch(a, alpha, beta, rows, by_row))

    y = y.after("Add", builder.expand(by_row, y.shape)).viewed(lambda x: by_group(x, sharing))
    rows = by_group(builder.expand(rows, (*node.output.shape[:-1], depth)), sharing)
    y = y.after("Add", builder.expand(by_column.unsqueezed(-3), y.shape))
    multiply(rows, Packed(form, panels.unsqueezed(-4), width), y, builder)


CANDIDATES = _whole_tensor, _by_rows, _centered_product
