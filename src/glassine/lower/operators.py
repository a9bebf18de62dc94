"""The operators that only the back end knows. Rewrites bring them in, and kernels take them."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import DType, TensorType, f32, i8, i32, u8, u16
from glassine.ir import op
from glassine.ir.op import INTERNAL
from glassine.kernels.elementwise.formula import Call, Literal
from glassine.ops.nn.convolution import convolve, convolved_shape
from glassine.ops.nn.integer import product_shape
from glassine.ops.nn.microsoft_attention import GroupQueryAttention
from glassine.ops.nn.window import Ints

MIDDLE_BYTE = 128


@op(domain=INTERNAL)
def Sizes(*, dtype: DType, contents: np.ndarray) -> TensorType:
    """A small tensor of symbolic sizes. It reads nothing: the runtime knows every symbol."""
    return TensorType(dtype, contents.shape, contents)


@op(domain=INTERNAL)
def Widened(*, value: np.ndarray, to: DType) -> TensorType:
    """A constant cast to a wider type, which is done only as it is packed."""
    return TensorType(to, value.shape)


Widened.reference(lambda *, value, to: value.astype(to.numpy))


@op(domain=INTERNAL)
def Kept(x: TensorType) -> TensorType:
    """`x` itself, but in memory: nothing fuses across it."""
    return x.with_shape(x.shape)


Kept.reference(lambda x: x)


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


@op(domain=INTERNAL, dtypes={"x": (f32,)})
def StandardizeGroups(x: TensorType, *, groups: int, epsilon: float) -> TensorType:
    """GroupNormalization with no scale and no bias."""
    return x.with_shape(x.shape)


@StandardizeGroups.reference
def _(x: np.ndarray, *, groups: int, epsilon: float) -> np.ndarray:
    scale, bias = np.ones(x.shape[1], x.dtype), np.zeros(x.shape[1], x.dtype)
    return ops.GroupNormalization.kernels["cpu"](x, scale, bias, num_groups=groups, epsilon=epsilon)


@op(domain=INTERNAL, dtypes={"a": (u8,), "b": (i8,)})
def ByteMatMul(a: TensorType, b: TensorType) -> TensorType:
    """a @ b in int32."""
    return TensorType(i32, product_shape(a, b))


@ByteMatMul.reference
def _(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a.astype(float) @ b.astype(float)).astype(np.int64)


@op(domain=INTERNAL, dtypes={"a": (u8,), "b": (u8, i8), "alpha": (u8,), "beta": (u8, i8)})
def CenteredMatMul(a: TensorType, b: TensorType, alpha: TensorType, beta: TensorType, *, sharing: int) -> TensorType:
    """(a - alpha) @ (b - beta) in int32, with scalar zero points. Each matrix of `b` serves `sharing` of `a`."""
    repeated = b if sharing == 1 else b.with_shape((*b.shape[:-3], b.shape[-3] * sharing, *b.shape[-2:]))
    return TensorType(i32, product_shape(a, repeated))


@CenteredMatMul.reference
def _(a: np.ndarray, b: np.ndarray, alpha: np.ndarray, beta: np.ndarray, *, sharing: int) -> np.ndarray:
    repeated = b if sharing == 1 else np.repeat(b, sharing, -3)
    return ((a.astype(float) - alpha) @ (repeated.astype(float) - beta)).astype(np.int64)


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


@op(domain=INTERNAL, dtypes={"x": (f32,)})
def ExpandedConv(
    x: TensorType, w: TensorType, bias: TensorType, expansion: TensorType, offsets: TensorType, *,
    activation: Any, group: int, auto_pad: str, dilations: Ints, pads: Ints, strides: Ints,
) -> TensorType:  # fmt: skip
    """Conv(activation(Conv(x, expansion, offsets)), w, bias), pointwise and then depthwise.

    The activation is the terms of a formula.
    """
    wide = x.with_shape((x.shape[0], group, *x.shape[2:]))
    shape = convolved_shape(wide, w, bias, group, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    return x.with_shape(shape)


@ExpandedConv.reference
def _(x: Any, w: Any, bias: Any, expansion: Any, offsets: Any, *, activation: Any, **geometry: Any) -> Any:
    wide = np.einsum("nchw,fc->nfhw", x, expansion[:, :, 0, 0]) + offsets[:, None, None]
    values: list[Any] = []
    for term in activation:
        if isinstance(term, Call):
            arguments = (None if index is None else values[index] for index in term.arguments)
            values.append(getattr(ops, term.function).kernels["cpu"](*arguments, **dict(term.attributes)))
        else:
            values.append(np.array(term.value, np.float32) if isinstance(term, Literal) else wide)
    return ops.Conv.kernels["cpu"](values[-1], w, bias, kernel_shape=None, **geometry)


@op(domain=INTERNAL, dtypes={"x": (f32,)}, elementwise=True)
def RoundToBytes(x: TensorType, *, zero: int, to: DType) -> TensorType:
    """saturate(round(x) + zero)."""
    return TensorType(to, x.shape)


@RoundToBytes.reference
def _(x: np.ndarray, *, zero: int, to: DType) -> Any:
    low, high = byte_limits(to)
    return np.fmin(np.fmax(np.rint(x) + zero, low), high).astype(to.numpy)


def byte_limits(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest byte of a type."""
    return (0, 255) if dtype is u8 else (-128, 127)


@op(domain=INTERNAL, dtypes={"x": (f32,)})
def QuantizeRows(x: TensorType, *, factor: float, least: float) -> tuple[TensorType, TensorType]:
    """Give round(x / step) + 128 and the step, which is factor * max |x| + least for each row."""
    return TensorType(u8, x.shape), TensorType(f32, (*x.shape[:-1], 1))


@QuantizeRows.reference
def _(x: np.ndarray, *, factor: float, least: float) -> tuple[np.ndarray, np.ndarray]:
    step = np.abs(x).max(-1, keepdims=True) * factor + least
    return np.fmin(np.fmax(np.rint(x * (1 / step)) + MIDDLE_BYTE, 0), 255).astype(np.uint8), step


@op(domain=INTERNAL, side_effects=True)
def AttendInPlace(
    q: TensorType, k: TensorType | None = None, v: TensorType | None = None, keys: TensorType | None = None,
    values: TensorType | None = None, last: TensorType | None = None, total: TensorType | None = None,
    cos: TensorType | None = None, sin: TensorType | None = None, positions: TensorType | None = None, *, settings: Any,
) -> TensorType:  # fmt: skip
    """GroupQueryAttention that writes the new tokens into the caches that it is given. Without room, it gives zeros."""
    schema = GroupQueryAttention.schema
    assert schema is not None and schema.infer is not None
    return schema.infer(q, k, v, keys, values, last, total, cos, sin, positions, **dict(settings))[0]


@AttendInPlace.reference
def _(*inputs: Any, settings: Any) -> Any:
    """The result alone, for checking a run: a reference may not write to its inputs."""
    return GroupQueryAttention.kernels["cpu"](*inputs, **dict(settings))[0]
