"""Integer products. Kernels know only u8 times i8, so zero points and the other signs are rewritten away:

    (a - α)(b - β) = ab - α Σb - β Σ(a - α)

The corrections are ordinary elementwise nodes. Constant ones fold, and the rest join the kernel's epilogue.
"""

from __future__ import annotations

import math

import numpy as np

from glassine import dims, ops
from glassine.dtypes import DType, f32, i8, i32, u8
from glassine.ir import Node, Value
from glassine.lower.obstacles import ports
from glassine.lower.operators import ByteConv, ByteMatMul, CenteredMatMul
from glassine.lower.weights import WeightCache
from glassine.ops.nn.integer import by_column, by_row
from glassine.ops.nn.spelling import along, cast, constant, expand, scalar, size
from glassine.passes.heads import RepeatedHeads, repeat_heads
from glassine.rewrite import RuleSet, rule

_EXACT_IN_FLOAT = 2**24 // 255**2
"""How many products of bytes float32 is sure to add without rounding."""


def flipped(x: Value) -> Value:
    """Return i8 as u8 by adding 128, or u8 as i8 by taking it away."""
    other = u8 if x.dtype is i8 else i8
    return ops.BitwiseXor(cast(x, other), np.array(128).astype(other.numpy))


def _as(dtype: DType, x: Value, zero_point: Value | None) -> tuple[Value, Value]:
    """Return the same quantised tensor with the sign that kernels want, and its zero point."""
    zero_point = zero_point or constant(0, x)
    if x.dtype is dtype:
        return x, zero_point
    if zero_point.constant is None:
        return flipped(x), flipped(zero_point)
    return flipped(x), constant(zero_point.constant.view(np.uint8) ^ 0x80, x, dtype)


def _is_zero(x: Value) -> bool:
    return x.constant is not None and not x.constant.any()


def _total(w: Value, axes: list[int], keepdims: int) -> Value:
    """Sum weights in int32, at once if they are constant: widened, they would be too large to fold."""
    if w.constant is not None:
        return constant(w.constant.sum(tuple(axes), np.int32, keepdims=bool(keepdims)), w, i32)
    return ops.ReduceSum(cast(w, i32), axes, keepdims=keepdims)


def _signed(w: Value, zero_point: Value | None, cache: WeightCache) -> tuple[Value, Value]:
    """Weights that several products share, in one graph or in the branches of an If, stay one array."""
    if w.dtype is u8 and w.constant is not None:
        assert w.graph is not None
        signed = cache.once(w, "signed", lambda array: (array ^ 0x80).view(np.int8))
        return w.graph.add_constant(signed), _as(i8, w, zero_point)[1]
    return _as(i8, w, zero_point)


@rule(ops.DynamicQuantizeLinear)
def quantize_heads_once(node: Node) -> tuple[Value, ...] | None:
    """Repeating heads does not change their range, so it can wait until they are bytes."""
    if (heads := RepeatedHeads.behind(node.input(0))) is None:
        return None
    quantized, *parameters = ops.DynamicQuantizeLinear(heads.once())
    return (repeat_heads(quantized, heads.times), *parameters)[: len(node.outputs)]


@rule(ops.MatMulInteger, reach=0)
def multiply_activations(node: Node) -> Value | None:
    """An operand that is packed in every run is summed as it is packed, and its repeated heads are packed once."""
    a, b = node.input(0), node.input(1)
    zero_points = [node.optional_input(port) for port in (2, 3)]
    if not all(x.has_shape for x in ports(node)) or b.constant is not None or min(a.rank, b.rank) < 2:
        return None
    if any(x is not None and x.tensor.size != 1 for x in zero_points) or node.output.rank != max(a.rank, b.rank):
        return None
    alpha, beta = (constant(0, x) if zero is None else scalar(zero) for x, zero in zip((a, b), zero_points))
    a, alpha = _as(u8, a, alpha)
    if (heads := RepeatedHeads.behind(b)) and b.shape[:-2] == node.output.shape[:-2]:
        return CenteredMatMul(a, heads.once(), alpha, beta, sharing=heads.times)
    return CenteredMatMul(a, b, alpha, beta, sharing=1)


def _multiply_bytes(node: Node, cache: WeightCache) -> Value | None:
    if not all(x.has_shape for x in ports(node)):
        return None
    (a, alpha), (b, beta) = (
        _as(u8, node.input(0), node.optional_input(2)),
        _signed(node.input(1), node.optional_input(3), cache),
    )
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    a, b = ops.Unsqueeze(a, [0]) if a.rank == 1 else a, ops.Unsqueeze(b, [1]) if b.rank == 1 else b

    def centered(b: Value) -> Value:
        y = ByteMatMul(a, b)
        return y if _is_zero(alpha) else y + -by_row(cast(alpha, i32)) * _total(b, [-2], 1)

    y = centered(b)
    if not _is_zero(beta):
        y = y - by_column(cast(beta, i32)) * centered(expand(constant(1, b), size(b, -2), 1))
    return ops.Squeeze(y, vectors) if vectors else y


def _convolve_bytes(node: Node, cache: WeightCache) -> Value | None:
    if not all(x.has_shape for x in ports(node)) or not node.input(1).tensor.is_static or 0 in node.input(1).shape:
        return None
    (x, alpha), (w, beta) = (
        _as(u8, node.input(0), node.optional_input(2)),
        _signed(node.input(1), node.optional_input(3), cache),
    )
    geometry = {name: value for name, value in node.attributes.items() if name != "kernel_shape"}
    filters, channels, *taps = dims.fixed(node.input(1).shape)
    alpha, groups = scalar(alpha), geometry["group"]

    def by_filter(values: Value, rank: int) -> Value:
        return along(values, 0, rank) if values.rank else values

    def centered(w: Value) -> Value:
        y = cast(ByteConv(x, w, alpha, **geometry), i32)
        if _is_zero(alpha):
            return y
        return y + by_filter(-cast(alpha, i32) * _total(w, list(range(1, w.rank)), 0), w.rank - 1)

    if filters == groups > 1 and channels == 1 and math.prod(taps) <= _EXACT_IN_FLOAT:
        return centered(cast(w, f32) - by_filter(cast(beta, f32), w.rank))
    y = centered(w)
    if not _is_zero(beta):
        windows = centered(constant(np.ones((groups, channels, *taps)), w))
        if 1 < groups < filters:
            windows = ops.Gather(windows, np.arange(filters) // (filters // groups), axis=1)
        y = y - by_filter(cast(beta, i32), w.rank - 1) * windows
    return y


def integer_products() -> RuleSet:
    """Return the rules for one compile."""
    cache = WeightCache()

    @rule(ops.MatMulInteger, reach=0)
    def multiply_bytes(node: Node) -> Value | None:
        """Take the zero points out of a matrix product."""
        return _multiply_bytes(node, cache)

    @rule(ops.ConvInteger, reach=0)
    def convolve_bytes(node: Node) -> Value | None:
        """Take the zero points out of a convolution. Its padding is then filled with the image's."""
        return _convolve_bytes(node, cache)

    return RuleSet(quantize_heads_once, multiply_activations, multiply_bytes, convolve_bytes)
