"""Integer products. Kernels know only u8 times i8, so zero points and the other signs are rewritten away:

    (a - α)(b - β) = ab - α Σb - β Σ(a - α)

The corrections are ordinary elementwise nodes. Constant ones fold, and the rest join the kernel's epilogue.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import TensorType, f32, i8, i32, u8
from glassine.ir import Node, Value, op
from glassine.ir.op import INTERNAL
from glassine.jit import Tensor, target
from glassine.jit.bytes import QUAD, SMALL, has_dot, rewards_small
from glassine.kernels import integer, tiles
from glassine.kernels.depthwise import depthwise
from glassine.kernels.elementwise import copy, memory_order
from glassine.kernels.formula import Destination
from glassine.kernels.gemm import Matrix, gemm
from glassine.kernels.patches import Patches
from glassine.kernels.quantize import find_ranges, pieces, quantize_to_range
from glassine.lower import winograd
from glassine.lower.builder import Builder
from glassine.lower.geometry import Convolution
from glassine.lower.prepare import CPU_RULES
from glassine.lower.products import merge_rows, with_axis
from glassine.lower.table import lowering, operands
from glassine.ops.nn.convolution import convolve, convolved_shape
from glassine.ops.nn.integer import by_column, by_row, product_shape
from glassine.ops.nn.spelling import along, cast, constant, expand, scalar, size
from glassine.ops.nn.window import Ints
from glassine.rewrite import rule

_FEW_CHANNELS = 16
"""With fewer, a tap is too short a run for the tile's loop, so a row of taps is read as one."""

_EXACT_IN_FLOAT = 2**24 // 255**2
"""How many products of bytes float32 is sure to add without rounding."""


@op(domain=INTERNAL, dtypes={"a": (u8,), "b": (i8,)})
def ByteMatMul(a: TensorType, b: TensorType) -> TensorType:
    """a @ b in int32."""
    return TensorType(i32, product_shape(a, b))


@ByteMatMul.reference
def _(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a.astype(float) @ b.astype(float)).astype(np.int64)


@op(domain=INTERNAL, dtypes={"x": (u8,), "w": (i8, f32), "fill": (u8,)})
def ByteConv(
    x: TensorType, w: TensorType, fill: TensorType, *, group: int, auto_pad: str, dilations: Ints, pads: Ints,
    strides: Ints,
) -> TensorType:  # fmt: skip
    """Convolve an image that is padded with `fill`. Depthwise weights may be float32, and then so is the result."""
    shape = convolved_shape(x, w, None, group, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    return TensorType(f32 if w.dtype is f32 else i32, shape)


@ByteConv.reference
def _(x: np.ndarray, w: np.ndarray, fill: np.ndarray, **geometry: Any) -> np.ndarray:
    wide = w.astype(float)
    sums = wide.sum(tuple(range(1, w.ndim))).reshape(-1, *[1] * (w.ndim - 2))
    return (convolve(x.astype(float) - fill, wide, **geometry) + fill * sums).astype(np.int64)


def flipped(x: Value) -> Value:
    """Return i8 as u8 by adding 128, or u8 as i8 by taking it away."""
    other = u8 if x.dtype is i8 else i8
    return ops.BitwiseXor(cast(x, other), np.array(128).astype(other.numpy))


def _as(dtype: Any, x: Value, zero_point: Value | None) -> tuple[Value, Value]:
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


def _signed(w: Value, zero_point: Value | None) -> tuple[Value, Value]:
    if w.dtype is u8 and w.constant is not None:
        return constant((w.constant ^ 0x80).view(np.int8), w, i8), _as(i8, w, zero_point)[1]
    return _as(i8, w, zero_point)


@rule(ops.MatMulInteger, reach=0)
def multiply_bytes(node: Node) -> Value | None:
    """Take the zero points out of a matrix product."""
    inputs: Any = (*node.inputs, None, None)
    if not all(x.has_shape for x in operands(node)):
        return None
    (a, alpha), (b, beta) = _as(u8, inputs[0], inputs[2]), _signed(inputs[1], inputs[3])
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    a, b = ops.Unsqueeze(a, [0]) if a.rank == 1 else a, ops.Unsqueeze(b, [1]) if b.rank == 1 else b

    def centered(b: Value) -> Value:
        y = ByteMatMul(a, b)
        return y if _is_zero(alpha) else y + -by_row(cast(alpha, i32)) * _total(b, [-2], 1)

    y = centered(b)
    if not _is_zero(beta):
        y = y - by_column(cast(beta, i32)) * centered(expand(constant(1, b), size(b, -2), 1))
    return ops.Squeeze(y, vectors) if vectors else y


@rule(ops.ConvInteger, reach=0)
def convolve_bytes(node: Node) -> Value | None:
    """Take the zero points out of a convolution. Its padding is then filled with the image's."""
    inputs: Any = (*node.inputs, None, None)
    if not all(x.has_shape for x in operands(node)) or not inputs[1].tensor.is_static or 0 in inputs[1].shape:
        return None
    (x, alpha), (w, beta) = _as(u8, inputs[0], inputs[2]), _signed(inputs[1], inputs[3])
    geometry = {name: value for name, value in node.attributes.items() if name != "kernel_shape"}
    filters, channels, *taps = inputs[1].shape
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


CPU_RULES.extend([multiply_bytes, convolve_bytes])


def _with_slack(builder: Builder, *shape: Any) -> Tensor:
    """Return a temporary whose last quad may be read whole."""
    return Tensor.dense(builder.temporary(u8, dims.prod(shape) + QUAD).base, u8, shape)


def _in_quads(x: Tensor, run: dims.Dim, builder: Builder) -> Tensor:
    """Return `x` so that runs of this length along its last axis can be read a quad at a time."""
    if x.strides[-1] == 1 and run % QUAD == 0:
        return x
    dense = _with_slack(builder, *x.shape)
    builder.launch(copy(x, dense))
    return dense


def _pack_at_run_time(b: Tensor, builder: Builder) -> Tensor:
    *batch, taps, depth, columns = b.shape
    wide, quads = tiles.width(columns), dims.ceildiv(depth, QUAD)
    packed = builder.temporary(i32, *batch, dims.ceildiv(columns, wide), taps, quads, wide)
    builder.launch(integer.pack_quads.launch(b, packed))
    return Tensor.dense(packed.base, i32, (*packed.shape[:-3], taps * quads, wide))


def _is_small(w: Value, builder: Builder) -> bool:
    """Say whether the weights have seven bits, as a quantiser's `reduce_range` leaves them, and the target gains."""
    if w.constant is None or not rewards_small(target()):
        return False
    return builder.once(w, "small", lambda w: bool(w.min(initial=0) >= -SMALL and w.max(initial=0) <= SMALL))


def _multiply(a: Tensor, packed: Tensor, y: Destination, builder: Builder, detail: str, *, small: bool = False) -> None:
    depth = a.shape[-1]
    a, packed, y = merge_rows(a, packed, y)
    packed = packed.expanded((*y.shape[:-2], *packed.shape[-3:]))
    builder.launch(gemm.launch(Matrix(a), packed, y, small=small), detail, 2 * y.y.size * depth)


@lowering(ByteMatMul, fuses=True)
def _matmul(node: Node, builder: Builder) -> None:
    left, right = operands(node)[:2]
    y = builder.destination()
    a = _in_quads(builder.broadcast(left, (*y.shape[:-1], left.shape[-1])), left.shape[-1], builder)
    if right.constant is not None:
        packed = builder.prepared(right, "bytes", lambda b: integer.pack(b[..., np.newaxis, :, :]))
        _multiply(a, packed, y, builder, "int8 GEMM over packed weights", small=_is_small(right, builder))
    else:
        packed = _pack_at_run_time(with_axis(builder.read(right), -3), builder)
        _multiply(a, packed, y, builder, "int8 GEMM, packing B")


@lowering(ByteConv, fuses=True)
def _convolution(node: Node, builder: Builder) -> None:
    problem, fill = Convolution.of(node, builder), operands(node)[2]
    y = problem.destination()
    if problem.weights.dtype is f32:
        _depthwise(problem, fill, y)
        return
    small = _is_small(problem.weights, builder)
    over_shorts = 2 if has_dot(target()) else 1.4 if small else 1  # how much faster bytes multiply than i16
    if problem.is_pointwise:
        x = problem.cropped(_in_quads(problem.pixels(), problem.channels, builder))
        _multiply(x, _filters(problem, 1), y, builder, "int8 pointwise convolution as GEMM", small=small)
    elif target().is_x86 and (axes := winograd.tiling(problem, over_shorts)):
        winograd.launch(problem, axes, _repeated(fill, problem.channels, builder), y)
    else:
        _implicit_gemm(problem, fill, y, small=small)


def _depthwise(problem: Convolution, fill: Value, y: Destination) -> None:
    window: Any = problem.window
    x, begins = (
        _padded(problem, fill) if any(problem.padded) and not _is_zero(fill) else (problem.pixels(), window.begins)
    )
    launch = depthwise.launch(x, problem.by_tap(), y, window.kernel, window.strides, window.dilations, begins)
    problem.builder.launch(launch, "int8 depthwise convolution", problem.flops(y))


def _implicit_gemm(problem: Convolution, fill: Value, y: Destination, *, small: bool) -> None:
    window: Any = problem.window
    builder, kernel, begins, padded = problem.builder, window.kernel, window.begins, problem.padded
    if problem.groups == 1 and problem.channels < _FEW_CHANNELS and window.dilations[-1] == 1 and kernel[-1] > 1:
        x, begins = _padded(problem, fill)
        x = replace(x, shape=(*x.shape[:-1], problem.channels * kernel[-1]))
        kernel, padded = (*kernel[:-1], 1), (False,) * len(padded)
    else:
        x = _in_quads(problem.pixels(), problem.channels, builder)
    x, packed, y = problem.by_group(x), _filters(problem, math.prod(kernel)), problem.rows_by_group(y)
    margin = _repeated(fill, dims.round_up(x.shape[-1], QUAD), builder)
    patches = Patches(x, margin, window.output, kernel, window.strides, window.dilations, begins, padded)
    for _ in y.shape[1:-2]:
        packed = with_axis(packed, 1)
    packed = packed.expanded((*y.shape[:-2], *packed.shape[-3:]))
    launch = gemm.launch(patches, packed, y, small=small)
    builder.launch(launch, "int8 convolution as implicit GEMM", problem.flops(y))


def _filters(problem: Convolution, runs: int) -> Tensor:
    """Pack a convolution's weights, with each filter taken channels-last and cut into so many runs."""
    weights, order, builder, axes = problem.weights, problem.order, problem.builder, (0, 2, 3, 1)
    shape: Any = problem.groups, weights.shape[0] // problem.groups, runs, dims.prod(weights.shape[1:]) // runs
    if weights.constant is None:
        w: Any = builder.ordered(weights, order).transposed(*order).reshaped(*shape)
        return _pack_at_run_time(w.transposed(*axes), builder)
    key = "bytes", shape
    return builder.prepared(weights, key, lambda w: integer.pack(w.transpose(order).reshape(shape).transpose(axes)))


def _repeated(fill: Value, count: Any, builder: Builder) -> Tensor:
    if fill.constant is not None:
        return builder.constant(np.full(count, fill.constant, np.uint8))
    row = builder.temporary(u8, count)
    builder.launch(copy(builder.read(fill), row))
    return row


def _padded(problem: Convolution, fill: Value) -> tuple[Tensor, dims.Shape]:
    """Return a dense copy of the image with real margins, and where the window begins in that."""
    builder, window = problem.builder, problem.window
    x = problem.by_pixel(builder.read(problem.image))
    before, after = ([dims.maximum(margin, 0) for margin in side] for side in (window.begins, window.ends))
    whole = inner = _with_slack(builder, x.shape[0], *map(sum, zip(before, x.shape[1:], after)), x.shape[-1])
    for axis, start in enumerate(before, 1):
        inner = inner.sliced(axis, start, x.shape[axis])
    builder.launch(copy(builder.read(fill), whole))
    is_planar = x.strides[-2] == 1 and x.shape[-1] in range(2, QUAD + 1)
    builder.launch(integer.interleave.launch(x, inner) if is_planar else copy(x, inner))
    return whole, tuple(begin - margin for begin, margin in zip(window.begins, before))


@lowering(ops.DynamicQuantizeLinear)
def _quantize_dynamically(node: Node, builder: Builder) -> None:
    order = memory_order(builder.peek(node.inputs[0]))
    x, y = builder.ordered(node.inputs[0], order), builder.write(node.outputs[0], order)
    x, y = (replace(tensor, shape=(tensor.size,), strides=(1,)) for tensor in (x, y))
    ranges = builder.temporary(f32, pieces(x.size), 2)
    builder.launch(find_ranges.launch(x, ranges))
    launch = quantize_to_range.launch(x, ranges, y, *map(builder.write, node.outputs[1:]))
    builder.launch(launch, "dynamic quantisation", 4 * x.size)
