"""Operators that find elements by their values."""

from __future__ import annotations

from dataclasses import replace

from glassine import ops
from glassine.dtypes import i64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise import memory_order
from glassine.kernels.search import count_nonzero, locate, nonzero, top
from glassine.kernels.traversal import Fibres
from glassine.lower.builder import Builder
from glassine.lower.indexing import gather_slices
from glassine.lower.measure import bind
from glassine.lower.reduce import kept_only, reduced_destination
from glassine.lower.table import data_dependent, lowering, not_computable, not_movable


@lowering(ops.ArgMax, ops.ArgMin, unless=(not_computable,), fuses=True)
def _locate(node: Node, builder: Builder) -> None:
    x = builder.read(node.inputs[0])
    axes = [node.attributes["axis"] % x.rank]
    y = reduced_destination(x, axes, node.attributes["keepdims"], builder)
    fibres, (x, *tensors) = Fibres.arrange([x, *y.tensors], axes)
    y = y.over([kept_only(tensor, fibres) for tensor in tensors])
    how, last = "max" if node.op is ops.ArgMax else "min", bool(node.attributes["select_last_index"])
    builder.launch(locate.launch(x, y, fibres, how, last), f"index of the {how}imum", x.size)


@lowering(ops.TopK, unless=(not_computable, data_dependent))
def _top(node: Node, builder: Builder) -> None:
    x = builder.read(node.inputs[0])
    axis = node.attributes["axis"] % x.rank
    order = (*(other for other in memory_order(x) if other != axis), axis)
    results = [builder.write(value) for value in node.outputs]
    results += [builder.temporary(i64, *results[0].shape) for _ in range(2 - len(results))]
    x, values, indices = (tensor.transposed(*order) for tensor in (x, *results))
    builder.launch(top.launch(x, values, indices, bool(node.attributes["largest"])), "heap selection", x.size)


def _count(x: Tensor, node: Node, builder: Builder) -> None:
    """Make the number of elements of `x` that are not zero known, as the node's one data-dependent size."""
    count = builder.stash(i64, 1)
    (x,) = coalesce([x.transposed(*memory_order(x))])
    builder.launch(count_nonzero.launch(x, count), "count")
    bind(node.symbols, count, builder)


@lowering(ops.NonZero, unless=(not_computable,))
def _nonzero(node: Node, builder: Builder) -> None:
    x = builder.read(node.inputs[0])
    _count(x, node, builder)
    builder.launch(nonzero.launch(x, builder.write(node.output)), "positions")


@lowering(ops.Compress, unless=(not_movable,), fuses=True)
def _compress(node: Node, builder: Builder) -> None:
    axis = node.attributes["axis"]
    x, condition = (builder.ordered if axis is None else builder.read)(node.inputs[0]), builder.read(node.inputs[1])
    if axis is None:
        x, axis = replace(x, shape=(x.size,), strides=(1,)), 0
    _count(condition, node, builder)
    indices = builder.temporary(i64, 1, node.output.shape[axis])
    builder.launch(nonzero.launch(condition, indices))
    gather_slices(x, indices[0], axis % x.rank, builder)
