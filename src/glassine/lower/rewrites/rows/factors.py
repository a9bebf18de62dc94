"""Follow one axis, such as the positions of a sequence, through the operators that treat its rows separately."""

from __future__ import annotations

from dataclasses import dataclass, replace

from glassine import dims, ops
from glassine.dims import Dim, Shape
from glassine.ir import Node, Value
from glassine.lower.operators import ByteMatMul, Kept, QuantizeRows
from glassine.ops.common import replaced
from glassine.ops.nn.microsoft_quantized import MatMulNBits
from glassine.ops.shapes import permutation
from glassine.passes.attention import FusedAttention

RESHAPES = (ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze)
NORMALIZATIONS = (ops.LayerNormalization, ops.RMSNormalization)
WORTH_SKIPPING = (ops.MatMul, ByteMatMul, MatMulNBits, FusedAttention, *NORMALIZATIONS)
"""Ahead of the first of these, selecting rows would cost more than it saves."""

_ALONG_ONE_AXIS = (ops.Concat, ops.Split, ops.Softmax, ops.LogSoftmax, ops.LpNormalization)
_REDUCTIONS = (ops.ReduceMean, ops.ReduceSum, ops.ReduceSumSquare, ops.ReduceL2, ops.ReduceMax, ops.ReduceMin)


@dataclass(frozen=True)
class Factor:
    """An axis, or the part of one that a reshape merged into it: the axis is `[outer, size, whatever is left]`."""

    axis: int
    size: Dim
    outer: Dim = 1

    def inner(self, shape: Shape) -> Dim:
        """Return what is left of the axis."""
        return dims.floordiv(shape[self.axis], self.outer * self.size)

    def resized(self, shape: Shape, size: Dim) -> Shape:
        """Return `shape` with another size for this factor."""
        return replaced(shape, self.axis, self.outer * size * self.inner(shape))


def in_operands(node: Node, factor: Factor) -> dict[int, Factor] | None:
    """Find a factor of the results in the inputs that vary along it, by port. `None` if `node` mixes its rows."""
    if not all(x.has_shape for x in (*node.inputs, *node.outputs) if x is not None):
        return None
    if not node.inputs or node.control_predecessors or node.control_successors or node.symbols or not node.op.is_pure:
        return None
    if node.op in RESHAPES:
        found = _after_reshape(factor, node.output.shape, node.input(0).shape)
        return {0: found} if found else None
    axes = _operand_axes(node, factor.axis)
    sizes = {port: node.input(port).shape[axis] for port, axis in axes.items() if axis >= 0}
    varying = {port: size for port, size in sizes.items() if size != 1}
    if set(varying.values()) != {node.output.shape[factor.axis]}:
        return None
    return {port: replace(factor, axis=axes[port]) for port in varying}


def in_result(node: Node, port: int, factor: Factor) -> Factor | None:
    """Find a factor of one input in the results. `None` if `node` mixes its rows."""
    if not node.outputs or not node.output.has_shape:
        return None
    guesses: list[Factor | None] = [replace(factor, axis=axis) for axis in range(node.output.rank)]
    if node.op in RESHAPES:
        guesses = [_after_reshape(factor, node.input(0).shape, node.output.shape)]
    return next((guess for guess in guesses if guess and (in_operands(node, guess) or {}).get(port) == factor), None)


def _operand_axes(node: Node, axis: int) -> dict[int, int]:
    """Map ports to the axis that becomes `axis`, which is negative if they lack it. Empty if rows are mixed."""
    x, rank, attributes = node.input(0), node.output.rank, node.attributes
    aligned = {port: axis - rank + value.rank for port, value in enumerate(node.inputs) if value is not None}
    if node.op.has("elementwise") or node.op in (ops.Identity, Kept):
        return aligned
    if node.op is ops.Expand:
        return {0: aligned[0]}
    if node.op is ops.Transpose:
        return {0: permutation(attributes["perm"], rank)[axis]}
    if node.op in (ops.MatMul, ByteMatMul) and min(x.rank, node.input(1).rank) > 1 and axis < rank - 1:
        return aligned if axis < rank - 2 else {0: aligned[0]}
    if node.op in (MatMulNBits, QuantizeRows) and axis < rank - 1:
        return {0: axis}
    if node.op is FusedAttention and axis == rank - 2:
        return {port: found for port, found in aligned.items() if port not in (1, 2)}
    if node.op in NORMALIZATIONS and axis < attributes["axis"] % rank:
        return aligned
    if node.op in _ALONG_ONE_AXIS and axis != attributes["axis"] % rank:
        return aligned if node.op is ops.Concat else {0: axis}
    if node.op is ops.Slice and (cut := listed_axes(node, 3)) and axis not in cut:
        return {0: axis}
    if node.op in _REDUCTIONS and (reduced := listed_axes(node, 1)):
        left = [each for each in range(x.rank) if attributes["keepdims"] or each not in reduced]
        return {} if left[axis] in reduced else {0: left[axis]}
    if node.op is ops.Gather:
        first, count = attributes["axis"] % x.rank, node.input(1).rank
        return {} if first <= axis < first + count else {0: axis if axis < first else axis - count + 1}
    return {}


def listed_axes(node: Node, port: int) -> list[int]:
    """Return the axes of the first input that a constant input names, or none if there is no such constant."""
    axes: Value | None = node.optional_input(port)
    return [] if axes is None or axes.constant is None else (axes.array.ravel() % node.input(0).rank).tolist()


def _after_reshape(factor: Factor, old: Shape, new: Shape) -> Factor | None:
    before = dims.prod(old[: factor.axis]) * factor.outer
    for axis, size in enumerate(new):
        outer = _quotient(before, dims.prod(new[:axis]))
        if outer is not None and _quotient(size, outer * factor.size) is not None:
            return Factor(axis, factor.size, outer)
    return None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Return a / b, if b is sure to divide a."""
    return quotient if b != 0 and (quotient := dims.floordiv(a, b)) * b == a else None
