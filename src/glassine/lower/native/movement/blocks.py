"""Operators that put blocks of elements together."""

from __future__ import annotations

import itertools
from dataclasses import replace

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.kernels.movement.copy import as_bits, copy, copy_through, move
from glassine.kernels.movement.padding import pad
from glassine.kernels.traversal import coalesce_around, memory_order
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, Order, candidate, like_input
from glassine.lower.layout import Operands
from glassine.lower.obstacles import data_dependent, is_empty, not_movable
from glassine.lower.slots import same_memory
from glassine.ops.movement import pad_amounts


def _axis(node: Node) -> int:
    return int(node.attributes["axis"] % node.output.rank)


def _parts(node: Node, operands: Operands) -> list[Tensor]:
    return [operands.input(port) for port, x in enumerate(node.inputs) if x is not None and not is_empty(x)]


def _like_thickest_part(node: Node, operands: Operands) -> Order:
    """A part one element thick says nothing of where that axis belongs in memory."""
    ranked = {x: (0 not in x.strides, dims.estimate(x.shape[_axis(node)])) for x in _parts(node, operands)}
    return memory_order(max(ranked, key=ranked.__getitem__)) if ranked else range(node.output.rank)


def _concatenate(node: Node, builder: Builder) -> None:
    parts, y, axis = _parts(node, builder), builder.destination(), _axis(node)
    for x, start in zip(parts, itertools.accumulate([0, *(x.shape[axis] for x in parts)])):
        block = y.sliced(axis, start, x.shape[axis])
        if start == 0 and (x.base, block.y.base) in builder.in_place:
            builder.launch(move(replace(x, shape=block.shape), block.y))
        elif not same_memory(x, block.y):
            builder.launch(copy_through(replace(x, shape=block.shape), block))
    if not parts:
        builder.launch(copy(y.y, y.y))  # so that the empty result has storage


def _offer_concatenation(node: Node, context: Context) -> Offer | str:
    return not_movable(node) or Offer(
        kernel="concatenation",
        emit=_concatenate,
        takes_epilogue=True,
        writes=_like_thickest_part,
        joins_along=_axis(node),
    )


@candidate("tiling", ops.Tile, unless=(not_movable, data_dependent), takes_epilogue=True, writes=like_input)
def _tile(node: Node, builder: Builder) -> None:
    x, y, repeats = builder.input(0), builder.destination(), node.input(1).tensor.sizes or ()
    shape = tuple(size for pair in zip(repeats, x.shape) for size in pair)

    def by_copies(tensor: Tensor) -> Tensor:
        strides = (step for size, stride in zip(x.shape, tensor.strides) for step in (size * stride, stride))
        return replace(tensor, shape=shape, strides=tuple(strides))

    repeated = replace(x, shape=shape, strides=tuple(step for stride in x.strides for step in (0, stride)))
    builder.launch(copy_through(repeated, y.viewed(by_copies)))


@candidate("padding", ops.Pad, unless=(not_movable, data_dependent), takes_epilogue=True, writes=like_input)
def _pad(node: Node, builder: Builder) -> None:
    x, given, padded_axes = as_bits(builder.input(0)), builder.optional_input(2), node.optional_input(3)
    value, order = 0 if given is None else as_bits(given), memory_order(x)
    amounts = pad_amounts(node.input(0).tensor, node.input(1).tensor, padded_axes and padded_axes.tensor)
    assert amounts is not None
    x, y = x.transposed(*order), builder.destination().transposed(*order).viewed(as_bits)
    margins: dict[int, Dim] = {}
    for place, (before, after) in enumerate(amounts[axis] for axis in order):
        if (before, after) != (0, 0):
            first = dims.minimum(dims.maximum(-before, 0), x.shape[place])
            x = x.sliced(place, first, dims.maximum(x.shape[place] - first + dims.minimum(after, 0), 0))
            margins[place] = dims.minimum(dims.maximum(before, 0), y.shape[place])
    (x, *tensors), axes = coalesce_around([x, *y.tensors], margins)
    builder.launch(pad.launch(x, y.over(tensors), tuple(map(margins.get, axes)), node.attributes["mode"], value))
    builder.describe(f"{node.attributes['mode']} padding")


CANDIDATES = Candidate("concatenation", (ops.Concat,), _offer_concatenation), _tile, _pad
