"""Matrix products, in every number format. Convolutions bid and pack through here too."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim, Shape
from glassine.dtypes import DType, f32, u8, u16
from glassine.ir import Graph, Node, Value
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.format import Format, Packed, Product
from glassine.kernels.matmul.formats import FORMATS
from glassine.kernels.matmul.gemm import launch_product
from glassine.kernels.matmul.rows import Matrix, per_word
from glassine.kernels.movement.copy import copy
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, Order, dense
from glassine.lower.layout import Operands
from glassine.lower.native.rounded import Bfloat16MatMul
from glassine.lower.obstacles import is_empty
from glassine.lower.operators import ByteMatMul
from glassine.lower.promise import weights_need_plain_sums
from glassine.lower.weights import is_constant, memory_of

_OPERATORS = {f32: ops.MatMul, u8: ByteMatMul, u16: Bfloat16MatMul}

_LONG_RUN = 48
"""So many rows repay a pass over the weights."""


@dataclass(frozen=True)
class Weights:
    """The right operand of a product: a value, and how to see it as `[..., tap, depth, column]`."""

    value: Value
    shape: Shape
    """That of the value once its axes are in `order`, and before they are put in the order of `axes`."""
    order: tuple[int, ...]
    axes: tuple[int, ...]
    port: int = 1

    @staticmethod
    def matrix(value: Value) -> Weights:
        """Describe `[..., depth, column]`, or a vector that stands for one column."""
        *batch, depth, columns = value.shape if value.rank > 1 else (*value.shape, 1)
        return Weights(value, (*batch, 1, depth, columns), tuple(range(value.rank)), tuple(range(len(batch) + 3)))

    @staticmethod
    def filters(value: Value, groups: Dim, taps: int, order: Order) -> Weights:
        """Describe `[group * column, ...]`, with the other axes taken in `order` and cut into so many taps."""
        columns, depth = value.shape[0] // groups, dims.prod(value.shape[1:]) // taps
        return Weights(value, (groups, columns, taps, depth), tuple(order), (0, 2, 3, 1))

    def product(self, rows: int, fewest_rows: int) -> Product:
        """Return the sizes of the product with so many rows."""
        *batch, taps, depth, columns = (self.shape[axis] for axis in self.axes)
        return Product(rows, taps * depth, columns, dims.prod(batch), is_constant(self.value), fewest_rows)

    def by_column(self, w: np.ndarray) -> np.ndarray:
        """View the constant as `[column, depth]`, with the depth in any order."""
        columns_last = self.axes[-1] == len(self.axes) - 1
        return w.reshape(-1, *dims.fixed(self.shape[-1:])).T if columns_last else w.reshape(len(w), -1)

    def pack(self, form: Format, builder: Builder) -> Packed:
        """Pack the operand: now if it is a constant, and else in each run."""
        *batch, taps, depth, columns = (self.shape[axis] for axis in self.axes)
        width = form.width(columns)
        if is_constant(self.value):
            shape, key = dims.fixed(self.shape), (form, self.shape, self.order, self.axes)
            arrays = builder.packed(
                self.value, key, lambda w: form.pack(w.transpose(self.order).reshape(shape).transpose(self.axes))
            )
            return Packed(form, arrays[0], width, arrays[1:])
        assert form.packer is not None
        b = builder.input(self.port).transposed(*self.order).viewed_as(*self.shape).transposed(*self.axes)
        panels, words = dims.ceildiv(columns, width), dims.ceildiv(depth, per_word(form.operand))
        packed = builder.temporary(form.sums, *batch, panels, taps, words, width)
        builder.launch(form.packer.launch(b, packed))
        return Packed(form, packed.viewed_as(*batch, panels, taps * words, width), width)


def offer_product(
    form: Format, weights: Weights, product: Product, precision: str, context: Context, **terms: Any
) -> Offer | str:
    """Return the offer of a product in `form` on these further `terms`, or the reason why `form` cannot take it."""
    if form.operand is f32 and form.precision == "bf16" != precision:
        return f'its precision is "{precision}"'
    if not product.is_constant and form.packer is None:
        return "its weights are not constant"
    if reason := form.obstacle(product):
        return reason

    def judge(w: np.ndarray) -> str | None:
        filters = weights.by_column(w)
        return (
            None if form.keeps_sums_exact else weights_need_plain_sums(filters, skips_dead_inputs=True)
        ) or form.veto(filters)

    def veto() -> str | None:
        scans = product.is_constant and not (form.keeps_sums_exact and type(form).veto is Format.veto)
        return (
            context.cache.once(weights.value, (form, weights.shape), judge)
            if scans and not is_empty(weights.value)
            else None
        )

    notes = (form.note, "" if product.is_constant else "packing B as it runs")
    return Offer(
        cycles=product.plain_cycles / form.speedup(product), precision=form.precision, units=form.units,
        notes=tuple(filter(None, notes)),
        keeps_sums_exact=form.keeps_sums_exact, veto=veto, takes_epilogue=True, writes_gaps=True, **terms,
    )  # fmt: skip


def with_slack(builder: Builder, dtype: DType, *shape: Dim) -> Tensor:
    """Return a temporary whose last word may be read whole."""
    return Tensor.dense(builder.temporary(dtype, dims.prod(shape) + per_word(dtype) - 1).base, dtype, shape)


def in_whole_words(x: Tensor, run: Dim, builder: Builder) -> Tensor:
    """Return `x` so that runs of this length along its contiguous last axis can be read a word at a time."""
    if run % per_word(x.dtype) == 0:
        return x
    roomy = with_slack(builder, x.dtype, *x.shape)
    builder.launch(copy(x, roomy))
    return roomy


def multiply(a: Tensor, b: Packed, y: Destination, builder: Builder, *, may_be_short: bool = True) -> None:
    """Launch y = a @ b, where `a` and `y` have the same axes but for the last.

    Where one matrix serves all rows, they merge into as long a run as they can. If that run `may_be_short`, as a batch
    behind the time axis is, the longest other axis stands in for it. Symbolic sizes get a launch for either case.
    """
    flops = 2 * y.y.size * a.shape[-1]
    if dims.prod(b.panels.shape[:-3]) != 1:
        return builder.launch(launch_product(Matrix(a), b, y), flops)
    a, *tensors = coalesce([a, *y.tensors], keep=1)
    b, y = replace(b, panels=b.panels[(0,) * (b.panels.rank - 3)]), y.over(tensors)
    order = list(range(a.rank))
    swaps: Dim = 0
    if may_be_short and a.rank > 2:
        longest = max(order[:-2], key=lambda axis: dims.estimate(a.shape[axis]))
        order[longest], order[-2] = order[-2], longest
        swaps = dims.minimum(dims.maximum(dims.minimum(a.shape[longest], _LONG_RUN) - a.shape[-2], 0), 1)
    for axes, is_taken in (range(a.rank), 1 - swaps), (order, swaps):
        if is_taken != 0:
            launch = launch_product(Matrix(a.transposed(*axes)), b, y.transposed(*axes))
            builder.launch(replace(launch, iterations=launch.iterations * is_taken), flops * is_taken)


def as_matrices(node: Node, y: Destination) -> Destination:
    """Give the result of a MatMul the axes that it lacks where an operand is a vector."""
    y = y.unsqueezed(-1) if node.input(1).rank == 1 else y
    return y.unsqueezed(-2) if node.input(0).rank == 1 else y


def rows_of(node: Node) -> Dim:
    """Return how many rows meet each right operand of a MatMul."""
    right = node.input(1)
    shared = dims.prod(right.shape[:-2]) == 1
    return dims.prod(node.input(0).shape[:-1] if shared else node.input(0).shape[-2:-1])


def most_rows(graph: Graph) -> dict[Hashable, Dim]:
    """Find `Context.most_rows`. Products that bid with the same rows choose one format, and share one packed copy."""
    found: dict[Hashable, Dim] = {}
    for node in graph.walk():
        if node.op in _OPERATORS.values() and node.input(0).has_shape and is_constant(node.input(1)):
            key = memory_of(node.input(1))
            found[key] = max(found.get(key, 0), rows_of(node), key=dims.estimate)
    return found


def _contiguous_rows(node: Node, operands: Operands) -> Mapping[int, Order]:
    a = operands.input(0)
    return {} if 1 in (a.strides[-1], a.shape[-1]) else dense(0)(node, operands)


def _emit(form: Format, node: Node, builder: Builder) -> None:
    y, depth = as_matrices(node, builder.destination()), node.input(0).shape[-1]
    a = in_whole_words(builder.input(0), depth, builder)
    multiply(builder.expand(a, (*y.shape[:-1], depth)), Weights.matrix(node.input(1)).pack(form, builder), y, builder)


def _offer(form: Format, node: Node, context: Context) -> Offer | str:
    if node.input(0).dtype is not form.operand:
        return f"its kernel is for {form.operand}, not {node.input(0).dtype}"
    kernel = "GEMM over packed weights" if form.operand is u8 and is_constant(node.input(1)) else "GEMM"
    terms = {"kernel": kernel, "emit": functools.partial(_emit, form)}
    terms |= {} if form.reads_strided_rows else {"reads": _contiguous_rows}
    shared = context.most_rows.get(memory_of(node.input(1)), 0) if is_constant(node.input(1)) else 0
    rows, weights = max(shared, rows_of(node), key=dims.estimate), Weights.matrix(node.input(1))
    typical = rows if isinstance(rows, int) else max(dims.estimate(rows), _LONG_RUN)  # it may be a small part of a size
    product = weights.product(typical, dims.estimate(rows, 1))
    return offer_product(form, weights, product, context.precision(node), context, **terms)


def candidate_for(form: Format) -> Candidate:
    """Return the candidate that multiplies matrices in `form`."""
    return Candidate("GEMM", (_OPERATORS[form.operand],), functools.partial(_offer, form), form.name)


CANDIDATES = tuple(map(candidate_for, FORMATS))
