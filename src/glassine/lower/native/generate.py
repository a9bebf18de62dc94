"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import numpy as np

from glassine import ops
from glassine.dims import Dim
from glassine.dtypes import f32, i64, u64
from glassine.ir import Node
from glassine.jit import Tensor, target
from glassine.kernels.elementwise.generate import count_progression, draw, draw_classes, fresh_key, progression, toss
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, dense
from glassine.lower.obstacles import not_computable, not_f32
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
    return _no_entropy(node)


def _no_entropy(node: Node) -> str | None:
    is_needed = node.attributes["seed"] is None
    return "this system has no getentropy" if is_needed and target().system == "windows" else None


def _key(node: Node, builder: Builder) -> Tensor:
    """Return the key of the node's stream of draws: that of its seed, or a new one in each run."""
    if (seed := node.attributes["seed"]) is not None:
        return builder.constant(np.array([seed_key(seed)], np.uint64))
    builder.launch(fresh_key.launch(key := builder.temporary(u64, 1)))
    return key


@candidate(
    "random draws", ops.RandomNormal, ops.RandomNormalLike, ops.RandomUniform, ops.RandomUniformLike,
    unless=(_undrawable,), takes_epilogue=True,
)  # fmt: skip
def _draw(node: Node, builder: Builder) -> None:
    given, key = node.attributes, _key(node, builder)
    normal = "mean" in given
    shift, scale = (given["mean"], given["scale"]) if normal else (given["low"], given["high"] - given["low"])
    y = builder.destination().coalesced()
    builder.launch(draw.launch(key, y, normal, float(shift), float(scale)))


@candidate("random trials", ops.Bernoulli, unless=(not_computable, _no_entropy), reads=dense(0))
def _toss(node: Node, builder: Builder) -> None:
    p, y = builder.input(0), builder.output()
    builder.launch(toss.launch(_key(node, builder), p.viewed_as(y.size), y.viewed_as(y.size)))


@candidate("random classes", ops.Multinomial, unless=(not_f32, not_computable, _no_entropy))
def _draw_classes(node: Node, builder: Builder) -> None:
    builder.launch(draw_classes.launch(_key(node, builder), builder.input(0), builder.output()))


CANDIDATES = _range, _draw, _toss, _draw_classes
