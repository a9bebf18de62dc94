"""Operators that only change how memory is read, and so need no step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glassine import ops
from glassine.ir import Node
from glassine.jit.tensor import dense_strides
from glassine.lower.builder import Builder
from glassine.lower.table import data_dependent, lowering, not_movable
from glassine.ops.movement import slice_ranges
from glassine.ops.shapes import permutation

_OBSTACLES = (not_movable, data_dependent)


@lowering(ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Identity, ops.StopGradient, unless=_OBSTACLES)
def _reshape(node: Node, builder: Builder) -> None:
    shape = node.output.shape
    if builder.peek(node.inputs[0]).reshaped(*shape) is None:
        view = replace(builder.ordered(node.inputs[0]), shape=shape, strides=dense_strides(shape))
    else:
        view = builder.read(node.inputs[0]).reshaped(*shape)  # type: ignore[assignment]
    builder.alias(node.output, view)


@lowering(ops.Transpose, unless=_OBSTACLES)
def _transpose(node: Node, builder: Builder) -> None:
    x = builder.read(node.inputs[0])
    builder.alias(node.output, x.transposed(*permutation(node.attributes["perm"], x.rank)))


@lowering(ops.Expand, unless=_OBSTACLES)
def _expand(node: Node, builder: Builder) -> None:
    builder.alias(node.output, builder.broadcast(node.inputs[0], node.output.shape))


@lowering(ops.ConstantOfShape, unless=_OBSTACLES)
def _constant_of_shape(node: Node, builder: Builder) -> None:
    value = node.attributes["value"]
    element = node.output.dtype.numpy.type(0) if value is None else value.reshape(())
    builder.alias(node.output, builder.constant(element).expanded(node.output.shape))


def _unknown_bounds(node: Node) -> str | None:
    return None if _ranges(node) is not None else "its bounds depend on data"


def _ranges(node: Node) -> Any:
    return slice_ranges(*(value and value.type for value in node.inputs))  # type: ignore[arg-type]


@lowering(ops.Slice, unless=(*_OBSTACLES, _unknown_bounds))
def _slice(node: Node, builder: Builder) -> None:
    view = builder.read(node.inputs[0])
    for axis, ((start, step, _), count) in enumerate(zip(_ranges(node), node.output.shape)):
        view = view.sliced(axis, start, count, 1 if count == 1 else step)
    builder.alias(node.output, view)


@lowering(ops.Split, unless=_OBSTACLES)
def _split(node: Node, builder: Builder) -> None:
    x, start = builder.read(node.inputs[0]), 0
    axis = node.attributes["axis"] % x.rank
    for part in node.outputs:
        builder.alias(part, x.sliced(axis, start, part.shape[axis]))
        start += part.shape[axis]
