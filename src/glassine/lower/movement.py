"""Operators that put blocks of elements together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.kernels.elementwise import copy, evaluate, memory_order
from glassine.kernels.formula import Destination, Load, Stored
from glassine.kernels.generate import progression
from glassine.lower.builder import Builder, is_empty
from glassine.lower.table import data_dependent, lowering, not_computable, not_movable


def send(x: Tensor, y: Destination) -> Launch:
    """Launch a copy of `x`, broadcast, through the formula of `y`."""
    if y.is_plain:
        return copy(x, y.y)
    terms = tuple(Load(len(y.operands)) if isinstance(term, Stored) else term for term in y.terms)
    return evaluate(Destination(y.y, (*y.operands, x.expanded(y.shape)), terms))


def part(y: Destination, axis: int, start: Dim, count: Dim) -> Destination:
    """Return `count` positions of `y` along `axis`."""
    return y.viewed(lambda tensor: tensor.sliced(axis, start, count))


def size_or_tensor(value: Value | None, builder: Builder) -> Any:
    """Return the one element of `value` as a size if it is one, which needs no memory."""
    assert value is not None
    return value.tensor.sizes[0] if value.dtype.is_integer and value.tensor.sizes else builder.read(value)


@lowering(ops.Concat, unless=(not_movable,), fuses=True)
def _concat(node: Node, builder: Builder) -> None:
    parts = [builder.read(value) for value in node.inputs if value is not None and not is_empty(value)]
    axis, start = node.attributes["axis"] % node.output.rank, 0
    # A part one element thick says nothing of where that axis belongs in memory.
    leader = max(parts, key=lambda x: (0 not in x.strides, dims.estimate(x.shape[axis])), default=None)
    y = builder.destination(leader and memory_order(leader))
    for x in parts:
        block = part(y, axis, start, x.shape[axis])
        builder.launch(send(replace(x, shape=block.shape), block), "concatenation")
        start += x.shape[axis]  # type: ignore[assignment]
    if not parts:
        builder.launch(copy(y.y, y.y), "concatenation")


@lowering(ops.Range, unless=(not_computable, data_dependent), fuses=True)
def _range(node: Node, builder: Builder) -> None:
    start, step = (size_or_tensor(value, builder) for value in node.inputs[::2])
    builder.launch(progression.launch(start, step, builder.destination(), node.output.dtype), "range")
