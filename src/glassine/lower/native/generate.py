"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import os

import numpy as np

from glassine import ops
from glassine.dims import Dim
from glassine.dtypes import f32, i64, u64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.kernels.elementwise.generate import count_progression, draw, fresh_key, progression
from glassine.lower.builder import Builder
from glassine.lower.candidate import (
    candidate,
)
from glassine.lower.obstacles import (
    not_computable,
)
from glassine.ops.tail.sampling import seed_key


def _size_or_tensor(node: Node, port: int, builder: Builder) -> Dim | Tensor:
    """Return the one element of an input as a size if it is one, which needs no memory."""
    value = node.input(port)
    return value.tensor.sizes[0] if value.dtype.is_integer and value.tensor.sizes else builder.input(port)


def _beyond_i64(node: Node) -> str | None:
    return "it counts in u64" if node.symbols and node.output.dtype is u64 else None


@candidate("range", ops.Range, unless=(not_computable, _beyond_i64), takes_epilogue=True)
def _range(node: Node, builder: Builder) -> None:
    start, step = (_size_or_tensor(node, port, builder) for port in (0, 2))
    if node.symbols:
        limit, count = _size_or_tensor(node, 1, builder), builder.stash(i64, 1)
        builder.launch(count_progression.launch(start, limit, step, count, node.output.dtype))
        builder.bind(node.symbols, count, "count")
    builder.launch(progression.launch(start, step, builder.destination(), node.output.dtype))


def _undrawable(node: Node) -> str | None:
    if node.output.dtype is not f32:
        return f"its kernel is for f32, not {node.output.dtype}"
    return "this system has no getentropy" if node.attributes["seed"] is None and os.name != "posix" else None


@candidate(
    "random draws", ops.RandomNormal, ops.RandomNormalLike, ops.RandomUniform, ops.RandomUniformLike,
    unless=(_undrawable,), takes_epilogue=True,
)  # fmt: skip
def _draw(node: Node, builder: Builder) -> None:
    given = node.attributes
    if given["seed"] is None:
        builder.launch(fresh_key.launch(key := builder.temporary(u64, 1)))
    else:
        key = builder.constant(np.array([seed_key(given["seed"])], np.uint64))
    normal = "mean" in given
    shift, scale = (given["mean"], given["scale"]) if normal else (given["low"], given["high"] - given["low"])
    y = builder.destination().coalesced()
    builder.launch(draw.launch(key, y, normal, float(shift), float(scale)))


CANDIDATES = _range, _draw
