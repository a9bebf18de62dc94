"""ONNX Runtime's operators on quantised tensors and packed weights, each defined by standard operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, f32, i32, i64, u8
from glassine.errors import SchemaError
from glassine.ir import Op, Value, op, run_region, trace
from glassine.ir.sizes import common_dtype, normalize_axis, require_at_most, require_equal
from glassine.ops.activations import LeakyRelu, Sigmoid
from glassine.ops.arithmetic import Add, And, GreaterOrEqual, Less, Mul, Where
from glassine.ops.common import FLOATS, require_choice, require_least_rank, require_rank
from glassine.ops.gather import Gather
from glassine.ops.movement import Concat, Pad
from glassine.ops.nn import integer, quantization
from glassine.ops.nn.checks import BYTES, first, refuse, require_count, require_dtype, require_shape
from glassine.ops.nn.integer import MatMulInteger, by_column, by_row
from glassine.ops.nn.microsoft import MICROSOFT, SKIP_EPSILON, text_lengths
from glassine.ops.nn.normalization import LayerNormalization
from glassine.ops.nn.pooling import AveragePool, GlobalAveragePool, MaxPool
from glassine.ops.nn.quantization import DynamicQuantizeLinear, quantized
from glassine.ops.nn.spelling import cast, constant, defines, layer, plus, scalar, section, size, times, widen
from glassine.ops.nn.window import Ints
from glassine.ops.reduce import Softmax
from glassine.ops.shapes import Flatten, Transpose, Unsqueeze
from glassine.ops.spelling import extents, positions, reshape


@layer(domain=MICROSOFT)
def QuantizeLinear(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """The standard operator, which older files take from this domain for its wider choice of types."""
    return quantization.QuantizeLinear(x, scale, zero_point, axis=axis)


@layer(domain=MICROSOFT)
def DequantizeLinear(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """The standard operator, which older files take from this domain for its wider choice of types."""
    return quantization.DequantizeLinear(x, scale, zero_point, axis=axis)


def _as_real(function: Callable[..., Value], scale: Value | None, zero_point: Value | None, *operands: Any) -> Value:
    """Dequantise `operands`, which come in threes of tensor, scale and zero point; apply `function`; quantise."""
    if scale is None or not operands or len(operands) % 3 or None in operands[0::3] + operands[1::3]:
        raise SchemaError("it needs a scale for each of its tensors, and one for its output")
    reals = [quantization.DequantizeLinear(*operands[at : at + 3]) for at in range(0, len(operands), 3)]
    return quantization.QuantizeLinear(function(*reals), scale, zero_point or constant(0, operands[0]))


def _binary(function: Op) -> Op:
    def body(
        a: Value,
        a_scale: Value,
        a_zero: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero: Value | None = None,
        y_scale: Value | None = None,
        y_zero: Value | None = None,
    ) -> Value:
        """Elementwise arithmetic on quantised tensors."""
        return _as_real(function, y_scale, y_zero, a, a_scale, a_zero, b, b_scale, b_zero)

    return layer(name=f"QLinear{function.name}", domain=MICROSOFT, dtypes={"a": BYTES, "b": BYTES})(body)


QLinearAdd, QLinearMul = _binary(Add), _binary(Mul)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def QLinearSigmoid(
    x: Value, x_scale: Value, x_zero: Value | None = None, y_scale: Value | None = None, y_zero: Value | None = None
) -> Value:
    """Sigmoid on a quantised tensor."""
    return _as_real(Sigmoid, y_scale, y_zero, x, x_scale, x_zero)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def QLinearLeakyRelu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    """LeakyRelu on a quantised tensor."""
    return _as_real(lambda real: LeakyRelu(real, alpha=alpha), y_scale, y_zero, x, x_scale, x_zero)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def QLinearSoftmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """Softmax on a quantised tensor. Before `opset` 13 it runs over all the axes from `axis` on."""

    def softmax(real: Value) -> Value:
        if opset >= 13:
            return Softmax(real, axis=axis)
        return reshape(Softmax(Flatten(real, axis=axis), axis=1), *extents(real))

    return _as_real(softmax, y_scale, y_zero, x, x_scale, x_zero)


@layer(domain=MICROSOFT)
def QLinearConcat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    """Concat on quantised tensors, each followed by its scale and its zero point."""
    return _as_real(lambda *reals: Concat(*reals, axis=axis), y_scale, y_zero, *operands)


@layer(domain=MICROSOFT, dtypes={"a": BYTES, "b": BYTES})
def QLinearWhere(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    """Where on quantised tensors."""
    return _as_real(lambda *reals: Where(condition, *reals), y_scale, y_zero, a, a_scale, a_zero, b, b_scale, b_zero)


def _on_image(function: Callable[..., Value], channels_last: int, **attributes: Any) -> Callable[..., Value]:
    """Adapt an operator whose first input and result are channels-first images to either order of axes."""

    def adapted(x: Value, *others: Value | None) -> Value:
        if not channels_last:
            return function(x, *others, **attributes)
        require_least_rank(x, "its input", 3)
        y = function(Transpose(x, perm=(0, x.rank - 1, *range(1, x.rank - 1))), *others, **attributes)
        return Transpose(y, perm=(0, *range(2, x.rank), 1))

    return adapted


@layer(domain=MICROSOFT, dtypes={"x": BYTES, "w": BYTES})
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """The standard operator, whose image and result may be `channels_last`. The weights never are."""
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    convolve = _on_image(integer.QLinearConv, channels_last, group=group, kernel_shape=kernel_shape, **geometry)
    return convolve(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def NhwcMaxPool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """MaxPool on a channels-last image of bytes."""
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return _on_image(MaxPool, 1, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **geometry)(x)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def QLinearGlobalAveragePool(
    x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    """GlobalAveragePool on a quantised tensor."""
    return _as_real(_on_image(GlobalAveragePool, channels_last), y_scale, y_zero, x, x_scale, x_zero)


@layer(domain=MICROSOFT, dtypes={"x": BYTES})
def QLinearAveragePool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """AveragePool on a quantised tensor."""
    geometry = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    pool = _on_image(AveragePool, channels_last, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **geometry)
    return _as_real(pool, y_scale, y_zero, x, x_scale, x_zero)


@layer(domain=MICROSOFT, dtypes={"bias": (i32,), "y_zero": BYTES})
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Gemm on quantised matrices, with an int32 bias. Without `y_scale` the result stays float32."""
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    a, b = (Transpose(x, perm=(1, 0)) if flip else x for x, flip in ((a, transA), (b, transB)))
    total = widen(plus(MatMulInteger(a, b, a_zero, b_zero), bias))
    factor = times(scalar(a_scale), alpha) * by_column(b_scale)
    if y_scale is None:
        return total * factor
    return quantized(total * (factor / scalar(y_scale)), y_zero and scalar(y_zero), (y_zero or a).dtype)


@layer(domain=MICROSOFT, dtypes={"a_scale": FLOATS, "b_scale": FLOATS})
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """MatMulInteger, scaled back to real numbers, plus `bias`."""
    factor = by_row(cast(a_scale, f32)) * by_column(cast(b_scale, f32))
    return cast(plus(widen(MatMulInteger(a, b, a_zero, b_zero)) * factor, bias), a_scale.dtype)


@layer(domain=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    """DynamicQuantizeLinear of `a`, then MatMulIntegerToFloat."""
    a, a_scale, a_zero = DynamicQuantizeLinear(a)
    return plus(widen(MatMulInteger(a, b, a_zero, b_zero)) * (a_scale * by_column(b_scale)), bias)


@layer(domain=MICROSOFT, dtypes={"words": BYTES} | dict.fromkeys(("ids", "segment_ids", "mask"), (i32, i64)))
def QEmbedLayerNormalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    *parameters: Value | None,
    epsilon: float = SKIP_EPSILON,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """EmbedLayerNormalization with weights in bytes. `parameters` are their five scales, then their zero points."""
    if len(parameters) != 10 or (segment_ids is None) != (segments is None):
        raise SchemaError("it needs five scales and five zero points, and segment ids only with their embedding")
    require_rank(ids, "input_ids", 2)

    def real(index: int, weights: Value | None, rows: Value | None = None) -> Value:
        if weights is None or parameters[index] is None:
            raise SchemaError("it needs word and position embeddings, gamma and beta, and a scale for each weight")
        return quantization.DequantizeLinear(Gather(weights, rows) if rows else weights, *parameters[index::5])

    total = real(0, words, ids) + real(1, places, positions(ids, size(ids, 1)))
    total = plus(total, segments and real(2, segments, segment_ids))
    y = LayerNormalization(total, real(3, gamma), real(4, beta), epsilon=epsilon)
    return first((y, text_lengths(ids, mask)), outputs)


def _unpacked(x: Value, bits: int) -> Value:
    """Spread the fields of each byte, lowest first, along the last axis, as float32."""
    if bits == 8:
        return widen(x)
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & (2**bits - 1)
    *outer, width = extents(x)
    return reshape(Gather(constant(fields, x, f32), cast(x, i32)), *outer, width * (8 // bits))


@op(domain=MICROSOFT, dtypes={"a": FLOATS, "b": (u8,), "block_indices": (i32,)})
def MatMulNBits(
    a: TensorType,
    b: TensorType,
    scales: TensorType,
    zero_points: TensorType | None = None,
    block_indices: TensorType | None = None,
    bias: TensorType | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> TensorType:
    """`a @ weights.T + bias`, where `b` packs `[N, K]` weights of `bits` each, quantised in blocks along K.

    `b`, `scales` and `zero_points` hold N rows, whatever their shapes. Zero points are packed like `b`, or are real
    numbers; by default they are the middle of the range.
    """
    refuse(weight_prepacked=weight_prepacked)
    require_choice("bits", bits, (2, 4, 8))
    if require_count(block_size, "block_size") % 8:
        raise SchemaError(f"block_size must be a multiple of 8, not {block_size}")
    rows, blocks = require_count(N, "N"), dims.ceildiv(require_count(K, "K"), block_size)
    require_least_rank(a, "its input", 1)
    require_equal(a.shape[-1], K, "its input has {} features, but K is {}")
    require_equal(b.size, rows * blocks * (block_size * bits // 8), "its weights have {} bytes, where {} are needed")
    require_equal(scales.size, rows * blocks, "it has {} scales, where {} are needed")
    if zero_points is not None:
        require_dtype(zero_points, "its zero points", u8, a.dtype)
        each = dims.ceildiv(blocks * bits, 8) if zero_points.dtype is u8 else blocks
        require_equal(zero_points.size, rows * each, "its zero points have {} elements, where {} are needed")
    if block_indices is not None:
        require_rank(block_indices, "g_idx", 1)
        require_at_most(K, block_indices.size, "g_idx must name a block for each of {} features, not {}")
    require_shape(bias, "its bias", N)
    return TensorType(common_dtype((a, scales, bias)), (*a.shape[:-1], N))


@defines(MatMulNBits)
def _(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    indices: Value | None = None,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    rows, depth, block, bits = (attributes[name] for name in ("N", "K", "block_size", "bits"))
    blocks, x = dims.ceildiv(depth, block), widen(a)
    owners = positions(a, depth) / block if indices is None else section(indices, 0, 0, depth)
    weights = section(_unpacked(reshape(b, rows, blocks * block * bits // 8), bits), 1, 0, depth)
    if zeros is None:
        weights -= float(1 << bits - 1)
    else:
        zeros = reshape(zeros, rows, -1)
        weights -= Gather(_unpacked(zeros, bits) if zeros.dtype is u8 else cast(zeros, f32), owners, axis=1)
    weights = cast(weights, x.dtype) * Gather(widen(reshape(scales, rows, blocks)), owners, axis=1)
    return cast(plus(x @ Transpose(weights, perm=(1, 0)), bias), a.dtype)


_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
_CODE_BOOKS = ((*_FP4, *(-level for level in _FP4)), _NF4)
"""The number that each 4-bit code of bitsandbytes stands for, by `quant_type`."""


@op(domain=MICROSOFT, dtypes={"a": FLOATS, "b": (u8,), "scales": FLOATS})
def MatMulBnb4(
    a: TensorType,
    b: TensorType,
    scales: TensorType,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> TensorType:
    """`a @ weights.T`, or `a @ weights` without `transB`, where `b` packs `[N, K]` weights as FP4 (0) or NF4 (1).

    The first code of a byte is its high half. Blocks run through the flattened weights, each with one scale.
    """
    require_choice("quant_type", quant_type, (0, 1))
    count = require_count(N, "N") * require_count(K, "K")
    blocks = dims.ceildiv(count, require_count(block_size, "block_size"))
    depth, columns = (K, N) if transB else (N, K)
    require_least_rank(a, "its input", 1)
    require_equal(a.shape[-1], depth, "its input has {} features, where {} are needed")
    require_equal(b.size, dims.ceildiv(count, 2), "its weights have {} bytes, where {} are needed")
    require_equal(scales.size, blocks, "it has {} scales, where {} are needed")
    return TensorType(common_dtype((a, scales)), (*a.shape[:-1], columns))


def _bnb4_weights(b: Value, scales: Value, *, K: int, N: int, block_size: int, quant_type: int, **_: Any) -> Value:
    """Return the `[N, K]` real weights of a MatMulBnb4."""
    scales, count = widen(reshape(scales, -1, 1)), N * K
    pairs = np.array(_CODE_BOOKS[quant_type])[np.stack(np.divmod(np.arange(256), 16), axis=1)]
    levels = reshape(Gather(constant(pairs, scales), cast(b, i32)), -1)
    levels, block = section(levels, 0, 0, count), min(block_size, count)
    if missing := -count % block:
        levels = Pad(levels, [0, missing])
    return reshape(section(reshape(reshape(levels, -1, block) * scales, -1), 0, 0, count), N, K)


def packed_bnb4_product(a: Value, b: Value, scales: Value, **attributes: Any) -> Value:
    """Spell MatMulBnb4 in standard operators that keep its weights in 4 bits, as suits a file."""
    weights = _bnb4_weights(b, scales, **attributes)
    return cast(widen(a) @ (Transpose(weights, perm=(1, 0)) if attributes["transB"] else weights), a.dtype)


@defines(MatMulBnb4)
def _(a: Value, b: Value, scales: Value, **attributes: Any) -> Value:
    if b.constant is None or scales.constant is None:
        return packed_bnb4_product(a, b, scales, **attributes)
    # Constant folding would not let the weights grow so much, and each run would then unpack them anew.
    unpacking = trace(lambda b, scales: _bnb4_weights(b, scales, **attributes), b=b.tensor, scales=scales.tensor)
    (weights,) = run_region(unpacking, [b.constant, scales.constant])
    x = widen(a)
    return cast(x @ constant(weights.T if attributes["transB"] else weights, x), a.dtype)


@layer(domain=MICROSOFT, dtypes={"data": quantization.QUANTIZED, "indices": (i32, i64), "scales": FLOATS})
def GatherBlockQuantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather from a table that is quantised in blocks, and dequantise what was picked. A stray index gives zeros.

    A uint8 table packs fields of `bits` along its last axis.
    """
    require_choice("bits", bits, (2, 4, 8))
    require_rank(scales, "its scales", data.rank)
    gather_axis, quantize_axis = normalize_axis(gather_axis, data.rank), normalize_axis(quantize_axis, data.rank)
    packed, rows, indices = data.dtype is u8, size(data, gather_axis), cast(indices, i64)
    if packed and bits < 8 and gather_axis == data.rank - 1:
        raise SchemaError("it cannot gather along the axis that is packed")
    rows = scalar(rows) if isinstance(rows, Value) else rows
    within = And(GreaterOrEqual(indices, -rows), Less(indices, rows))
    picks = Where(within, Where(Less(indices, 0), indices + rows, indices), 0)
    block = require_count(block_size, "block_size", 0) or 2**62

    def picked(x: Value, indices: Any) -> Value:
        x = Gather(x, indices, axis=gather_axis)
        return _unpacked(x, bits) if x.dtype is u8 else cast(x, f32)

    y = picked(data, picks)

    def spread(parameter: Value) -> Value:
        if gather_axis == quantize_axis:
            return picked(parameter, picks / block)
        axis = quantize_axis + (indices.rank - 1) * (quantize_axis > gather_axis)
        shared = parameter.shape[gather_axis] == 1
        return Gather(picked(parameter, picks * 0 if shared else picks), positions(y, size(y, axis)) / block, axis=axis)

    if zero_points is not None:
        shift = spread(zero_points)
        # Packed zero points fill out their last byte, which matters if that axis is not the one with blocks.
        centered = y - (section(shift, -1, 0, size(y, -1)) if packed and bits < 8 else shift)
    else:
        centered = y - float(1 << bits - 1) if packed else y
    if trailing := data.rank - 1 - gather_axis:
        within = Unsqueeze(within, list(range(-trailing, 0)))
    return cast(Where(within, centered * spread(scales), 0.0), scales.dtype)
