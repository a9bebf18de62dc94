"""Give the six operators that quantise a tensor row by row one kernel."""

from __future__ import annotations

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32, u8
from glassine.ir import Node, Value
from glassine.lower.operators import MIDDLE_BYTE, QuantizeRows
from glassine.rewrite import rule


@rule(lambda x, axes, factor, least: ops.ReduceMax(ops.Abs(x), axes, keepdims=1) * factor + least)
def find_row_steps(root: Node, x: Value, axes: np.ndarray, factor: float, least: float) -> Value | None:
    """The first half: the step of each row, if the rows are then multiplied by its reciprocal and quantised."""
    if not x.has_shape or x.dtype is not f32 or not x.rank or root.output.rank != x.rank:
        return None
    if axes.ravel().tolist() not in ([-1], [x.rank - 1]) or not dims.is_at_most(1, x.shape[-1]):
        return None
    readers = [root]
    for operator in (ops.Reciprocal, ops.Mul, ops.QuantizeLinear):
        readers = [user for node in readers for user in node.output.consumers if user.op is operator]
    return QuantizeRows(x, factor=factor, least=least)[1] if readers else None


@rule(lambda x, step, one, zero: ops.QuantizeLinear(x * ops.Reciprocal(step), one, zero))
def take_row_bytes(root: Node, x: Value, step: Value, one: float, zero: float) -> Value | None:
    """The second half: the node that found the steps has the bytes too."""
    is_ours = step.producer.op is QuantizeRows and step.producer.inputs[0] is x
    return step.producer.outputs[0] if is_ours and (one, zero, root.output.dtype) == (1, MIDDLE_BYTE, u8) else None


ROW_QUANTIZATION = find_row_steps + take_row_bytes
