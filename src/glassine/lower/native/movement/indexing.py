"""Gathers and scatters. The three forms of each differ only in how their operands are viewed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from glassine import ops
from glassine.dims import Shape
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.movement.copy import as_bits, copy
from glassine.kernels.movement.indexing import Lookup, gather, scatter
from glassine.kernels.reduction.reduce import COMBINE
from glassine.kernels.traversal import memory_order
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, like_input
from glassine.lower.layout import Operands
from glassine.lower.obstacles import not_computable, not_movable
from glassine.ops.common import replaced

Addressing = tuple[Tensor, list[Lookup]]
"""The data and its lookups, viewed in the shape of what is gathered."""


def _lookup(x: Tensor, axis: int, indices: Tensor, shape: Shape, first: int = 0) -> Lookup:
    """Look up `axis` of `x` by `indices`, whose axes are those of `shape` from `first` on."""
    strides = (*[0] * first, *indices.strides, *[0] * (len(shape) - first - indices.rank))
    return Lookup(replace(indices, shape=shape, strides=strides), axis, x.shape[axis], x.strides[axis])


def by_slices(x: Tensor, indices: Tensor, shape: Shape, axis: int) -> Addressing:
    """Address whole slices of `x` along `axis`."""
    view = replace(x, shape=shape, strides=replaced(x.strides, axis, *[0] * indices.rank))
    return view, [_lookup(x, axis, indices, shape, axis)]


def _by_elements(x: Tensor, indices: Tensor, shape: Shape, axis: int) -> Addressing:
    return replace(x, shape=shape, strides=replaced(x.strides, axis, 0)), [_lookup(x, axis, indices, shape)]


def _by_tuples(x: Tensor, indices: Tensor, shape: Shape, batch: int) -> Addressing:
    listed = indices.rank - 1
    length = x.rank - batch - (len(shape) - listed)
    view = replace(x, shape=shape, strides=(*x.strides[:batch], *[0] * (listed - batch), *x.strides[batch + length :]))
    columns = indices.transposed(listed, *range(listed))
    column = replace(columns, shape=columns.shape[1:], strides=columns.strides[1:])
    offsets = (columns.offset + i * columns.strides[0] for i in range(length))
    return view, [_lookup(x, batch + i, replace(column, offset=at), shape) for i, at in enumerate(offsets)]


def _arranged(
    tensors: Sequence[Tensor], lookups: Sequence[Lookup], order: Sequence[int]
) -> tuple[list[Tensor], tuple[Lookup, ...]]:
    """Put the axes of all operands in `order`, and merge those that can be."""
    views = coalesce([as_bits(x).transposed(*order) for x in (*tensors, *(lookup.indices for lookup in lookups))])
    return views[: len(tensors)], tuple(replace(old, indices=new) for old, new in zip(lookups, views[len(tensors) :]))


def order_of_slices(x: Tensor, axis: int, rank: int) -> Order:
    """Return the memory order of `x`, once indices of this rank stand in the place of `axis`."""
    grown = rank - 1
    return [new for a in memory_order(x) for new in range(a + grown * (a > axis), a + grown * (a >= axis) + 1)]


def _gathered_order(node: Node, operands: Operands) -> Order:
    x, indices = operands.input(0), operands.input(1)
    if node.op is ops.Gather:
        return order_of_slices(x, node.attributes["axis"] % x.rank, indices.rank)
    return memory_order(indices) if node.op is ops.GatherElements else range(node.output.rank)


@candidate(
    "gather", ops.Gather, ops.GatherElements, ops.GatherND, unless=(not_movable,), takes_epilogue=True,
    writes=_gathered_order,
)  # fmt: skip
def _gather(node: Node, builder: Builder) -> None:
    x, indices, shape = builder.input(0), builder.input(1), node.output.shape
    if node.op is ops.GatherND:
        addressing = _by_tuples(x, indices, shape, node.attributes["batch_dims"])
    else:
        addressing = (by_slices if node.op is ops.Gather else _by_elements)(
            x, indices, shape, node.attributes["axis"] % x.rank
        )
    launch_gather(addressing, _gathered_order(node, builder), builder)


def launch_gather(addressing: Addressing, order: Order, builder: Builder) -> None:
    """Write what `addressing` picks as the step's result, which lies in `order`."""
    (source, lookups), y = addressing, builder.destination()
    (source, *tensors), found = _arranged([source, *y.tensors], lookups, order)
    builder.launch(gather.launch(source, found, y.over(tensors)))


def _unusual_reduction(node: Node) -> str | None:
    how = node.attributes["reduction"]
    if how == "none":
        return None
    if how not in COMBINE:
        return f'it has no kernel for the reduction "{how}" of {node.output.dtype}'
    return not_computable(node)


@candidate(
    "copy, then scatter",
    ops.ScatterElements,
    ops.ScatterND,
    unless=(not_movable, _unusual_reduction),
    writes=like_input,
)
def _scatter(node: Node, builder: Builder) -> None:
    (x, indices, updates), y = map(builder.input, range(3)), builder.output()
    builder.launch(copy(x, y))
    if node.op is ops.ScatterND:
        y, lookups = _by_tuples(y, indices, updates.shape, 0)
    else:
        y, lookups = _by_elements(y, indices, updates.shape, node.attributes["axis"] % x.rank)
    (updates, y), found = _arranged([updates, y], lookups, range(updates.rank))
    builder.launch(scatter.launch(updates, found, y, node.attributes["reduction"]))


CANDIDATES = _gather, _scatter
