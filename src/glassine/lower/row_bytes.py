"""Give the six operators that quantise a tensor row by row one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import TensorType, f32, u8
from glassine.ir import Node, Value, op
from glassine.ir.op import INTERNAL
from glassine.kernels.row_bytes import quantize_rows
from glassine.lower.builder import Builder
from glassine.lower.prepare import CPU_RULES
from glassine.lower.table import lowering
from glassine.rewrite import rule

_MIDDLE = 128


@op(domain=INTERNAL, dtypes={"x": (f32,)})
def QuantizeRows(x: TensorType, *, factor: float, least: float) -> tuple[TensorType, TensorType]:
    """Give round(x / step) + 128 and the step, which is factor * max |x| + least for each row."""
    return TensorType(u8, x.shape), TensorType(f32, (*x.shape[:-1], 1))


@QuantizeRows.reference
def _(x: np.ndarray, *, factor: float, least: float) -> tuple[np.ndarray, np.ndarray]:
    step = np.abs(x).max(-1, keepdims=True) * factor + least
    return np.fmin(np.fmax(np.rint(x * (1 / step)) + _MIDDLE, 0), 255).astype(np.uint8), step


@lowering(QuantizeRows)
def _quantize_rows(node: Node, builder: Builder) -> None:
    x, y, steps = builder.ordered(node.inputs[0]), *map(builder.write, node.outputs)
    rows = dims.prod(x.shape[:-1])
    views: Any = x.reshaped(rows, x.shape[-1]), y.reshaped(rows, x.shape[-1]), steps.reshaped(rows)
    builder.launch(quantize_rows.launch(*views, zero=_MIDDLE, **node.attributes), "quantisation by rows", 4 * x.size)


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
    return step.producer.outputs[0] if is_ours and (one, zero, root.output.dtype) == (1, _MIDDLE, u8) else None


CPU_RULES.extend([find_row_steps, take_row_bytes])
