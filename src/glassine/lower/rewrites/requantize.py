"""Make the arithmetic between two integer layers short: it runs once for each activation, in a kernel's epilogue."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import f32, i8, i32, u8
from glassine.ir import Node, Value
from glassine.lower.operators import ByteConv, ByteMatMul, RoundToBytes, byte_limits
from glassine.lower.promise import Rounding
from glassine.ops.nn.spelling import constant
from glassine.rewrite import RuleSet, rule


def _operands(x: Value) -> Any:
    return x.producer.inputs


def _scalar(x: Value | None) -> Any:
    return x.constant.item() if x is not None and x.constant is not None and x.rank == 0 else None


@rule(ops.Cast, reach=3)
def fuse_rounding(node: Node) -> Value | None:
    """Round, shift, clip and narrow as one function, for which CPUs have saturating instructions."""
    clipped, to = _operands(node.output)[0], node.attributes["to"]
    if to not in (u8, i8) or clipped.producer.op is not ops.Clip or not clipped.has_shape or clipped.dtype is not f32:
        return None
    x, *bounds = _operands(clipped)
    x, zero = (_operands(x)[0], _scalar(_operands(x)[1])) if x.producer.op is ops.Add else (x, 0)
    low, high = byte_limits(to)
    if x.producer.op is not ops.Round or list(map(_scalar, bounds)) != [low, high] or zero not in range(low, high + 1):
        return None
    return RoundToBytes(_operands(x)[0], zero=int(zero), to=to)


@rule(ops.Cast, ops.Sub, reach=2)
def skip_bytes(node: Node) -> Value | None:
    """Bytes that are made only to be widened and centred again can stay in float32."""
    wide, zero = (node.output, 0) if node.op is ops.Cast else (_operands(node.output)[0], _scalar(node.inputs[1]))
    if wide.producer.op is not ops.Cast or wide.producer.attributes["to"] is not f32:
        return None
    narrow = _operands(wide)[0]
    if narrow.producer.op is not RoundToBytes or narrow.producer.attributes["zero"] != zero or not narrow.has_one_use:
        return None
    low, high = byte_limits(narrow.dtype)
    return ops.Round(ops.Clip(_operands(narrow)[0], float(low - zero), float(high - zero)))


def _is_sum_of_products(x: Value) -> bool:
    """Say whether `x` comes from an integer product, with nothing but corrections and casts on the way."""
    while x.producer.op in (ops.Add, ops.Sub, ops.Cast, ops.Squeeze):
        x = _operands(x)[0]
    return x.producer.op in (ByteMatMul, ByteConv)


def _is_quantized(x: Value) -> bool:
    """Say whether `x` holds the whole numbers that centred bytes are."""
    x = _operands(x)[0] if x.producer.op is ops.Sub else x
    if x.producer.op is ops.Round:
        return _operands(x)[0].producer.op is ops.Clip
    return x.producer.op is ops.Cast and _operands(x)[0].dtype in (u8, i8)


def _is_layer(x: Value, in_sum: bool = False) -> bool:
    """Say whether `x` is a scaled integer product, or a sum of such, of scaled bytes and of constants; or its Relu."""
    if not x.has_one_use:
        return False
    if x.producer.op in (ops.Add, ops.Relu):
        in_sum |= x.producer.op is ops.Add and all(term.constant is None for term in _operands(x))
        return all(term.constant is not None or _is_layer(term, in_sum) for term in _operands(x))
    if x.producer.op is not ops.Mul or _operands(x)[1].constant is None:
        return False
    return _is_sum_of_products(_operands(x)[0]) or (in_sum and _is_quantized(_operands(x)[0]))


def _divided(x: Value, divisor: float) -> Value:
    if x.constant is not None:
        return constant(x.constant / np.float32(divisor), x)
    if x.producer.op is ops.Mul:
        return _operands(x)[0] * _divided(_operands(x)[1], divisor)
    return x.producer.op(*(_divided(term, divisor) for term in _operands(x)))


@rule(ops.Div, reach=6)
def merge_scales(node: Node) -> Value | None:
    """Requantise a layer with one multiplication for each term, as QLinearConv does, and no division."""
    x, scale = _operands(node.output)[0], _scalar(node.inputs[1])
    if scale is None or not 1e-20 < scale < 1e20 or x.dtype is not f32 or node.output.exports:
        return None
    if not all(user.op in (ops.Round, RoundToBytes, ops.Clip) for user in node.output.consumers):
        return None
    return _divided(x, scale) if _is_layer(x) else None


@rule(lambda x, a, b: (x + a) + b)
def merge_offsets(x: Value, a: np.ndarray, b: np.ndarray) -> Value | None:
    """Integers add in any order, so a bias and a zero point's correction are one."""
    return x + np.add(a, b) if x.dtype is i32 and a.size == b.size == np.broadcast(a, b).size else None


def requantization(rounding: Rounding) -> RuleSet:
    """Return the rules that shorten the arithmetic between two integer layers."""
    return RuleSet(fuse_rounding, skip_bytes, rounding.guard(merge_scales), merge_offsets)
