"""Operators that find elements by their values."""

from __future__ import annotations

from collections.abc import Mapping

from glassine import dims, ops
from glassine.dtypes import i64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.movement.copy import copy
from glassine.kernels.movement.indexing import gather
from glassine.kernels.reduction.search import count_nonzero, group_slices, locate, nonzero, top, top_by_sorting
from glassine.kernels.traversal import LARGE, Fibres, memory_order
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, dense
from glassine.lower.layout import Operands
from glassine.lower.native.movement.indexing import by_slices, launch_gather, order_of_slices
from glassine.lower.native.reduction.reduce import kept_only, reduced_destination, reduced_order
from glassine.lower.obstacles import data_dependent, not_computable, not_movable

_HEAP_MOST, _HEAP_RATIO = 4, 500
"""A heap selects up to this many elements, or one in this many, faster than a sort. Timed on rows of 64 to 10⁶."""


def _axis(node: Node) -> int:
    return int(node.attributes["axis"] % node.input(0).rank)


def _located_order(node: Node, operands: Operands) -> Order:
    return reduced_order(operands.input(0), [_axis(node)], node.attributes["keepdims"])


@candidate("search", ops.ArgMax, ops.ArgMin, unless=(not_computable,), takes_epilogue=True, writes=_located_order)
def _locate(node: Node, builder: Builder) -> None:
    x, axes = builder.input(0), [_axis(node)]
    y = reduced_destination(x, axes, node.attributes["keepdims"], builder)
    fibres, (x, *tensors) = Fibres.arrange([x, *y.tensors], axes)
    y = y.over([kept_only(tensor, fibres) for tensor in tensors])
    how, last = "max" if node.op is ops.ArgMax else "min", bool(node.attributes["select_last_index"])
    builder.launch(locate.launch(x, y, fibres, how, last), x.size)
    builder.describe(f"index of the {how}imum")


@candidate("heap selection", ops.TopK, unless=(not_computable, data_dependent))
def _top(node: Node, builder: Builder) -> None:
    x, axis, values = builder.input(0), _axis(node), builder.output()
    order = (*(other for other in memory_order(x) if other != axis), axis)
    indices = builder.output(1) if node.outputs[1:] else builder.temporary(i64, *values.shape)
    x, values, indices = (tensor.transposed(*order) for tensor in (x, values, indices))
    k, width = (dims.estimate(tensor.shape[-1], LARGE) for tensor in (values, x))
    sorts = k > max(_HEAP_MOST, width // _HEAP_RATIO)
    select = top_by_sorting if sorts else top
    builder.launch(select.launch(x, values, indices, bool(node.attributes["largest"])), x.size)
    builder.describe("threshold and sort" if sorts else "heap selection")


@candidate("radix sort", ops.Unique, unless=(not_computable,), reads=dense(0))
def _unique(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    x, axis = (x.viewed_as(x.size), 0) if node.attributes["axis"] is None else (x, _axis(node))
    slices = x.viewed_as(dims.prod(x.shape[:axis]), x.shape[axis], dims.prod(x.shape[axis + 1 :]))
    groups, firsts, sizes = (builder.stash(i64, x.shape[axis]) for _ in range(3))
    count = builder.stash(i64, 1)
    builder.launch(group_slices.launch(slices, groups, firsts, sizes, count, bool(node.attributes["sorted"])))
    builder.bind(node.symbols, count, "radix sort")
    builder.reread(groups, firsts, sizes)
    y = builder.output()
    firsts, sizes = (each.sliced(0, 0, y.shape[axis]) for each in (firsts, sizes))
    source, lookups = by_slices(x, firsts, y.shape, axis)
    builder.launch(gather.launch(source, tuple(lookups), Destination(y)))
    for port, result in enumerate((firsts, groups, sizes)[: len(node.outputs) - 1], 1):
        builder.launch(copy(result, builder.output(port)))
    builder.describe("gather")


def _count(x: Tensor, node: Node, builder: Builder) -> None:
    """Make the number of elements of `x` that are not zero known, as the node's one data-dependent size."""
    count = builder.stash(i64, 1)
    (x,) = coalesce([x.transposed(*memory_order(x))])
    builder.launch(count_nonzero.launch(x, count))
    builder.bind(node.symbols, count, "count")


@candidate("positions", ops.NonZero, unless=(not_computable,))
def _nonzero(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    _count(x, node, builder)
    builder.launch(nonzero.launch(x, builder.output()))


def _dense_if_flattened(node: Node, operands: Operands) -> Mapping[int, Order]:
    return dense(0)(node, operands) if node.attributes["axis"] is None else {}


def _compressed_order(node: Node, operands: Operands) -> Order:
    return [0] if node.attributes["axis"] is None else order_of_slices(operands.input(0), _axis(node), 1)


@candidate(
    "gather", ops.Compress, unless=(not_movable,), takes_epilogue=True, reads=_dense_if_flattened,
    writes=_compressed_order,
)  # fmt: skip
def _compress(node: Node, builder: Builder) -> None:
    x, condition = builder.input(0), builder.input(1)
    x, axis = (x.viewed_as(x.size), 0) if node.attributes["axis"] is None else (x, _axis(node))
    _count(condition, node, builder)
    indices = builder.temporary(i64, 1, node.output.shape[axis])
    builder.launch(nonzero.launch(condition, indices))
    launch_gather(by_slices(x, indices[0], node.output.shape, axis), _compressed_order(node, builder), builder)


CANDIDATES = _locate, _top, _unique, _nonzero, _compress
