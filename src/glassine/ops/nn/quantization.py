"""Conversion between real numbers and quantised ones: `real = (quantised - zero_point) * scale`."""

from __future__ import annotations

from typing import Any

from glassine import dims, dtypes
from glassine.dtypes import DType, TensorType, f8e8m0, f32, i32, u8
from glassine.errors import SchemaError
from glassine.ir import Value, op
from glassine.ir.sizes import broadcast_to, normalize_axis
from glassine.ops.activations import Clip
from glassine.ops.arithmetic import Equal, Max, Min, Where
from glassine.ops.cast import Cast
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.gather import Gather
from glassine.ops.nn.checks import require_count, require_dtype, require_per_tensor, require_shape
from glassine.ops.nn.spelling import along, cast, defines, layer, plus, scalar, size, widen
from glassine.ops.reduce import ReduceMax, ReduceMin
from glassine.ops.spelling import positions
from glassine.ops.unary import Round

QUANTIZED = (
    dtypes.u8, dtypes.i8, dtypes.u16, dtypes.i16, dtypes.u4, dtypes.i4, dtypes.u2, dtypes.i2, dtypes.f8e4m3fn,
    dtypes.f8e4m3fnuz, dtypes.f8e5m2, dtypes.f8e5m2fnuz, dtypes.f4e2m1, dtypes.f6e2m3, dtypes.f6e3m2, dtypes.i32,
)  # fmt: skip


def is_per_tensor(scale: TensorType | Value) -> bool:
    """Say whether a scale or a zero point is known to be one number for the whole tensor."""
    return scale.shape in ((), (1,))


def quantized(x: Value, zero_point: Value | None, dtype: DType, saturate: int = 1) -> Value:
    """Spell the last steps of quantising `x`, which is already divided by its scale. Ties round before the shift."""
    if dtype.is_float:
        if zero_point is not None:  # adding a zero would lose the sign of -0
            shift = cast(zero_point, x.dtype)
            x = Where(Equal(shift, 0.0), x, x + shift) if dtype.bits == 8 else x + shift
        return Cast(x, to=dtype, saturate=saturate)
    x = cast(x, dtypes.f64) if dtype.bits > 24 else x  # float32 cannot hold the limits
    low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return Cast(Clip(plus(Round(x), zero_point), float(low), float(low + (1 << dtype.bits) - 1)), to=dtype)


def _check_granularity(x: TensorType, scale: TensorType, zero_point: TensorType | None, axis: int, block: int) -> None:
    if require_count(block, "block_size", 0, 2**48) and not is_per_tensor(scale):
        axis = normalize_axis(axis, x.rank)
        require_shape(scale, "its scale", *x.shape[:axis], dims.ceildiv(x.shape[axis], block), *x.shape[axis + 1 :])
    elif not is_per_tensor(scale):
        require_rank(scale, "its scale, without a block_size,", 0, 1)
        broadcast_to(scale.shape, (x.shape[axis] if -x.rank <= axis < x.rank else 1,), "its scale")
    if is_per_tensor(scale):
        require_per_tensor(zero_point, "its zero point")
    else:
        require_shape(zero_point, "its zero point", *scale.shape)


def _over(x: Value, parameter: Value, axis: int, block: int) -> Value:
    """Shape a scale or a zero point so that it broadcasts against `x`."""
    if is_per_tensor(parameter) or not -x.rank <= axis < x.rank:
        return scalar(parameter)
    if block:
        return Gather(parameter, positions(x, size(x, axis)) / block, axis=axis)
    return along(parameter, axis, x.rank)


def _target(zero_point: TensorType | Value | None, output_dtype: DType | None) -> DType:
    return output_dtype or (u8 if zero_point is None else zero_point.dtype)


@op(dtypes={"x": (*FLOATS, i32), "scale": (*FLOATS, i32, f8e8m0)})
def QuantizeLinear(
    x: TensorType,
    scale: TensorType,
    zero_point: TensorType | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> TensorType:
    """saturate(round(x / scale) + zero_point), with one scale in all, for each index of `axis`, or for each block."""
    dtype = _target(zero_point, output_dtype)
    require_choice("its output's element type", dtype, QUANTIZED)
    require_choice("precision", precision, (None, *FLOATS))
    require_dtype(zero_point, "its zero point", dtype)
    _check_granularity(x, scale, zero_point, axis, block_size)
    return x.with_dtype(dtype)


@defines(QuantizeLinear)
def _(
    x: Value, scale: Value, zero_point: Value | None = None, *, axis: int, block_size: int, **attributes: Any
) -> Value:
    precision = attributes["precision"] or (scale.dtype if scale.dtype in FLOATS else f32)
    ratio = widen(cast(x, precision) / _over(x, cast(scale, precision), axis, block_size))
    shift = zero_point and _over(x, cast(zero_point, ratio.dtype), axis, block_size)
    return quantized(ratio, shift, _target(zero_point, attributes["output_dtype"]), attributes["saturate"])


@op(dtypes={"x": QUANTIZED, "scale": (*FLOATS, f8e8m0)})
def DequantizeLinear(
    x: TensorType,
    scale: TensorType,
    zero_point: TensorType | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> TensorType:
    """(x - zero_point) * scale, with one scale in all, for each index of `axis`, or for each block."""
    if (output_dtype or scale.dtype) not in FLOATS:
        raise SchemaError(f"it cannot give {output_dtype or scale.dtype}; set output_dtype to a type such as f32")
    require_dtype(zero_point, "its zero point", x.dtype)
    _check_granularity(x, scale, zero_point, axis, block_size)
    return x.with_dtype(output_dtype or scale.dtype)


@defines(DequantizeLinear)
def _(
    x: Value, scale: Value, zero_point: Value | None = None, *, axis: int, block_size: int, output_dtype: Any
) -> Value:
    factor = _over(x, widen(scale), axis, block_size)
    y = cast(x, factor.dtype)
    if zero_point is not None:
        y = y - _over(x, cast(zero_point, y.dtype), axis, block_size)
    return cast(y * factor, output_dtype or scale.dtype)


@layer(dtypes={"x": (f32,)})
def DynamicQuantizeLinear(x: Value) -> tuple[Value, Value, Value]:
    """Quantise to uint8 over the range of `x`, widened to hold zero. Gives the tensor, its scale and its zero point."""
    low, high = Min(ReduceMin(x, keepdims=0), 0.0), Max(ReduceMax(x, keepdims=0), 0.0)
    scale = Where(Equal(low, high), 1.0, (high - low) / 255.0)
    zero_point = Round(Clip(-low / scale, 0.0, 255.0))
    return quantized(x / scale, zero_point, u8), scale, Cast(zero_point, to=u8)
