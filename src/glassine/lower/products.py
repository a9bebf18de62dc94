"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.jit.tensor import coalesce
from glassine.kernels import dots, halving, pairing, tiles
from glassine.kernels.formula import Destination
from glassine.kernels.gemm import Matrix, Rows, Staging, gemm
from glassine.lower.arithmetic import weights_need_plain_sums
from glassine.lower.builder import Builder
from glassine.lower.prepare import CPU_RULES
from glassine.lower.table import lowering, not_f32
from glassine.ops.shapes import permutation
from glassine.rewrite import rule

_LEAST_HALVED = 32
"""A shallower product gains less from bf16 than rounding its rows costs."""


def with_axis(x: Tensor, axis: int) -> Tensor:
    """Insert an axis of size 1 so that it becomes `axis`, which may count from the end."""
    axis %= x.rank + 1
    return replace(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]), strides=(*x.strides[:axis], 0, *x.strides[axis:]))


@dataclass(frozen=True)
class Packed:
    """The right operand of a product, as `panels[..., panel, depth, column]`, and the arithmetic that it is for."""

    panels: Tensor
    staging: Staging | None = None
    note: str = ""
    is_transposed: bool = False
    """There are no panels, but the columns of one matrix as rows."""

    def launch(self, a: Rows, y: Destination) -> Launch:
        """Launch y = a @ self. The leading axes of the panels broadcast against those of `y`."""
        if self.is_transposed:
            return dots.dots.launch(a, self.panels, y)
        return gemm.launch(a, self.panels.expanded((*y.shape[:-2], *self.panels.shape[-3:])), y, self.staging)


def packed_at_run_time(b: Tensor, builder: Builder) -> Packed:
    """Pack a matrix that is not a constant into a temporary."""
    *batch, depth, columns = b.shape
    width = tiles.width(columns)
    panels = builder.temporary(f32, *batch, tiles.count(columns, width), depth, width)
    builder.launch(tiles.pack_panels.launch(b, panels))
    return Packed(panels, note=", packing B as it runs")


def packed_constant(
    value: Value, key: Hashable, arrange: Callable[[np.ndarray], np.ndarray], rows: Dim, builder: Builder
) -> Packed:
    """Pack the matrices that `arrange` makes of a constant, for the fastest arithmetic on so many contiguous `rows`."""
    assert value.constant is not None
    *batch, depth, columns = arrange(np.broadcast_to(np.float32(0), value.constant.shape)).shape
    if rows != 0 and math.prod(batch) == 1 and depth > 0 < columns and dots.pays(depth, columns):
        transposed = builder.prepared(value, (key, "dots"), lambda w: arrange(w).reshape(depth, columns).T.copy())
        return Packed(transposed, note=", by dot products", is_transposed=True)
    if rows != 0 and builder.halves and depth >= _LEAST_HALVED:
        panels = builder.prepared(value, (key, "bf16"), lambda w: halving.pack(arrange(w)))
        return Packed(panels, halving.Halving(depth), ", in bf16")
    if (
        dims.estimate(rows) >= tiles.ROWS
        and math.prod(batch) == 1
        and pairing.pays(depth, columns)
        and not builder.draft.exact
    ):

        def balance(w: np.ndarray) -> Any:
            b = arrange(w).reshape(depth, columns)
            return None if weights_need_plain_sums(b.T, skips_dead_inputs=True) else pairing.balance(b)

        arrays = builder.once(value, (key, "paired"), balance)
        if arrays is not None:
            panels, of_depth, of_columns = (builder.constant(array, f"{value.name}/packed") for array in arrays)
            panels = panels.expanded((*batch, *panels.shape))
            return Packed(panels, pairing.Pairing(of_depth, of_columns), ", with paired products")
    return Packed(builder.prepared(value, key, lambda w: tiles.pack(arrange(w), tiles.width(columns))))


def contiguous_rows(a: Tensor) -> Dim:
    """Return how many rows `a` has, or 0 if they are too scattered to stage."""
    return dims.prod(a.shape[:-1]) if a.strides[-1] == 1 else 0


def merge_rows(a: Tensor, panels: Tensor, y: Destination) -> tuple[Tensor, Tensor, Destination]:
    """If one matrix serves all rows, merge them into as long a run as they can make."""
    if dims.prod(panels.shape[:-3]) != 1:
        return a, panels, y
    a, *tensors = coalesce([a, *y.tensors], keep=1)
    return a, panels[(0,) * (panels.rank - 3)], y.over(tensors)


def multiply(a: Tensor, b: Packed, y: Destination, builder: Builder, detail: str) -> None:
    """Launch y = a @ b, where `a` and `y` have the same axes but for the last."""
    flops = 2 * y.y.size * a.shape[-1]
    a, panels, y = merge_rows(a, b.panels, y)
    builder.launch(replace(b, panels=panels).launch(Matrix(a), y), detail + b.note, flops)


@rule(ops.Transpose)
def view_transposed_weights(node: Node) -> np.ndarray | None:
    """A file keeps one copy of tied weights and transposes it. Here that is a view, to be packed once."""
    weights = node.inputs[0] and node.inputs[0].constant
    if weights is None or not any(user.op in (ops.MatMul, ops.Gemm) for user in node.output.consumers):
        return None
    return weights.transpose(permutation(node.attributes["perm"], weights.ndim))


CPU_RULES.append(view_transposed_weights)


@lowering(ops.MatMul, unless=(not_f32,), fuses=True, gaps=True)
def _matmul(node: Node, builder: Builder) -> None:
    left: Any = node.inputs[0]
    right: Any = node.inputs[1]
    y = builder.destination()
    if right.rank == 1:
        y = y.viewed(lambda t: with_axis(t, -1))
    if left.rank == 1:
        y = y.viewed(lambda t: with_axis(t, -2))
    a = builder.broadcast(left, (*y.shape[:-1], left.shape[-1]))
    if right.constant is None:
        b = packed_at_run_time(with_axis(builder.read(right), -1) if right.rank == 1 else builder.read(right), builder)
    else:
        b = packed_constant(right, "matrix", lambda w: w[:, None] if w.ndim == 1 else w, contiguous_rows(a), builder)
    multiply(a, b, y, builder, "GEMM")
