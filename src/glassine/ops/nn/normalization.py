"""Layers that rescale a tensor by statistics of its own, or by recorded ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType
from glassine.errors import SchemaError
from glassine.ir import Value, op
from glassine.ir.sizes import broadcast_to, common_dtype, normalize_axes, normalize_axis
from glassine.ops.arithmetic import Equal, Where
from glassine.ops.common import FLOATS, require_choice, require_least_rank
from glassine.ops.nn.arrays import mean, per_channel, wide
from glassine.ops.nn.checks import divide_evenly, first, require_count, require_numbers, require_shape
from glassine.ops.nn.pooling import AveragePool
from glassine.ops.nn.spelling import along, cast, constant, layer, widen
from glassine.ops.reduce import ReduceMean, ReduceSum
from glassine.ops.spelling import extents, quotient, ranked, reshape
from glassine.ops.unary import Abs, Reciprocal, Sqrt

EPSILON = float(np.float32(1e-5))
"""ONNX's default, as a file holds it."""


def _moments(x: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance. Subtracting the mean first keeps a small spread from cancelling away."""
    center = mean(x, axes)
    return center, mean(np.square(x - center), axes)


def _trailing(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, rank), rank))


def _stash(stash_type: int) -> DType:
    require_choice("stash_type", stash_type, [dtype.code for dtype in FLOATS])
    return DType.of(stash_type)


@op(dtypes=dict.fromkeys(("x", "scale", "bias", "running_mean", "running_variance"), FLOATS))
def BatchNormalization(
    x: TensorType,
    scale: TensorType,
    bias: TensorType,
    running_mean: TensorType,
    running_variance: TensorType,
    *,
    epsilon: float = EPSILON,
    momentum: float = float(np.float32(0.9)),
    training_mode: int = 0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """Standardise each channel by the running statistics or, in training, by the batch's, which then update them."""
    require_least_rank(x, "its input", 1)
    require_numbers(epsilon=epsilon, momentum=momentum)
    for name, given in {"scale": scale, "bias": bias, "mean": running_mean, "variance": running_variance}.items():
        require_shape(given, f"its {name}", x.shape[1] if x.rank > 1 else 1)
    if outputs != 1 and not training_mode:
        raise SchemaError("it has running statistics to give only in training_mode")
    return first((x, running_mean, running_variance), outputs)


@BatchNormalization.reference
def _(x: np.ndarray, *vectors: np.ndarray, epsilon: float, momentum: float, training_mode: int, outputs: int) -> Any:
    scale, bias, *running = (per_channel(vector, x.ndim) for vector in vectors)
    center, variance = current = _moments(wide(x), (0, *range(2, x.ndim))) if training_mode else running
    updated = [old.ravel() * momentum + new.ravel() * (1 - momentum) for old, new in zip(running, current)]
    return ((wide(x) - center) * (scale / np.sqrt(variance + epsilon)) + bias, *updated)[:outputs]


@BatchNormalization.decomposition
@ranked
def _(x: Value, *vectors: Value, epsilon: float, momentum: float, training_mode: int, outputs: int) -> Any:
    y, channel = widen(x), min(1, x.rank - 1)
    scale, bias, center, variance = (cast(vector, y.dtype) for vector in vectors)
    if not training_mode:
        factor = scale / Sqrt(variance + float(epsilon))
        return cast(y * along(factor, channel, x.rank) + along(bias - center * factor, channel, x.rank), x.dtype)
    axes, keepdims = [0, *range(2, x.rank)], int(x.rank == 1)
    new_center = ReduceMean(y, axes, keepdims=keepdims)
    y = y - along(new_center, channel, x.rank)
    new_variance = ReduceMean(y * y, axes, keepdims=keepdims)
    y = y * along(scale / Sqrt(new_variance + float(epsilon)), channel, x.rank) + along(bias, channel, x.rank)
    pairs = zip((center, variance), (new_center, new_variance), vectors[2:])
    updated = [cast(old * float(momentum) + new * (1.0 - momentum), like.dtype) for old, new, like in pairs]
    return (cast(y, x.dtype), *updated)[:outputs]


@op(dtypes={"x": FLOATS})
def LayerNormalization(
    x: TensorType,
    scale: TensorType,
    bias: TensorType | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """Standardise over the axes from `axis` on. The optional outputs are the mean and 1 / the standard deviation.

    `scale` and `bias` need only broadcast to `x`: they may be smaller than a row, or differ from row to row.
    """
    common_dtype((x, scale, bias))
    require_numbers(epsilon=epsilon)
    axis = normalize_axis(axis, x.rank)
    broadcast_to(scale.shape, x.shape, "its scale")
    if bias is not None:
        broadcast_to(bias.shape, x.shape, "its bias")
    statistic = TensorType(_stash(stash_type), x.shape[:axis] + (1,) * (x.rank - axis))
    return first((x, statistic, statistic), outputs)


@LayerNormalization.reference
def _(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int,
    **_: Any,
) -> Any:
    center, variance = _moments(wide(x), _trailing(axis, x.ndim))
    inverse = 1 / np.sqrt(variance + epsilon)
    y = (wide(x) - center) * inverse * wide(scale)
    return (y if bias is None else y + wide(bias), center, inverse)[:outputs]


@LayerNormalization.decomposition
@ranked
def _(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int, outputs: int
) -> Any:
    axes, y = list(_trailing(axis, x.rank)), widen(x)
    center = ReduceMean(y, axes)
    y = y - center
    deviation = Sqrt(ReduceMean(y * y, axes) + float(epsilon))
    y = y / deviation * widen(scale)
    y = cast(y if bias is None else y + widen(bias), x.dtype)
    if outputs == 1:
        return y
    return (y, cast(center, _stash(stash_type)), cast(Reciprocal(deviation), _stash(stash_type)))[:outputs]


@op(dtypes={"x": FLOATS, "scale": FLOATS})
def RMSNormalization(
    x: TensorType, scale: TensorType, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> TensorType:
    """Divide by the root mean square over the axes from `axis` on. `scale` broadcasts, and gives the result's dtype."""
    normalize_axis(axis, x.rank)
    require_numbers(epsilon=epsilon)
    _stash(stash_type)
    broadcast_to(scale.shape, x.shape, "its scale")
    return x.with_dtype(scale.dtype)


@RMSNormalization.reference
def _(x: np.ndarray, scale: np.ndarray, *, axis: int, epsilon: float, stash_type: int) -> np.ndarray:
    return wide(x) / np.sqrt(mean(np.square(wide(x)), _trailing(axis, x.ndim)) + epsilon) * wide(scale)


@RMSNormalization.decomposition
@ranked
def _(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    y = widen(x)
    y = y / Sqrt(ReduceMean(y * y, list(_trailing(axis, x.rank))) + float(epsilon))
    return cast(y * cast(scale, y.dtype), scale.dtype)


def _check_channels(x: TensorType, scale: TensorType, bias: TensorType, epsilon: float, least_rank: int) -> None:
    common_dtype((x, scale, bias))
    require_least_rank(x, "its input", least_rank)
    require_shape(scale, "its scale", x.shape[1])
    require_shape(bias, "its bias", x.shape[1])
    require_numbers(epsilon=epsilon)


def _standardized(x: Value, epsilon: float) -> Value:
    """Standardise over every axis but the first two."""
    return LayerNormalization(x, constant([1], x), axis=2, epsilon=epsilon)


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return cast(x * along(widen(scale), 1, x.rank) + along(widen(bias), 1, x.rank), scale.dtype)


@op(dtypes={"x": FLOATS})
def InstanceNormalization(
    x: TensorType, scale: TensorType, bias: TensorType, *, epsilon: float = EPSILON
) -> TensorType:
    """Standardise each channel of each image."""
    _check_channels(x, scale, bias, epsilon, 3)
    return x


@InstanceNormalization.reference
def _(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, epsilon: float) -> np.ndarray:
    center, variance = _moments(wide(x), _trailing(2, x.ndim))
    return (wide(x) - center) / np.sqrt(variance + epsilon) * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@InstanceNormalization.decomposition
@ranked
def _(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return _affine(_standardized(widen(x), epsilon), scale, bias)


@op(dtypes={"x": FLOATS})
def GroupNormalization(
    x: TensorType,
    scale: TensorType,
    bias: TensorType,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> TensorType:
    """Standardise each group of channels of each image, then scale and shift each channel."""
    _check_channels(x, scale, bias, epsilon, 2)
    _stash(stash_type)
    divide_evenly(x.shape[1], require_count(num_groups, "num_groups"), "its channels")
    return x


@GroupNormalization.reference
def _(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, num_groups: int, epsilon: float, **_: Any) -> np.ndarray:
    groups = wide(x).reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    center, variance = _moments(groups, _trailing(2, groups.ndim))
    y = ((groups - center) / np.sqrt(variance + epsilon)).reshape(x.shape)
    return y * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@GroupNormalization.decomposition
@ranked
def _(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int) -> Value:
    batch, channels, *rest = extents(x)
    groups = reshape(widen(x), batch, num_groups, quotient(channels, num_groups), *rest)
    return _affine(reshape(_standardized(groups, epsilon), batch, channels, *rest), scale, bias)


@layer(dtypes={"x": FLOATS})
def MeanVarianceNormalization(x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """Subtract the mean over `axes` and divide by the standard deviation, to which `epsilon` is added."""
    over, y = list(normalize_axes(axes, x.rank)), widen(x)
    y = y - ReduceMean(y, over)
    return cast(y / (Sqrt(ReduceMean(y * y, over)) + float(epsilon)), x.dtype)


@layer(dtypes={"x": FLOATS})
def LpNormalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """Divide by the 1-norm or the 2-norm along `axis`. A vector of zeros stays as it is."""
    require_choice("p", p, (1, 2))
    y = widen(x)
    norm = ReduceSum(Abs(y), [axis]) if p == 1 else Sqrt(ReduceSum(y * y, [axis]))
    return cast(Where(Equal(norm, 0.0), 0.0, y / norm), x.dtype)


@layer(dtypes={"x": FLOATS})
def LRN(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    """Damp each element by the mean square of its `size` neighbours across channels."""
    require_least_rank(x, "its input", 2)
    require_count(size, "size")
    y, (batch, channels, *rest) = widen(x), extents(x)
    squares = reshape(y * y, batch, 1, channels, math.prod(rest))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    local = AveragePool(squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    return cast(y / (reshape(local, batch, channels, *rest) * float(alpha) + float(bias)) ** float(beta), x.dtype)
