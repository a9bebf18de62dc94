"""GroupQueryAttention, over a cache that it copies or over one that it extends in place."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from glassine import dims
from glassine.dtypes import TensorType, f32
from glassine.ir import Node, op
from glassine.ir.op import INTERNAL
from glassine.jit import Tensor
from glassine.kernels.decoding import Rotary, Texts, attend_to_cache, extend_cache
from glassine.kernels.elementwise import copy, fill
from glassine.lower.builder import Builder
from glassine.lower.table import data_dependent, lowering, not_f32, operands
from glassine.ops.nn.checks import known_elements
from glassine.ops.nn.microsoft_attention import GroupQueryAttention

PAST, TOTAL = slice(3, 5), 6
"""Which inputs of GroupQueryAttention are the caches, and which is the length of the longest text."""


@op(domain=INTERNAL, side_effects=True)
def AttendInPlace(
    q: TensorType, k: Any = None, v: Any = None, keys: Any = None, values: Any = None, last: Any = None,
    total: Any = None, cos: Any = None, sin: Any = None, positions: Any = None, *, settings: Any,
) -> TensorType:  # fmt: skip
    """GroupQueryAttention that writes the new tokens into the caches that it is given. Without room, it gives zeros."""
    rule: Any = GroupQueryAttention.schema.infer  # type: ignore[union-attr]
    return rule(q, k, v, keys, values, last, total, cos, sin, positions, **dict(settings))[0]


def in_place(node: Node) -> Any:
    """Build the `AttendInPlace` that does the work of a GroupQueryAttention."""
    return AttendInPlace(*node.inputs[:10], settings=tuple((node.attributes | {"outputs": 1}).items()))


@AttendInPlace.reference
def _(*inputs: Any, settings: Any) -> Any:
    """The result alone, for checking a run: a reference may not write to its inputs."""
    return GroupQueryAttention.kernels["cpu"](*inputs, **dict(settings))[0]


def has_no_kernel(node: Node) -> str | None:
    """An obstacle: a GroupQueryAttention uses a feature that only its decomposition has."""
    if not all(value.has_shape for value in operands(node)) or not isinstance(node.output.shape[-1], int):
        return "the width of its heads is not fixed"
    if any(node.inputs[10:]) or node.attributes["smooth_softmax"] == 1 or len(node.outputs) > 3:
        return "it has a bias, a sink or normalised heads, or gives its scores"
    return not_f32(node)


def _total(node: Node) -> Any:
    total: Any = node.inputs[TOTAL]
    return known_elements(total.tensor, 1)[0]


def _unknown_total(node: Node) -> str | None:
    return "its total length depends on data" if _total(node) is None else data_dependent(node)


@lowering(GroupQueryAttention, unless=(has_no_kernel, _unknown_total))
def _attend_and_copy(node: Node, builder: Builder) -> None:
    batch, _, features = node.output.shape
    caches = []
    for past, present in zip(node.inputs[PAST], (*node.outputs[1:], None, None)):
        room = past.shape[2] if past else 0
        capacity, width = dims.maximum(room, _total(node)), features // node.attributes["num_heads"]
        shape = batch, node.attributes["kv_num_heads"], capacity, width
        cache = replace(builder.write(present), shape=shape) if present else builder.temporary(f32, *shape)
        if past:
            builder.launch(copy(replace(builder.read(past), shape=(*shape[:2], room, width)), cache.sliced(2, 0, room)))
        builder.launch(fill(cache.sliced(2, room, capacity - room)))
        caches.append(cache)
    _attend(node, node.attributes, caches, builder, "attention over a copy of its cache")


@lowering(AttendInPlace)
def _attend_in_place(node: Node, builder: Builder) -> None:
    caches = [builder.read(past) for past in node.inputs[PAST]]
    _attend(node, dict(node.attributes["settings"]), caches, builder, "attention over a cache that grows in place")
    builder.next_step()
    step: Any = builder.steps[-1]
    builder.steps[-1] = replace(step, updates=tuple(cache.base for cache in caches))


def _attend(node: Node, settings: Any, caches: list[Tensor], builder: Builder, detail: str) -> None:
    inputs: Any = (*node.inputs, None, None, None)
    last, total, cos, sin, positions = inputs[5:10]
    batch, tokens, features = node.output.shape
    heads, shared = settings["num_heads"], settings["kv_num_heads"]
    width: Any = features // heads

    def by_head(x: Tensor, first: int, count: int) -> Tensor:
        shape, strides = (batch, tokens, count, width), (*x.strides[:2], width * x.strides[2], x.strides[2])
        return Tensor(x.base, x.dtype, shape, strides, x.offset + first * strides[2])

    if inputs[1] is None:
        x = builder.read(inputs[0])
        q, k, v = by_head(x, 0, heads), by_head(x, heads, shared), by_head(x, heads + shared, shared)
    else:
        q, k, v = (by_head(builder.read(x), 0, count) for x, count in zip(inputs, (heads, shared, shared)))
    keys, values = (replace(cache, shape=(batch, shared, caches[0].shape[2], width)) for cache in caches)
    ends, longest = builder.read(last), builder.read(total)
    texts = Texts(
        replace(ends, shape=(batch,), strides=ends.strides[:1]), replace(longest, shape=(), strides=()), tokens
    )
    rotary = None
    if settings["do_rotary"]:
        places = positions and builder.broadcast(positions, (batch, tokens))
        rotary = Rotary(builder.read(cos), builder.read(sin), places, bool(settings["rotary_interleaved"]))
    builder.launch(extend_cache.launch(k, v, keys, values, texts, rotary))
    y = by_head(builder.write(node.output), 0, heads)
    launch = attend_to_cache.launch(
        q, keys, values, y, texts, rotary,
        scale=settings["scale"] or 1 / math.sqrt(max(width, 1)), softcap=float(settings["softcap"]),
        causal=bool(settings["causal"]), window=settings["local_window_size"],
    )  # fmt: skip
    builder.launch(launch, detail, 4 * y.size * (keys.shape[2] if _total(node) is None else _total(node)))
