"""Fused attention."""

from __future__ import annotations

from typing import Any

from glassine.dims import Shape
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.kernels.attention import attention
from glassine.kernels.elementwise import copy
from glassine.lower.builder import Builder
from glassine.lower.table import lowering, not_f32
from glassine.passes.attention import FusedAttention


@lowering(FusedAttention, unless=(not_f32,))
def _attend(node: Node, builder: Builder) -> None:
    operands: Any = (*node.inputs, None, None)[:5]
    q, k, v, *masks = operands
    *batch, queries, _ = node.output.shape
    rank, keys = node.output.rank, v.shape[-2]
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    # Heads inside positions, because the model is about to merge the heads.
    y = builder.write(node.output, (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 3 else None)
    bias, keep = (mask and _along_keys(mask, (*batch, queries, keys), builder) for mask in masks)
    q, k, v = (builder.broadcast(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    launch = attention.launch(q, k.transposed(*swapped), v, bias, keep, y, halved=builder.halves, **node.attributes)
    flops = 2 * keys * (q.size + y.size)
    builder.launch(launch, "attention in blocks" + ", masked" * bool(bias) + ", in bf16" * builder.halves, flops)


def _along_keys(mask: Value, shape: Shape, builder: Builder) -> Tensor:
    """Return the mask broadcast to the scores, and such that it can be read a vector of keys at a time."""
    bias = builder.broadcast(mask, shape)
    if bias.strides[-1] in (0, 1):
        return bias
    own = (*mask.shape[:-1], shape[-1])
    dense = builder.temporary(mask.dtype, *own)
    builder.launch(copy(builder.broadcast(mask, own), dense))
    return dense.expanded(shape)
