"""Fused attention."""

from __future__ import annotations

from typing import Any

from glassine.ir import Node
from glassine.kernels.attention import attention
from glassine.lower.builder import Builder
from glassine.lower.table import lowering, not_f32
from glassine.passes.attention import FusedAttention


@lowering(FusedAttention, unless=(not_f32,))
def _attend(node: Node, builder: Builder) -> None:
    operands: Any = (*node.inputs, None)[:4]
    q, k, v, mask = operands
    *batch, queries, _ = node.output.shape
    rank, keys = node.output.rank, v.shape[-2]
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    # Heads inside positions, because the model is about to merge the heads.
    y = builder.write(node.output, (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 3 else None)
    bias = None
    if mask is not None:
        bias = builder.broadcast(mask, (*batch, queries, keys))
        if bias.strides[-2] not in (0, 1) and _is_shared(mask):
            dense = builder.ordered(mask, (*range(mask.rank - 2), mask.rank - 1, mask.rank - 2))
            bias = dense.expanded((*batch, queries, keys))
    q, k, v = (builder.broadcast(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    launch = attention.launch(q, k.transposed(*swapped), v, bias, y, halved=builder.halves, **node.attributes)
    flops = 2 * keys * (q.size + y.size)
    builder.launch(launch, "attention in blocks" + ", masked" * bool(mask) + ", in bf16" * builder.halves, flops)


def _is_shared(mask: Any) -> bool:
    """Say whether a mask is read often enough, by several heads or layers, to be worth laying out along the queries."""
    return len(mask.uses) > 1 or mask.rank < 3 or mask.shape[-3] == 1
