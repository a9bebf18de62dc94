"""Matrix products."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels import tiles
from glassine.kernels.formula import Destination
from glassine.kernels.gemm import Matrix, gemm
from glassine.lower.builder import Builder
from glassine.lower.table import lowering, not_f32


def with_axis(x: Tensor, axis: int) -> Tensor:
    """Insert an axis of size 1 so that it becomes `axis`, which may count from the end."""
    axis %= x.rank + 1
    return replace(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]), strides=(*x.strides[:axis], 0, *x.strides[axis:]))


def packed_at_run_time(b: Tensor, builder: Builder) -> Tensor:
    """Pack a matrix that is not a constant into a temporary."""
    *batch, depth, columns = b.shape
    packed = builder.temporary(f32, *batch, tiles.count(columns), depth, tiles.width())
    builder.launch(tiles.pack_panels.launch(b, packed))
    return packed


def multiply(a: Tensor, packed: Tensor, y: Destination, builder: Builder, detail: str) -> None:
    """Launch y = a @ packed, where `a` and `y` have the same axes but for the last."""
    flops = 2 * y.y.size * a.shape[-1]
    if dims.prod(packed.shape[:-3]) == 1:  # one matrix for all rows, so they merge into as long a run as they can
        packed = packed[(0,) * (packed.rank - 3)]
        a, *tensors = coalesce([a, *y.tensors], keep=1)
        y = y.over(tensors)
    packed = packed.expanded((*y.shape[:-2], *packed.shape[-3:]))
    builder.launch(gemm.launch(Matrix(a), packed, y), detail, flops)


@lowering(ops.MatMul, unless=(not_f32,), fuses=True)
def _matmul(node: Node, builder: Builder) -> None:
    left: Any = node.inputs[0]
    right: Any = node.inputs[1]
    y = builder.destination()
    if right.rank == 1:
        y = y.viewed(lambda t: with_axis(t, -1))
    if left.rank == 1:
        y = y.viewed(lambda t: with_axis(t, -2))
    a = builder.broadcast(left, (*y.shape[:-1], left.shape[-1]))
    constant = right.constant is not None
    multiply(a, _panels(right, builder), y, builder, "GEMM" + (" over packed weights" if constant else ", packing B"))


def _panels(b: Value, builder: Builder) -> Tensor:
    if b.constant is not None:
        return builder.prepared(b, "matrix", lambda array: tiles.pack(array[:, np.newaxis] if b.rank == 1 else array))
    return packed_at_run_time(with_axis(builder.read(b), -1) if b.rank == 1 else builder.read(b), builder)
