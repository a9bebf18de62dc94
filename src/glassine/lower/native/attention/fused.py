"""Fused attention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from glassine import dims
from glassine.ir import Node
from glassine.jit import target
from glassine.jit.launch import Launch
from glassine.jit.tiles import SIDE
from glassine.kernels.attention.blocks import attention
from glassine.kernels.attention.heads import Bfloat16Head
from glassine.kernels.attention.tiles import attention_on_tiles
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, Order
from glassine.lower.layout import Operands
from glassine.lower.native.attention.groups import launch_attention
from glassine.lower.native.attention.packed import PackedAttention, emit_packed
from glassine.lower.obstacles import not_f32
from glassine.passes.attention import FusedAttention

_MASKS = 3, 4
_TILE_SPEEDUP = 3


def _heads_inside_positions(node: Node, operands: Operands) -> Order:
    """The model is about to merge the heads."""
    rank = node.output.rank
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 3 else range(rank)


def _masks_along_keys(node: Node, operands: Operands) -> Mapping[int, Order]:
    """A mask is read a vector of keys at a time. Layers that share one share its copy."""
    masks = {port: operands.input(port) for port in _MASKS if node.optional_input(port)}
    return {port: range(x.rank) for port, x in masks.items() if x.rank and x.strides[-1] not in (0, 1)}


def _emit(attend: Callable[..., Launch], node: Node, builder: Builder) -> None:
    (*batch, queries, _), keys, rank = node.output.shape, node.input(2).shape[-2], node.output.rank
    bias, keep = (node.optional_input(port) and builder.broadcast(port, (*batch, queries, keys)) for port in _MASKS)
    settings = dict(node.attributes)
    sharing = settings.pop("sharing")
    shared = batch if sharing == 1 else (*batch[:-1], batch[-1] // sharing)
    q = builder.broadcast(0, (*batch, *node.input(0).shape[-2:]))
    k, v = (builder.broadcast(port, (*shared, *node.input(port).shape[-2:])) for port in (1, 2))
    k, y = k.transposed(*range(rank - 2), rank - 1, rank - 2), builder.output()
    for index, launch in enumerate(launch_attention(attend, q, k, v, bias, keep, y, sharing, **settings)):
        builder.launch(launch, 0 if index else 2 * keys * (q.size + y.size))


def _offer(node: Node, attend: Callable[..., Launch], speedup: float, units: str, *notes: str) -> Offer | str:
    """Offer a kernel whose products are so many times as fast as in f32."""
    products = dims.estimate(node.input(2).shape[-2] * (node.input(0).tensor.size + node.output.tensor.size))
    emit = emit_packed if node.op is PackedAttention else _emit
    return not_f32(node) or Offer(
        kernel="attention in blocks", notes=(*["masked"] * bool(node.optional_input(3)), *notes),
        precision="f32" if units == "f32" else "bf16",
        units=units, cycles=products / (2 * target().lanes * speedup), emit=functools.partial(emit, attend),
        reads=_masks_along_keys, writes=_heads_inside_positions,
    )  # fmt: skip


def _in_f32(node: Node, context: Context) -> Offer | str:
    return _offer(node, attention.launch, 1, "f32")


def _in_bf16(node: Node, context: Context) -> Offer | str:
    if context.precision(node) != "bf16" or not target().has_bf16:
        return "its precision is not bf16, or this CPU has no products of bf16"
    return _offer(node, functools.partial(attention.launch, head_kind=Bfloat16Head), target().bf16_speedup, "bf16")


def _on_tiles(node: Node, context: Context) -> Offer | str:
    if context.precision(node) != "bf16" or not target().has_tiles:
        return "its precision is not bf16, or this CPU has no tile registers"
    filled = min(dims.estimate(node.output.shape[-2]) / SIDE, 1)  # of the rows of a register
    return _offer(node, attention_on_tiles.launch, max(_TILE_SPEEDUP * filled, 0.5), "bf16 tiles", "on AMX")


CANDIDATES = tuple(
    Candidate("attention", (FusedAttention, PackedAttention), offer, form)
    for form, offer in (("f32", _in_f32), ("bf16", _in_bf16), ("bf16 tiles", _on_tiles))
)
