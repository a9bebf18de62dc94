"""Constant folding: compute now what would be the same in every run."""

from __future__ import annotations

import numpy as np

from glassine import dims, ir
from glassine.dtypes import TensorType
from glassine.errors import GlassineError
from glassine.ir import Constant, Node
from glassine.rewrite import rule

MAX_BYTES = 1 << 30
"""No fold allocates more than this. The inferred types are checked before anything is computed."""

MAX_GROWTH = 1 << 18
"""`fold_constants` adds at most this many bytes to the weights with any one fold."""

_Folded = tuple[np.ndarray | None, ...] | str | None


@rule()
def fold_constants(node: Node) -> _Folded:
    """Replace a node with its results, unless that makes the model much larger."""
    return _fold(node, MAX_GROWTH)


@rule()
def expand_constants(node: Node) -> _Folded:
    """Replace a node with its results even if they are larger than its inputs, as is worth doing before a run."""
    return _fold(node, MAX_BYTES)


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
