"""Operators that put blocks of elements together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.kernels.elementwise import as_bits, copy, evaluate, memory_order
from glassine.kernels.formula import Destination, Load, Stored
from glassine.kernels.padding import pad
from glassine.kernels.traversal import coalesce_around
from glassine.lower.builder import Builder, is_empty
from glassine.lower.table import data_dependent, lowering, not_movable
from glassine.ops.movement import pad_amounts


def send(x: Tensor, y: Destination) -> Launch:
    """Launch a copy of `x`, broadcast, through the formula of `y`."""
    if y.is_plain:
        return copy(x, y.y)
    terms = tuple(Load(len(y.operands)) if isinstance(term, Stored) else term for term in y.terms)
    return evaluate(Destination(y.y, (*y.operands, x.expanded(y.shape)), terms))


def part(y: Destination, axis: int, start: Dim, count: Dim) -> Destination:
    """Return `count` positions of `y` along `axis`."""
    return y.viewed(lambda tensor: tensor.sliced(axis, start, count))


@lowering(ops.Concat, unless=(not_movable,), fuses=True)
def _concat(node: Node, builder: Builder) -> None:
    parts = [builder.read(value) for value in node.inputs if value is not None and not is_empty(value)]
    axis, start = node.attributes["axis"] % node.output.rank, 0
    if node.output in builder.wholes:
        y = Destination(builder.tensor(builder.wholes[node.output][0]))
        builder.alias(node.output, y.y)
    else:
        # A part one element thick says nothing of where that axis belongs in memory.
        leader = max(parts, key=lambda x: (0 not in x.strides, dims.estimate(x.shape[axis])), default=None)
        y = builder.destination(memory_order(leader) if leader else None)
    for x in parts:
        block = part(y, axis, start, x.shape[axis])
        if (x.base, x.offset, x.strides) != (block.y.base, block.y.offset, block.y.strides):
            builder.launch(send(replace(x, shape=block.shape), block), "concatenation")
        start += x.shape[axis]
    if not parts:
        builder.launch(copy(y.y, y.y), "concatenation")


@lowering(ops.Tile, unless=(not_movable, data_dependent), fuses=True)
def _tile(node: Node, builder: Builder) -> None:
    x, repeats = builder.read(node.inputs[0]), _types(node)[1].sizes
    y = builder.destination(memory_order(x))
    shape = tuple(size for pair in zip(repeats, x.shape) for size in pair)

    def by_copies(tensor: Tensor) -> Tensor:
        strides = (step for size, stride in zip(x.shape, tensor.strides) for step in (size * stride, stride))
        return replace(tensor, shape=shape, strides=tuple(strides))

    repeated = replace(x, shape=shape, strides=tuple(step for stride in x.strides for step in (0, stride)))
    builder.launch(send(repeated, y.viewed(by_copies)), "tiling")


def _types(node: Node) -> list[Any]:
    return [value and value.tensor for value in (*node.inputs, None, None)]


def _amounts(node: Node) -> Any:
    x, pads, _, axes, *_ = _types(node)
    return pad_amounts(x, pads, axes)


@lowering(ops.Pad, unless=(not_movable, data_dependent), fuses=True)
def _pad(node: Node, builder: Builder) -> None:
    x, given = as_bits(builder.read(node.inputs[0])), (*node.inputs, None)[2]
    value = 0 if given is None else as_bits(builder.read(given))
    order, amounts = memory_order(x), _amounts(node)
    x, y = x.transposed(*order), builder.destination(order).transposed(*order).viewed(as_bits)
    margins: dict[int, Dim] = {}
    for place, (before, after) in enumerate(amounts[axis] for axis in order):
        if (before, after) != (0, 0):
            first = dims.minimum(dims.maximum(-before, 0), x.shape[place])
            x = x.sliced(place, first, dims.maximum(x.shape[place] - first + dims.minimum(after, 0), 0))
            margins[place] = dims.minimum(dims.maximum(before, 0), y.shape[place])
    (x, *tensors), axes = coalesce_around([x, *y.tensors], margins)
    launch = pad.launch(x, y.over(tensors), tuple(map(margins.get, axes)), node.attributes["mode"], value)
    builder.launch(launch, f"{node.attributes['mode']} padding")
