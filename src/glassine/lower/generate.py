"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import f32, i64, u64
from glassine.ir import Node, Value
from glassine.kernels.generate import count_progression, draw, fresh_key, progression
from glassine.lower.builder import Builder
from glassine.lower.measure import bind
from glassine.lower.table import lowering, not_computable
from glassine.ops.tail.sampling import seed_key


def _size_or_tensor(value: Value | None, builder: Builder) -> Any:
    """Return the one element of `value` as a size if it is one, which needs no memory."""
    assert value is not None
    return value.tensor.sizes[0] if value.dtype.is_integer and value.tensor.sizes else builder.read(value)


def _beyond_i64(node: Node) -> str | None:
    return "it counts in u64" if node.symbols and node.output.dtype is u64 else None


@lowering(ops.Range, unless=(not_computable, _beyond_i64), fuses=True)
def _range(node: Node, builder: Builder) -> None:
    start, step = (_size_or_tensor(value, builder) for value in node.inputs[::2])
    if node.symbols:
        limit, count = _size_or_tensor(node.inputs[1], builder), builder.stash(i64, 1)
        builder.launch(count_progression.launch(start, limit, step, count, node.output.dtype), "count")
        bind(node.symbols, count, builder)
    builder.launch(progression.launch(start, step, builder.destination(), node.output.dtype), "range")


def _undrawable(node: Node) -> str | None:
    if node.output.dtype is not f32:
        return f"its kernel is for f32, not {node.output.dtype}"
    return "this system has no getentropy" if node.attributes["seed"] is None and os.name != "posix" else None


@lowering(
    ops.RandomNormal, ops.RandomNormalLike, ops.RandomUniform, ops.RandomUniformLike, unless=(_undrawable,), fuses=True
)
def _draw(node: Node, builder: Builder) -> None:
    given = node.attributes
    if given["seed"] is None:
        builder.launch(fresh_key.launch(key := builder.temporary(u64, 1)))
    else:
        key = builder.constant(np.array([seed_key(given["seed"])], np.uint64))
    normal = "mean" in given
    shift, scale = (given["mean"], given["scale"]) if normal else (given["low"], given["high"] - given["low"])
    y = builder.destination().coalesced()
    builder.launch(draw.launch(key, y, normal, float(shift), float(scale)), "random draws")
