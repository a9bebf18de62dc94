"""Models in f16 and bf16 are computed in f32. A value is rounded only where it is stored narrow, or is cast to be."""

from __future__ import annotations

from glassine import ops
from glassine.dtypes import DType, bf16, f16, f32, f64, u16
from glassine.ir import Node, Value
from glassine.jit.numbers import is_native
from glassine.lower.auction import Context
from glassine.lower.obstacles import ports
from glassine.lower.operators import FromBits, ToBits
from glassine.lower.promise import Rounding
from glassine.lower.rewrites.constants import widened
from glassine.rewrite import RuleSet, rule

_NARROW = (f16, bf16)
_EXACT = (ops.Cast, ops.CastLike, ops.BitCast, ops.QuantizeLinear)
"""Operators to which the precision of an input is part of the meaning."""


def _rounding(x: Value) -> Node | None:
    """Return the `ToBits` node whose result `x` is, if there is one."""
    source = x.producer.input(0).producer if x.producer.op is ops.BitCast else None
    return source if source is not None and source.op is ToBits and source.attributes["dtype"] is x.dtype else None


def _is_unrounded(x: Value) -> bool:
    return (rounding := _rounding(x)) is not None and not rounding.attributes["demanded"]


def _widened(x: Value) -> Value:
    if x.constant is not None:
        return widened(x, f32)
    if (rounding := _rounding(x)) is None:
        return FromBits(ops.BitCast(x, to=u16), dtype=x.dtype)
    return FromBits(rounding.output, dtype=x.dtype) if rounding.attributes["demanded"] else rounding.input(0)


def _narrowed(x: Value, dtype: DType, *, demanded: bool = False) -> Value:
    return ops.BitCast(ToBits(x, dtype=dtype, demanded=demanded), to=dtype)


@rule(ops.Cast, reach=0)
def cast_through_float32(node: Node) -> Value | None:
    """Spell a cast from or to a 16-bit float in what kernels can do. From f64 that would round twice."""
    x = node.input(0)
    if not x.has_shape or x.dtype is (to := node.output.dtype):
        return None
    if x.dtype in _NARROW and (to in _NARROW or is_native(to)):
        return ops.Cast(_widened(x), to=to)
    if to in _NARROW and is_native(x.dtype) and x.dtype is not f64:
        return _narrowed(ops.Cast(x, to=f32), to, demanded=True)
    return None


def in_float32(context: Context, rounding: Rounding) -> RuleSet:
    """Return the rules that leave no arithmetic in a 16-bit float."""

    @rule(reach=1)
    def compute_in_float32(node: Node) -> tuple[Value, ...] | None:
        """Widen the inputs of a node and narrow its results. One that only moves elements follows what feeds it."""
        narrow = [x for x in node.inputs if x is not None and x.has_shape and x.dtype in _NARROW]
        if not narrow or node.op in _EXACT or node.regions or not all(x.has_shape for x in ports(node)):
            return None
        is_standard = node.op.is_pure and node.op.domain in ("", "com.microsoft")
        if not is_standard or not (node.op in context.candidates or node.op.decompose):
            return None
        if not isinstance(context.choose(node), str) and not any(map(_is_unrounded, narrow)):
            return None
        results = node.op(*(_widened(x) if x in narrow else x for x in node.inputs), **node.attributes)
        twin = (results[0] if isinstance(results, tuple) else results).producer
        if node.symbols:  # guards may already speak of these sizes
            twin.symbols = node.symbols
            twin.graph.infer(twin)
        demanded = bool(rounding.matters(node))
        pairs = zip(twin.outputs, node.outputs)
        return tuple(y if y.dtype is old.dtype else _narrowed(y, old.dtype, demanded=demanded) for y, old in pairs)

    return cast_through_float32 + compute_in_float32
