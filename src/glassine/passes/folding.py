"""Constant folding: compute now what would be the same in every run."""

from __future__ import annotations

import numpy as np

from glassine import dims, ir
from glassine.dtypes import TensorType, boolean, f32, f64, i32, i64
from glassine.errors import GlassineError
from glassine.ir import Constant, Node, Value
from glassine.ir.op import registered
from glassine.ops import Cast, ConstantOfShape, Div, Expand, Pow, Sub, Where
from glassine.passes.movement import same_shape
from glassine.rewrite import rule

MAX_BYTES = 1 << 30
"""No fold allocates more than this. The inferred types are checked before anything is computed."""

MAX_GROWTH = 1 << 18
"""`fold_constants` adds at most this many bytes to the weights with any one fold."""

_MAX_GROWTH_IN_MEMORY = 1 << 23

_FILLABLE = (f32, f64, i32, i64, boolean)  # in every opset

_Folded = tuple[np.ndarray | None, ...] | str | None


@rule()
def fold_constants(node: Node) -> _Folded:
    """Replace a node with its results, unless that makes the model much larger."""
    return _fold(node, MAX_GROWTH)


@rule()
def expand_constants(node: Node) -> _Folded:
    """Replace a node with its results even if they are larger than its inputs, as is worth doing before a run."""
    return _fold(node, MAX_BYTES)


@rule()
def precompute_constants(node: Node) -> _Folded:
    """Compute once what every run would, such as projected position tables, even if no file should hold it.

    Broadcasts stay, since they cost nothing, and so do Casts, which keep weights narrow. A result may be as large
    as its operands, for which a run would need room anyway.
    """
    if node.op in (Cast, ConstantOfShape, Expand) or node.op.domain:
        return None
    if not node.inputs or any(value is not None and value.producer.op is not Constant for value in node.inputs):
        return None
    read = sum(_bytes(value.tensor, 0) for value in node.inputs if value is not None and value.has_shape)
    return _fold(node, max(_MAX_GROWTH_IN_MEMORY, read))


@rule(*(op for op in registered() if op.has("elementwise") and op.is_pure and not op.domain), reach=1)
def fold_fills(node: Node) -> Value | None:
    """To an elementwise operator, a tensor filled with one number is that number."""
    numbers = {x: _filling(x) for x in node.inputs if x is not None and x.producer.op is ConstantOfShape}
    if not numbers or not node.output.has_shape:
        return None
    others = [x for x in node.inputs if x is not None and x not in numbers]
    broadcasts_each_way = node.op.has("commutative") or node.op in (Sub, Div, Pow, Where)
    if broadcasts_each_way and any(same_shape(x, node.output) for x in others):
        return node.op(*(x and numbers.get(x, x) for x in node.inputs), **node.attributes)
    fill = next(iter(numbers))
    if len(numbers) > 1 or not same_shape(fill, node.output) or node.output.dtype not in _FILLABLE:
        return None
    if not all(x.constant is not None and not x.rank for x in others):
        return None
    try:
        (number,) = ir.evaluate(node, [x and numbers.get(x, x.constant) for x in node.inputs])
    except GlassineError:
        return None
    return ConstantOfShape(*fill.producer.inputs, value=number.reshape(1))


def _filling(x: Value) -> np.ndarray:
    number = x.producer.attributes["value"]
    return np.zeros((), x.dtype.numpy) if number is None else number.reshape(())


def _fold(node: Node, max_growth: int) -> _Folded:
    # A folded DequantizeLinear would hide from every runtime that the weights are integers.
    if not node.inputs or not node.op.is_pure or node.op.name == "DequantizeLinear":
        return None
    known = tuple(value.constant for value in node.outputs)
    if all(array is not None for array in known):
        return known if not node.regions else None
    if any(value is not None and value.producer.op is not Constant for value in node.inputs) or node.regions:
        return None
    if not all(value.has_shape for value in node.outputs):
        return "the size of its result is not known beforehand"
    operands = [value for value in dict.fromkeys(node.inputs) if value is not None]
    # A size that depends on data, as NonZero's does, counts some of the elements of the inputs.
    elements = sum(dims.estimate(value.tensor.size) for value in operands)
    needed = sum(_bytes(value.tensor, elements) for value in node.outputs)
    freed = sum(_bytes(x.tensor, 0) for x in operands if not x.exports and all(user is node for user, _ in x.uses))
    if needed > MAX_BYTES or needed - freed > max_growth:
        return f"its result would take {needed:,} bytes"
    try:
        results = ir.evaluate(node, [value and value.constant for value in node.inputs])
    except GlassineError as error:
        return f"it fails, and will again if it ever runs: {error}"
    return tuple(np.asarray(result, order="C") for result in results)


def _bytes(tensor: TensorType, most: int) -> int:
    return dims.estimate(tensor.size, most) * tensor.dtype.itemsize
