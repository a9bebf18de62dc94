"""Matrix products and convolutions of quantised tensors. Their integer sums are exact."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import TensorType, f32, i32
from glassine.ir import Value, op
from glassine.ir.sizes import broadcast, broadcast_to, require_equal
from glassine.ops.cast import Cast
from glassine.ops.common import FLOATS, require_least_rank, require_rank
from glassine.ops.movement import Concat, Pad, Slice
from glassine.ops.nn.checks import BYTES, require_dtype, require_per_tensor
from glassine.ops.nn.convolution import Conv, convolve, convolved_shape
from glassine.ops.nn.quantization import QUANTIZED, is_per_tensor, quantized
from glassine.ops.nn.spelling import along, cast, defines, plus, scalar, size, widen
from glassine.ops.nn.window import Ints, sliding_window
from glassine.ops.shapes import Transpose
from glassine.ops.spelling import extents, quotient, ranked, reshape, vector

_EIGHT_BITS = tuple(dtype for dtype in QUANTIZED if dtype.bits == 8)

_EXACT_IN_FLOAT = 2**24 // 255**2
"""How many products of two byte differences float32 is sure to add without rounding."""

_MOST_SLICES = 256
"""ConvInteger is spelled with one Slice for each tap, so a larger kernel stays whole."""


def product_shape(a: TensorType, b: TensorType) -> Shape:
    """For a type rule: return the shape of `a @ b`."""
    require_least_rank(a, "its first factor", 1)
    require_least_rank(b, "its second factor", 1)
    require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], "its first factor has {} columns, but its second {} rows")
    return (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])


def by_row(parameter: Value) -> Value:
    """Shape a scale or a zero point of a first factor so that it broadcasts against that factor and the product."""
    return (
        scalar(parameter) if is_per_tensor(parameter) else along(parameter, 0, 2) if parameter.rank == 1 else parameter
    )


def by_column(parameter: Value) -> Value:
    """Do for a second factor what `by_row` does for a first."""
    return scalar(parameter) if is_per_tensor(parameter) else parameter


def _check_rows(parameter: TensorType | None, a: TensorType, what: str) -> None:
    if parameter is not None and not is_per_tensor(parameter):
        broadcast_to((*parameter.shape, 1) if parameter.rank == 1 else parameter.shape, (*a.shape[:-1], 1), what)


def _check_columns(parameter: TensorType | None, b: TensorType, what: str) -> None:
    if parameter is not None and not is_per_tensor(parameter):
        broadcast_to(parameter.shape, (*b.shape[:-2], 1, b.shape[-1]) if b.rank > 1 else (1,), what)


def _check_filters(parameter: TensorType | None, filters: Dim, what: str) -> None:
    if parameter is not None:
        require_rank(parameter, what, 0, 1)
        broadcast_to(parameter.shape, (filters,), what)


def _centered(x: np.ndarray, zero_point: np.ndarray | None, trailing: int) -> np.ndarray:
    """Subtract the zero point, a vector of which has `trailing` axes after it, in float64: exact, and BLAS has it."""
    if zero_point is None:
        return x.astype(float)
    shape = () if zero_point.size == 1 else zero_point.shape + (1,) * trailing * (zero_point.ndim == 1)
    return x.astype(float) - zero_point.reshape(shape)


@op(dtypes={"a": BYTES, "b": BYTES})
def MatMulInteger(
    a: TensorType, b: TensorType, a_zero_point: TensorType | None = None, b_zero_point: TensorType | None = None
) -> TensorType:
    """(a - a_zero_point) @ (b - b_zero_point) in int32.

    A zero point is one number, or a vector over the rows of `a` or the columns of `b`, or broadcasts to
    `[..., rows, 1]` or `[..., 1, columns]`.
    """
    shape = product_shape(a, b)
    require_dtype(a_zero_point, "a_zero_point", a.dtype)
    require_dtype(b_zero_point, "b_zero_point", b.dtype)
    _check_rows(a_zero_point, a, "a_zero_point")
    _check_columns(b_zero_point, b, "b_zero_point")
    return TensorType(i32, shape)


@MatMulInteger.reference
def _(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray | None = None, b_zero_point: np.ndarray | None = None
) -> np.ndarray:
    return (_centered(a, a_zero_point, 1) @ _centered(b, b_zero_point, 0)).astype(np.int64)


@op(
    dtypes=dict.fromkeys(("a", "b", "y_zero_point"), _EIGHT_BITS)
    | dict.fromkeys(("a_scale", "b_scale", "y_scale"), FLOATS)
)
def QLinearMatMul(
    a: TensorType,
    a_scale: TensorType,
    a_zero_point: TensorType,
    b: TensorType,
    b_scale: TensorType,
    b_zero_point: TensorType,
    y_scale: TensorType,
    y_zero_point: TensorType,
) -> TensorType:
    """Multiply two quantised matrices and quantise the product."""
    y = TensorType(y_zero_point.dtype, product_shape(a, b))
    require_dtype(a_zero_point, "a_zero_point", a.dtype)
    require_dtype(b_zero_point, "b_zero_point", b.dtype)
    for name, of_a, of_b, of_y in (
        ("scale", a_scale, b_scale, y_scale),
        ("zero_point", a_zero_point, b_zero_point, y_zero_point),
    ):
        _check_rows(of_a, a, f"a_{name}")
        _check_columns(of_b, b, f"b_{name}")
        _check_rows(of_y, y, f"y_{name}")
    return y


@defines(QLinearMatMul)
def _(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    if a.dtype.is_float or b.dtype.is_float:
        total = (widen(a) - by_row(widen(a_zero))) @ (widen(b) - by_column(widen(b_zero)))
    else:
        total = widen(MatMulInteger(a, b, a_zero, b_zero))
    factor = by_row(cast(a_scale, f32)) * by_column(cast(b_scale, f32)) / by_row(cast(y_scale, f32))
    return quantized(total * factor, by_row(y_zero), y_zero.dtype)


@op(dtypes={"x": BYTES, "w": BYTES})
def ConvInteger(
    x: TensorType,
    w: TensorType,
    x_zero_point: TensorType | None = None,
    w_zero_point: TensorType | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Convolve `x - x_zero_point` with `w - w_zero_point` in int32. The weights' zero point may differ by filter."""
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    shape = convolved_shape(x, w, None, group, kernel_shape=kernel_shape, **geometry)
    _check_zero_points(x, w, x_zero_point, w_zero_point)
    return TensorType(i32, shape)


def _check_zero_points(x: TensorType, w: TensorType, of_x: TensorType | None, of_w: TensorType | None) -> None:
    require_dtype(of_x, "x_zero_point", x.dtype)
    require_dtype(of_w, "w_zero_point", w.dtype)
    require_per_tensor(of_x, "x_zero_point")
    _check_filters(of_w, w.shape[0], "w_zero_point")


@ConvInteger.reference
def _(
    x: np.ndarray,
    w: np.ndarray,
    x_zero_point: np.ndarray | None = None,
    w_zero_point: np.ndarray | None = None,
    **attributes: Any,
) -> Any:
    return convolve(_centered(x, x_zero_point, 0), _centered(w, w_zero_point, w.ndim - 1), **attributes).astype(
        np.int64
    )


@ConvInteger.decomposition
@ranked
def _(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, group: int, **attributes: Any
) -> Value | None:
    if not w.tensor.is_static:
        return None
    filters, depth, x_zero = size(w, 0), math.prod(extents(w)[1:]), x_zero and scalar(x_zero)
    if group > 1 and depth <= _EXACT_IN_FLOAT:  # depthwise products are too small for a matrix kernel
        x = widen(x) if x_zero is None else widen(x) - widen(x_zero)
        w = (
            widen(w)
            if w_zero is None
            else widen(w) - (along(widen(w_zero), 0, w.rank) if w_zero.rank else widen(w_zero))
        )
        return Cast(Conv(x, w, group=group, **attributes), to=i32)
    window = sliding_window(x.shape[2:], w.shape[2:], **attributes)
    is_fixed = all(isinstance(n, int) for n in window.begins + window.ends)
    if not is_fixed or not dims.is_at_most(dims.prod(window.kernel), _MOST_SLICES):
        return None
    to_last, to_first = (0, *range(2, x.rank), 1), (0, x.rank - 1, *range(1, x.rank - 1))
    patches = _patches(Transpose(x, perm=to_last), x_zero, window, group)
    *outer, _, _ = extents(patches)
    w = reshape(Transpose(w, perm=to_last), group, filters // group, depth)
    if group == 1:
        w = Transpose(reshape(w, filters, depth), perm=(1, 0))
        return Transpose(MatMulInteger(reshape(patches, *outer, depth), w, x_zero, w_zero), perm=to_first)
    if w_zero is not None and not is_per_tensor(w_zero):
        w_zero = reshape(w_zero, group, 1, -1)
    rows = Transpose(reshape(patches, math.prod(outer), group, depth), perm=(1, 0, 2))
    y = MatMulInteger(rows, Transpose(w, perm=(0, 2, 1)), x_zero, w_zero)
    return Transpose(reshape(Transpose(y, perm=(1, 0, 2)), *outer, filters), perm=to_first)


def _patches(x: Value, fill: Value | None, window: Any, group: int) -> Value:
    """From `[batch, *sizes, channels]` to `[batch, *output, group, taps * channels / group]`."""
    if any(window.begins + window.ends):
        x = Pad(x, [0, *window.begins, 0, 0, *window.ends, 0], fill)
    *outer, channels = extents(x)
    x = reshape(x, *outer, group, quotient(channels, group))
    axes, parts = list(range(1, len(outer))), []
    for tap in itertools.product(*map(range, window.kernel)):
        starts = [k * gap for k, gap in zip(tap, window.dilations)]
        # A tap stops as far before the end as the last tap starts after it; counting from the end needs no sizes.
        stops = [start + 1 - extent or np.iinfo(np.int64).max for start, extent in zip(starts, window.extents)]
        parts.append(Slice(x, vector(*starts), vector(*stops), axes, list(window.strides)))
    return Concat(*parts, axis=-1) if len(parts) > 1 else parts[0]


@op(dtypes=dict.fromkeys(("x", "w", "y_zero_point"), BYTES) | dict.fromkeys(("x_scale", "w_scale", "y_scale"), (f32,)))
def QLinearConv(
    x: TensorType,
    x_scale: TensorType,
    x_zero_point: TensorType,
    w: TensorType,
    w_scale: TensorType,
    w_zero_point: TensorType,
    y_scale: TensorType,
    y_zero_point: TensorType,
    bias: TensorType | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> TensorType:
    """Convolve two quantised tensors, add an int32 bias whose scale is `x_scale * w_scale`, and quantise the result."""
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    shape = convolved_shape(x, w, bias, group, kernel_shape=kernel_shape, **geometry)
    _check_zero_points(x, w, x_zero_point, w_zero_point)
    _check_filters(w_scale, w.shape[0], "w_scale")
    require_dtype(bias, "its bias", i32)
    for given, name in ((x_scale, "x_scale"), (y_scale, "y_scale"), (y_zero_point, "y_zero_point")):
        require_per_tensor(given, name)
    return TensorType(y_zero_point.dtype, shape)


@defines(QLinearConv)
def _(*inputs: Any, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = inputs[8] if len(inputs) > 8 else None
    total = plus(ConvInteger(x, w, x_zero, w_zero, **attributes), bias and along(bias, 1, x.rank))
    factor = scalar(x_scale) * w_scale / scalar(y_scale)
    factor = scalar(factor) if is_per_tensor(factor) else along(factor, 1, x.rank)
    return quantized(widen(total) * factor, scalar(y_zero), y_zero.dtype)
