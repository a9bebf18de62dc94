"""Operators that only change how memory is read, and so need no step."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim
from glassine.dtypes import boolean
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.lower.candidate import Order, dense, view
from glassine.lower.layout import Operands
from glassine.lower.obstacles import data_dependent, not_movable
from glassine.lower.operators import Kept
from glassine.ops.common import replaced
from glassine.ops.movement import slice_ranges
from glassine.ops.shapes import permutation

_OBSTACLES = (not_movable, data_dependent)
_RESHAPES = (ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Identity, ops.StopGradient, Kept)


def _dense_unless_viewable(node: Node, operands: Operands) -> Mapping[int, Order]:
    return dense(0)(node, operands) if operands.input(0).reshaped(*node.output.shape) is None else {}


@view(*_RESHAPES, unless=_OBSTACLES, reads=_dense_unless_viewable)
def _reshape(node: Node, operands: Operands) -> Sequence[Tensor]:
    return [operands.input(0).viewed_as(*node.output.shape)]


@view(ops.Transpose, unless=_OBSTACLES)
def _transpose(node: Node, operands: Operands) -> Sequence[Tensor]:
    return [operands.input(0).transposed(*permutation(node.attributes["perm"], node.output.rank))]


@view(ops.Expand, unless=_OBSTACLES)
def _expand(node: Node, operands: Operands) -> Sequence[Tensor]:
    return [operands.broadcast(0, node.output.shape)]


@view(ops.ConstantOfShape, unless=_OBSTACLES)
def _constant_of_shape(node: Node, operands: Operands) -> Sequence[Tensor]:
    value = node.attributes["value"]
    element = np.zeros((), node.output.dtype.numpy) if value is None else value.reshape(())
    return [operands.constant(element).expanded(node.output.shape)]


def _ranges(node: Node) -> Any:
    x, starts, ends = (node.input(port).tensor for port in range(3))
    return slice_ranges(x, starts, ends, *(value and value.tensor for value in node.inputs[3:]))


def _unknown_bounds(node: Node) -> str | None:
    return None if _ranges(node) is not None else "its bounds depend on data"


@view(ops.Slice, unless=(*_OBSTACLES, _unknown_bounds))
def _slice(node: Node, operands: Operands) -> Sequence[Tensor]:
    x = operands.input(0)
    for axis, ((start, step, _), count) in enumerate(zip(_ranges(node), node.output.shape)):
        x = x.sliced(axis, start, count, 1 if count == 1 else step)
    return [x]


@view(ops.Split, unless=_OBSTACLES)
def _split(node: Node, operands: Operands) -> Sequence[Tensor]:
    x, axis = operands.input(0), node.attributes["axis"] % node.output.rank
    sizes = [part.shape[axis] for part in node.outputs]
    return [x.sliced(axis, start, size) for start, size in zip(itertools.accumulate([0, *sizes]), sizes)]


def _fixed_index(node: Node) -> Dim | None:
    """Return the one index of a Gather, counted from the front, if it is sure to be in range."""
    indices, size = node.input(1).constant, node.input(0).shape[node.attributes["axis"]]
    if indices is None or indices.size != 1:
        return None
    index = indices.item()
    return (index + size if index < 0 else index) if dims.is_at_most(max(index + 1, -index), size) else None


@view(ops.Gather, unless=(not_movable, lambda node: "its index may vary" if _fixed_index(node) is None else None))
def _pick(node: Node, operands: Operands) -> Sequence[Tensor]:
    x = operands.input(0)
    axis, shape = node.attributes["axis"] % x.rank, node.output.shape
    strides = replaced(x.strides, axis, *[0] * (len(shape) - x.rank + 1))
    return [replace(x.sliced(axis, _fixed_index(node), 1), shape=shape, strides=strides)]


def _to_boolean(node: Node) -> str | None:
    return "not every byte is a boolean" if node.output.dtype is boolean else None


@view(ops.BitCast, unless=(not_movable, _to_boolean))
def _reinterpret(node: Node, operands: Operands) -> Sequence[Tensor]:
    return [replace(operands.input(0), dtype=node.output.dtype)]


CANDIDATES = _reshape, _transpose, _expand, _constant_of_shape, _slice, _split, _pick, _reinterpret
