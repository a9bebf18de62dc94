"""QuantizeLinear/DequantizeLinear graphs: move each DequantizeLinear downstream, so that the work is done on bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import ir, ops
from glassine.dtypes import f32, i8, u8
from glassine.ir import Node, Value
from glassine.lower.obstacles import extra_outputs, ports
from glassine.lower.operators import Kept
from glassine.lower.promise import Rounding
from glassine.lower.rewrites.integer import flipped
from glassine.ops.nn.quantization import is_per_tensor
from glassine.ops.nn.spelling import along, cast, constant, plus, scalar, times
from glassine.passes.folding import MAX_BYTES
from glassine.rewrite import RuleSet, Visit, rule
from glassine.rewrite.rules import Rule

_LONGEST_SUM = 2**31 // 255**2
"""How many products of byte differences int32 is sure to hold. A float product must not wrap, so it stays one."""


@dataclass(frozen=True)
class Quantized:
    """Bytes that stand for `(x - zero_point) * scale`, with parameters for each index of `axis`, or else scalars."""

    x: Value
    scale: Value
    zero_point: Value | None
    axis: int | None

    @staticmethod
    def behind(real: Value | None) -> Quantized | None:
        """Return what `real` is dequantised from, if it is float32 from bytes."""
        if real is None or real.producer.op is not ops.DequantizeLinear:
            return None
        node = real.producer
        x, scale, zero_point = _inputs(node, 3)
        if not all(value.has_shape for value in ports(node)) or node.attributes["block_size"]:
            return None
        if x.dtype not in (u8, i8) or scale.dtype is not f32 or real.dtype is not f32:
            return None
        if is_per_tensor(scale):
            return Quantized(x, scale, zero_point, None)
        axis = node.attributes["axis"]
        return Quantized(x, scale, zero_point, axis % x.rank) if -x.rank <= axis < x.rank else None

    @property
    def factor(self) -> Value:
        """The scale: a scalar or a vector."""
        return scalar(self.scale) if self.axis is None else self.scale

    def real(self, x: Value) -> Value:
        """Dequantise other bytes as these are."""
        return ops.DequantizeLinear(x, self.scale, self.zero_point, axis=self.axis or 0)


def _inputs(node: Node, count: int) -> Any:
    return (*node.inputs, *[None] * count)[:count]


def _transposed(x: Value) -> Value:
    """Transpose a matrix, at once if it is constant: one that is shared would be too large to fold."""
    return ops.Transpose(x, perm=(1, 0)) if x.constant is None else constant(x.constant.T, x)


def _is_short(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes) and int(np.prod(sizes)) <= _LONGEST_SUM


@rule(ops.Conv)
def convolve_quantized(node: Node) -> Value | str | None:
    """Convolve the bytes, and scale the sums."""
    image, weights, bias = _inputs(node, 3)
    x, w = Quantized.behind(image), Quantized.behind(weights)
    if x is None or w is None:
        return None
    if x.axis is not None or w.axis not in (None, 0) or not _is_short(*weights.shape[1:]):
        return "its scales vary within a sum, or its sums might overflow"
    sums = ops.ConvInteger(x.x, w.x, x.zero_point, w.zero_point, **node.attributes)
    factor = x.factor * w.factor
    y = cast(sums, f32) * (along(factor, 1, image.rank) if factor.rank else factor)
    return plus(y, bias and along(bias, 1, image.rank))


@rule(ops.MatMul, ops.Gemm)
def multiply_quantized(node: Node) -> Value | str | None:
    """Multiply the bytes, and scale the sums."""
    left, right, bias = _inputs(node, 3)
    a, b, attributes = Quantized.behind(left), Quantized.behind(right), node.attributes
    if a is None or b is None:
        return None
    depth = 1 if attributes.get("transB") else max(right.rank - 2, 0)
    by_column = b.axis is None or (b.axis != depth and b.axis >= right.rank - 2)
    if (
        a.axis is not None
        or not by_column
        or (isinstance(right.shape[depth], int) and not _is_short(right.shape[depth]))
    ):
        return "its scales vary within a sum, or its sums might overflow"
    x, w = (_transposed(q.x) if attributes.get(flag) else q.x for q, flag in ((a, "transA"), (b, "transB")))
    sums = ops.MatMulInteger(x, w, a.zero_point, b.zero_point)
    y = cast(sums, f32) * times(a.factor * b.factor, attributes.get("alpha", 1))
    return plus(y, times(bias, attributes["beta"]) if bias and attributes["beta"] else None)


@rule(ops.MaxPool, ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Slice, ops.Gather)
def move_bytes(node: Node) -> Value | None:
    """Pick among the bytes instead of among what they stand for. A positive scale keeps their order."""
    given = Quantized.behind(node.inputs[0])
    if given is None or extra_outputs(node) or node.symbols:
        return None
    if given.axis is not None:
        if node.op is not ops.Transpose:
            return None
        axis = ops.shapes.permutation(node.attributes["perm"], given.x.rank).index(given.axis)
        return ops.DequantizeLinear(node.op(given.x, **node.attributes), given.scale, given.zero_point, axis=axis)
    if node.op is ops.MaxPool and (given.scale.constant is None or not given.scale.constant > 0 or node.outputs[1:]):
        return None
    return given.real(node.op(given.x, *node.inputs[1:], **node.attributes))


@rule(ops.QuantizeLinear)
def cancel_quantization(node: Node) -> Value | None:
    """Quantising gives back the bytes that were dequantised with the same parameters."""
    real, scale, zero_point = _inputs(node, 3)
    given = Quantized.behind(real)
    if given is None or given.axis is not None or node.output.dtype not in (u8, i8) or node.attributes["precision"]:
        return None
    step = _number(given.scale)
    if step is None or step != _number(scale) or not 1e-30 < step < 1e30 or scale.dtype is not f32:
        return None
    zeros = [0 if zero is None else _number(zero) for zero in (given.zero_point, zero_point)]
    if zeros[0] is None or zeros[1] is None:
        return None
    if given.x.dtype is node.output.dtype:
        return given.x if zeros[0] == zeros[1] else None
    return flipped(given.x) if zeros[0] - zeros[1] == (128 if given.x.dtype is u8 else -128) else None


def _number(value: Value) -> Any:
    return value.constant.item() if value.constant is not None and value.constant.size == 1 else None


@rule(ops.Add, ops.Mul)
def keep_one_branch(node: Node) -> Value | None:
    """Where two layers meet, only one can take the meeting into its epilogue. Let the other store bytes, not sums."""
    a, b = map(Quantized.behind, node.inputs)
    if a is None or b is None or not all(value and value.has_one_use for value in (*node.inputs, a.x, b.x)):
        return None
    if any(x.producer.op is Kept or not x.producer.inputs for x in (a.x, b.x)):
        return None
    return node.op(node.inputs[0], b.real(Kept(b.x)))


@rule(ops.DequantizeLinear, reach=0)
def dequantize_unsigned(node: Node) -> Value | None:
    """Kernels want unsigned activations. If every reader takes them so, the signed ones are never stored."""
    given = Quantized.behind(node.output)
    if given is None or given.x.dtype is not i8 or given.x.constant is not None or given.axis is not None:
        return None
    zero = 0 if given.zero_point is None else _number(given.zero_point)
    if zero is None or all(user.op is ops.MatMul and index == 1 for user, index in node.output.uses):
        return None
    return ops.DequantizeLinear(flipped(given.x), given.factor, np.uint8(zero + 128))


class _ReadBytes:
    """Rewrites the readers of a DequantizeLinear. By their own turn it would have been spelled out in arithmetic."""

    __name__ = "read_bytes"
    roots = frozenset([ops.DequantizeLinear])

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules

    def __call__(self, node: Node, visit: Visit) -> None:
        for reader in node.output.consumers:
            for rewrite in self.rules:
                if reader.graph is not None and reader.op in rewrite.roots:
                    rewrite(reader, visit)


@rule(ops.DequantizeLinear, reach=0)
def dequantize_weights(node: Node) -> np.ndarray | None:
    """Weights that no integer kernel took are dequantised once."""
    if any(value is not None and value.constant is None for value in node.inputs):
        return None
    if node.input(0).array.size * node.output.dtype.itemsize > MAX_BYTES:
        return None
    return np.asarray(ir.evaluate(node, [value and value.constant for value in node.inputs])[0], order="C")


def quantized_patterns(rounding: Rounding) -> RuleSet:
    """Return the rules that move the work of a QuantizeLinear and DequantizeLinear graph onto its bytes."""
    products = map(rounding.guard, (convolve_quantized, multiply_quantized))
    readers = _ReadBytes(*products, move_bytes, cancel_quantization, keep_one_branch)
    return RuleSet(dequantize_unsigned, readers, dequantize_weights)
