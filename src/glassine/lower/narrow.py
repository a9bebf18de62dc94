"""Models in f16 and bf16 are computed in f32. A value is rounded only where it is stored narrow, or is cast to be."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import DType, TensorType, bf16, boolean, f16, f32, f64, u16
from glassine.ir import Node, Value, op
from glassine.ir.op import INTERNAL
from glassine.jit.numbers import is_native
from glassine.lower.arithmetic import Rounding
from glassine.lower.builder import Builder
from glassine.lower.fusion import lower_map
from glassine.lower.prepare import CPU_RULES
from glassine.lower.table import choose, has_lowering, lowering, not_movable, operands
from glassine.rewrite import rule

_NARROW = (f16, bf16)
_EXACT = (ops.Cast, ops.CastLike, ops.BitCast, ops.QuantizeLinear)
"""Operators to which the precision of an input is part of the meaning."""


@op(domain=INTERNAL, elementwise=True)
def FromBits(bits: TensorType, *, dtype: DType) -> TensorType:
    """The float32 that the bits of a 16-bit float stand for."""
    return bits.with_dtype(f32)


@op(domain=INTERNAL, elementwise=True)
def ToBits(x: TensorType, *, dtype: DType, demanded: bool) -> TensorType:
    """The bits of the nearest 16-bit float. Unless a Cast `demanded` the rounding, a reader may take x instead."""
    return x.with_dtype(u16)


FromBits.reference(lambda bits, *, dtype: bits.view(dtype.numpy).astype(np.float32))
ToBits.reference(lambda x, *, dtype, demanded: x.astype(dtype.numpy).view(np.uint16))
lowering(FromBits, ToBits)(lower_map)


def _to_boolean(node: Node) -> str | None:
    return "not every byte is a boolean" if node.output.dtype is boolean else None


@lowering(ops.BitCast, unless=(not_movable, _to_boolean))
def _reinterpret(node: Node, builder: Builder) -> None:
    builder.alias(node.output, replace(builder.read(node.inputs[0]), dtype=node.output.dtype))


def _rounding(x: Value) -> Any:
    """Return the `ToBits` node whose result `x` is, if there is one."""
    source: Any = x.producer.inputs[0] if x.producer.op is ops.BitCast else None
    is_match = source is not None and source.producer.op is ToBits and source.producer.attributes["dtype"] is x.dtype
    return source.producer if is_match else None


def _is_unrounded(x: Value) -> bool:
    return (rounding := _rounding(x)) is not None and not rounding.attributes["demanded"]


def _widened(x: Value) -> Value:
    assert x.graph is not None
    if x.constant is not None:
        return x.graph.add_constant(x.constant.astype(np.float32))
    if _is_unrounded(x):
        return _rounding(x).inputs[0]
    return FromBits(_rounding(x).output if _rounding(x) else ops.BitCast(x, to=u16), dtype=x.dtype)


def _narrowed(x: Value, dtype: DType, *, demanded: bool = False) -> Value:
    return ops.BitCast(ToBits(x, dtype=dtype, demanded=demanded), to=dtype)


@rule(ops.Cast, reach=0)
def cast_through_float32(node: Node) -> Value | None:
    """Spell a cast from or to a 16-bit float in what kernels can do. From f64 that would round twice."""
    x: Any = node.inputs[0]
    if not x.has_shape or x.dtype is (to := node.output.dtype):
        return None
    if x.dtype in _NARROW and (to in _NARROW or is_native(to)):
        return ops.Cast(_widened(x), to=to)
    if to in _NARROW and is_native(x.dtype) and x.dtype is not f64:
        return _narrowed(ops.Cast(x, to=f32), to, demanded=True)
    return None


@rule(reach=1)
def compute_in_float32(node: Node) -> tuple[Value, ...] | None:
    """Widen the inputs of a node and narrow its results. One that only moves elements follows what feeds it."""
    narrow = [x for x in node.inputs if x is not None and x.has_shape and x.dtype in _NARROW]
    if not narrow or node.op in _EXACT or node.regions or not all(x.has_shape for x in operands(node)):
        return None
    is_standard = node.op.is_pure and node.op.domain in ("", "com.microsoft")
    if not is_standard or not (has_lowering(node.op) or node.op.decompose):
        return None
    if not isinstance(choose(node, "jit"), str) and not any(map(_is_unrounded, narrow)):
        return None
    results = node.op(*(_widened(x) if x in narrow else x for x in node.inputs), **node.attributes)
    twin = (results[0] if isinstance(results, tuple) else results).producer
    if node.symbols:  # guards may already speak of these sizes
        twin.symbols = node.symbols
        twin.graph.infer(twin)
    demanded = bool(Rounding.of(node).matters(node))
    pairs = zip(twin.outputs, node.outputs)
    return tuple(y if y.dtype is old.dtype else _narrowed(y, old.dtype, demanded=demanded) for y, old in pairs)


CPU_RULES.extend((cast_through_float32, compute_in_float32))
