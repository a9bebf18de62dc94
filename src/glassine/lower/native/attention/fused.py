"""Fused attention."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from glassine.ir import Node
from glassine.jit import target
from glassine.kernels.attention.blocks import attention as attend
from glassine.kernels.attention.heads import Bfloat16Head, Head
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import (
    Candidate,
    Offer,
    Order,
)
from glassine.lower.layout import Operands
from glassine.lower.obstacles import (
    not_f32,
)
from glassine.passes.attention import FusedAttention

_MASKS = 3, 4


def _heads_inside_positions(node: Node, operands: Operands) -> Order:
    """The model is about to merge the heads."""
    rank = node.output.rank
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 3 else range(rank)


def _masks_along_keys(node: Node, operands: Operands) -> Mapping[int, Order]:
    """A mask is read a vector of keys at a time. Layers that share one share its copy."""
    masks = {port: operands.input(port) for port in _MASKS if node.optional_input(port)}
    return {port: range(x.rank) for port, x in masks.items() if x.rank and x.strides[-1] not in (0, 1)}


def _emit(head: type[Head], node: Node, builder: Builder) -> None:
    (*batch, queries, _), keys, rank = node.output.shape, node.input(2).shape[-2], node.output.rank
    bias, keep = (node.optional_input(port) and builder.broadcast(port, (*batch, queries, keys)) for port in _MASKS)
    q, k, v = (builder.broadcast(port, (*batch, *node.input(port).shape[-2:])) for port in range(3))
    k, y = k.transposed(*range(rank - 2), rank - 1, rank - 2), builder.output()
    builder.launch(
        attend.launch(q, k, v, bias, keep, y, head_kind=head, **node.attributes), 2 * keys * (q.size + y.size)
    )


def _offer(node: Node, context: Context) -> Offer | str:
    rounds = context.precision(node) == "bf16" and target().has_bf16
    return not_f32(node) or Offer(
        kernel="attention in blocks", notes=("masked",) if node.optional_input(3) else (),
        precision="bf16" if rounds else "f32", emit=functools.partial(_emit, Bfloat16Head if rounds else Head),
        reads=_masks_along_keys, writes=_heads_inside_positions,
    )  # fmt: skip


attention = Candidate("attention in blocks", (FusedAttention,), _offer)
