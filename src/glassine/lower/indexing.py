"""Gathers and scatters. The three forms of each differ only in how their operands are viewed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Shape
from glassine.dtypes import boolean
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise import as_bits, copy, memory_order
from glassine.kernels.indexing import Lookup, gather, scatter
from glassine.kernels.reduce import COMBINE
from glassine.lower.builder import Builder
from glassine.lower.table import lowering, not_computable, not_movable
from glassine.ops.common import replaced

Addressing = tuple[Tensor, list[Lookup]]
"""The data and its lookups, viewed in the shape of what is gathered."""


def _lookup(x: Tensor, axis: int, indices: Tensor, shape: Shape, first: int = 0) -> Lookup:
    """Look up `axis` of `x` by `indices`, whose axes are those of `shape` from `first` on."""
    strides = (*[0] * first, *indices.strides, *[0] * (len(shape) - first - indices.rank))
    return Lookup(replace(indices, shape=shape, strides=strides), axis, x.shape[axis], x.strides[axis])


def _by_slices(x: Tensor, indices: Tensor, shape: Shape, axis: int) -> Addressing:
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


def _fixed_index(node: Node) -> Any:
    """Return the one index of a Gather, counted from the front, if it is sure to be in range."""
    x, indices = node.inputs
    assert x is not None and indices is not None
    if indices.constant is None or indices.constant.size != 1:
        return None
    index, size = indices.constant.item(), x.shape[node.attributes["axis"]]
    return (index + size if index < 0 else index) if dims.is_at_most(max(index + 1, -index), size) else None


@lowering(ops.Gather, unless=(not_movable, lambda node: "its index may vary" if _fixed_index(node) is None else None))
def _pick(node: Node, builder: Builder) -> None:
    x = builder.read(node.inputs[0])
    axis, shape = node.attributes["axis"] % x.rank, node.output.shape
    strides = replaced(x.strides, axis, *[0] * (len(shape) - x.rank + 1))
    builder.alias(node.output, replace(x.sliced(axis, _fixed_index(node), 1), shape=shape, strides=strides))


@lowering(ops.Gather, ops.GatherElements, ops.GatherND, unless=(not_movable,), fuses=True)
def _gather(node: Node, builder: Builder) -> None:
    x, indices = map(builder.read, node.inputs)
    shape = node.output.shape
    if node.op is ops.GatherND:
        _launch_gather(*_by_tuples(x, indices, shape, node.attributes["batch_dims"]), range(len(shape)), builder)
    elif node.op is ops.GatherElements:
        _launch_gather(
            *_by_elements(x, indices, shape, node.attributes["axis"] % x.rank), memory_order(indices), builder
        )
    else:
        gather_slices(x, indices, node.attributes["axis"] % x.rank, builder)


def gather_slices(x: Tensor, indices: Tensor, axis: int, builder: Builder) -> None:
    """Write the slices of `x` at `indices` as the step's result, in the memory order of `x`."""
    grown = indices.rank - 1
    runs = (range(a + grown * (a > axis), a + grown * (a >= axis) + 1) for a in memory_order(x))
    source, lookups = _by_slices(x, indices, replaced(x.shape, axis, *indices.shape), axis)
    _launch_gather(source, lookups, [a for run in runs for a in run], builder)


def _launch_gather(source: Tensor, lookups: Sequence[Lookup], order: Sequence[int], builder: Builder) -> None:
    y = builder.destination(order)
    (source, *tensors), found = _arranged([source, *y.tensors], lookups, order)
    builder.launch(gather.launch(source, found, y.over(tensors)), "gather")


def _unusual_reduction(node: Node) -> str | None:
    how = node.attributes["reduction"]
    if how == "none":
        return None
    if how not in COMBINE or node.output.dtype is boolean:
        return f'it has no kernel for the reduction "{how}" of {node.output.dtype}'
    return not_computable(node)


@lowering(ops.ScatterElements, ops.ScatterND, unless=(not_movable, _unusual_reduction))
def _scatter(node: Node, builder: Builder) -> None:
    x, indices, updates = map(builder.read, node.inputs)
    y = builder.write(node.output, memory_order(x))
    builder.launch(copy(x, y))
    if node.op is ops.ScatterND:
        y, lookups = _by_tuples(y, indices, updates.shape, 0)
    else:
        y, lookups = _by_elements(y, indices, updates.shape, node.attributes["axis"] % x.rank)
    (updates, y), found = _arranged([updates, y], lookups, range(updates.rank))
    builder.launch(scatter.launch(updates, found, y, node.attributes["reduction"]), "copy, then scatter")
