"""GroupQueryAttention, over a key-value cache that it copies or extends in place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.ir import Input, Node, Value
from glassine.jit import Tensor
from glassine.kernels.attention.decoding import Rotary, Texts, attend_to_cache, extend_cache
from glassine.kernels.movement.copy import copy, fill, move
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate
from glassine.lower.obstacles import data_dependent, not_f32, ports
from glassine.lower.operators import AttendInPlace
from glassine.ops.nn.checks import known_elements
from glassine.ops.nn.microsoft_attention import GroupQueryAttention

PAST, TOTAL = slice(3, 5), 6
"""Which inputs of GroupQueryAttention are the caches, and which is the length of the longest text."""


def in_place(node: Node) -> Value:
    """Build the `AttendInPlace` that does the work of a GroupQueryAttention."""
    return AttendInPlace(*node.inputs[:10], settings=tuple((node.attributes | {"outputs": 1}).items()))


def has_no_kernel(node: Node) -> str | None:
    """An obstacle: a GroupQueryAttention uses a feature that only its decomposition has."""
    if not all(value.has_shape for value in ports(node)) or not isinstance(node.output.shape[-1], int):
        return "the width of its heads is not fixed"
    if any(node.inputs[10:]) or node.attributes["smooth_softmax"] == 1 or len(node.outputs) > 3:
        return "it has a bias, a sink or normalised heads, or gives its scores"
    return not_f32(node)


def _total(node: Node) -> Dim | None:
    return known_elements(node.input(TOTAL).tensor, 1)[0]


def _unknown_total(node: Node) -> str | None:
    return "its total length depends on data" if _total(node) is None else data_dependent(node)


@candidate("attention over a copy of its cache", GroupQueryAttention, unless=(has_no_kernel, _unknown_total))
def _attend_and_copy(node: Node, builder: Builder) -> None:
    (batch, _, features), total, caches = node.output.shape, _total(node), []
    assert total is not None
    for port, index in ((3, 1), (4, 2)):
        past = builder.optional_input(port)
        room = past.shape[2] if past else 0
        capacity, width = dims.maximum(room, total), features // node.attributes["num_heads"]
        shape = batch, node.attributes["kv_num_heads"], capacity, width
        cache = replace(builder.output(index), shape=shape) if node.outputs[index:] else builder.temporary(f32, *shape)
        if past:
            is_alone = node.input(port).has_one_use and node.input(port).producer.op is Input and past.is_dense
            if is_alone and not node.input(port).exports:
                builder.in_place.append((past.base, cache.base))
            kept = replace(past, shape=(*shape[:2], room, width))
            builder.launch((move if is_alone else copy)(kept, cache.sliced(2, 0, room)))
        builder.launch(fill(cache.sliced(2, room, capacity - room)))
        caches.append(cache)
    _attend(node, node.attributes, caches, builder)


@candidate("attention over a cache that grows in place", AttendInPlace)
def _attend_in_place(node: Node, builder: Builder) -> None:
    caches = [builder.input(3), builder.input(4)]
    builder.update(*caches)
    _attend(node, dict(node.attributes["settings"]), caches, builder)


def _attend(node: Node, settings: Mapping[str, Any], caches: list[Tensor], builder: Builder) -> None:
    batch, tokens, features = node.output.shape
    heads, shared = settings["num_heads"], settings["kv_num_heads"]
    (width,) = dims.fixed([features // heads])

    def by_head(x: Tensor, first: int, count: int) -> Tensor:
        shape, strides = (batch, tokens, count, width), (*x.strides[:2], width * x.strides[2], x.strides[2])
        return Tensor(x.base, x.dtype, shape, strides, x.offset + first * strides[2])

    if node.optional_input(1) is None:
        x = builder.input(0)
        q, k, v = by_head(x, 0, heads), by_head(x, heads, shared), by_head(x, heads + shared, shared)
    else:
        q, k, v = (by_head(builder.input(port), 0, count) for port, count in enumerate((heads, shared, shared)))
    keys, values = (replace(cache, shape=(batch, shared, caches[0].shape[2], width)) for cache in caches)
    ends, longest = builder.input(5), builder.input(TOTAL)
    texts = Texts(
        replace(ends, shape=(batch,), strides=ends.strides[:1]), replace(longest, shape=(), strides=()), tokens
    )
    rotary = None
    if settings["do_rotary"]:
        places = node.optional_input(9) and builder.broadcast(9, (batch, tokens))
        rotary = Rotary(builder.input(7), builder.input(8), places, bool(settings["rotary_interleaved"]))
    builder.launch(extend_cache.launch(k, v, keys, values, texts, rotary))
    y = by_head(builder.output(), 0, heads)
    launch = attend_to_cache.launch(
        q, keys, values, y, texts, rotary,
        scale=settings["scale"] or 1 / math.sqrt(max(width, 1)), softcap=float(settings["softcap"]),
        causal=bool(settings["causal"]), window=settings["local_window_size"],
    )  # fmt: skip
    total = _total(node)
    builder.launch(launch, 4 * y.size * (keys.shape[2] if total is None else total))


CANDIDATES = _attend_and_copy, _attend_in_place
