"""Resize.

Source coordinates are exact fractions, so a tie between two neighbours is always seen as one. The exception is a scale
that float32 had to round, such as 0.7: the size, and which neighbour is nearest, then depend on how the arithmetic
rounds, and both are computed in float32 as ONNX Runtime does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, f32, i64
from glassine.errors import SchemaError, ShapeError
from glassine.ir import fresh, op
from glassine.ir.sizes import normalize_axes, require_equal
from glassine.ops.common import FLOATS, require_choice
from glassine.ops.nn.arrays import wide
from glassine.ops.nn.checks import listed_sizes, require_numbers, require_shape

_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)  # fmt: skip

_NEAREST = {  # of the coordinate n / d
    "round_prefer_floor": lambda n, d: (2 * n + d - 1) // (2 * d),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: (n + d - 1) // d,
}

_SYMBOLIC_TERMS = 1 << 48
"""A scale whose fraction has greater terms does not multiply a symbolic size: that could overflow 64 bits."""

_EXACT_DENOMINATOR = 16
"""Multiples of one over this are exact scales: float32 gives the same sizes for them, up to a million."""

PIXEL_CENTRES = {
    "half_pixel": (0.5, 0.5),
    "half_pixel_symmetric": (0.5, 0.5),
    "pytorch_half_pixel": (0.5, 0.5),
    "asymmetric": (0.0, 0.0),
    "tf_half_pixel_for_nn": (0.5, 0.0),
}
"""`(before, after)` in the coordinate `(o + before) / scale - after`."""

ROUNDS_UP_ABOVE = {"round_prefer_floor": 0.5 + 1e-6, "round_prefer_ceil": 0.5 - 1e-6, "floor": 1.0, "ceil": 0.0}
"""The fraction above which a float32 coordinate takes the next element. Within 1e-6 of a half is a tie."""


@dataclass(frozen=True)
class Samples:
    """How one axis is resized: `y[o] = sum(weights[o, t] * x[indices[o, t]] for each tap t)`."""

    indices: np.ndarray
    """int64 `[output, taps]`, all within the input."""
    weights: np.ndarray
    """float64 `[output, taps]`."""
    outside: np.ndarray
    """bool `[output]`: the positions that take the extrapolation value instead."""


def exact_scale(scale: float) -> Fraction:
    """Return a simple fraction that rounds to the float32 `scale`: what 0.7 or 224 / 375 stood for before rounding."""
    stored = _stored_scale(scale)
    simpler = (stored.limit_denominator(10**digits) for digits in range(7))
    return next((fraction for fraction in simpler if np.float32(float(fraction)) == np.float32(scale)), stored)


def stored_scales(scales: np.ndarray | None, rank: int, axes: Sequence[int] | None) -> dict[int, float]:
    """Return the entries of the input `scales` by axis, or none if it is left out or empty."""
    return {} if scales is None else dict(zip(_named_axes(axes, rank), scales.ravel().tolist()))


def is_rounded(scale: float) -> bool:
    """Say whether sizes and nearest neighbours are computed from this stored scale in float32."""
    return _stored_scale(scale).denominator > _EXACT_DENOMINATOR


def picks_in_float32(scale: float, *, mode: str, coordinate_transformation_mode: str, **_: Any) -> bool:
    """Say whether a Resize with these attributes finds neighbours by dividing by `scale` in float32."""
    divides = coordinate_transformation_mode not in ("align_corners", "tf_crop_and_resize")
    return mode == "nearest" and divides and is_rounded(scale)


def _stored_scale(scale: float) -> Fraction:
    if not 0 < scale < math.inf:
        raise ShapeError(f"its scales must be positive, not {scale}")
    return Fraction(float(scale))


def _nearest_in_float32(
    size: int, output: int, scale: float, *, coordinate_transformation_mode: str, nearest_mode: str, **_: Any
) -> Samples:
    """Like `resize_samples`, where `picks_in_float32`."""
    o, factor = np.arange(output, dtype=np.float32), np.float32(scale)
    if coordinate_transformation_mode == "half_pixel_symmetric" and output:
        offset = np.float32(size) / 2 * (1 - np.float32(output) / (factor * np.float32(size)))
        place = (offset + (o.astype(float) + 0.5) / factor - 0.5).astype(np.float32)
    elif coordinate_transformation_mode == "pytorch_half_pixel" and output == 1:
        place = o
    else:
        before, after = PIXEL_CENTRES[coordinate_transformation_mode]
        place = (o + before) / factor - after
    left = np.floor(place)
    nearest = left.astype(np.int64) + (place - left > np.float32(ROUNDS_UP_ABOVE[nearest_mode]))
    return Samples(np.clip(nearest, 0, size - 1)[:, None], np.ones((output, 1)), np.zeros(output, bool))


def resize_samples(
    size: int,
    output: int,
    scale: Fraction | None = None,
    roi: tuple[float, float] = (0.0, 1.0),
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    **_: Any,
) -> Samples:
    """Say how an axis of `size` becomes one of `output`; `scale` defaults to their ratio. Takes Resize's attributes."""
    if output == 0:
        return Samples(np.zeros((0, 1), np.int64), np.zeros((0, 1)), np.zeros(0, bool))
    scale = scale or Fraction(output, size)
    slope, start = source_line(coordinate_transformation_mode, size, output, scale, roi)
    denominator = math.lcm(slope.denominator, start.denominator)
    rise, base = int(slope * denominator), int(start * denominator)
    fits = abs(rise) * output + abs(base) + denominator < 2**60
    numerators = np.arange(output, dtype=np.int64 if fits else object) * rise + base
    outside = np.zeros(output, bool)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        # The region's ends are rounded numbers, so one that is meant to meet the border may miss it by a hair.
        outside = np.abs((numerators / denominator).astype(float) - (size - 1) / 2) > (size - 1) * (0.5 + 2e-8)
        numerators = np.where(outside, 0, numerators)
    if mode == "nearest":
        nearest = _NEAREST[nearest_mode](numerators, denominator).astype(np.int64)
        return Samples(np.clip(nearest, 0, size - 1)[:, None], np.ones((output, 1)), outside)
    squeeze = min(float(scale), 1.0) if antialias else 1.0
    reach = math.ceil((1 if mode == "linear" else 2) / squeeze)
    offsets = np.arange(1 - reach, reach + 1)
    indices = (numerators // denominator).astype(np.int64)[:, None] + offsets
    distances = np.abs(offsets - (numerators % denominator / denominator).astype(float)[:, None]) * squeeze
    weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, cubic_coeff_a)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    total = weights.sum(axis=1, keepdims=True)
    return Samples(np.clip(indices, 0, size - 1), weights / np.where(total == 0, 1, total), outside)


def source_line(
    transformation: str, size: int, output: int, scale: Fraction, roi: tuple[float, float] = (0.0, 1.0)
) -> tuple[Fraction, Fraction]:
    """Return `(slope, start)`: output position `o` lies at `slope*o + start` in the input."""
    if transformation in ("align_corners", "tf_crop_and_resize"):
        cropped = transformation == "tf_crop_and_resize"
        low, high = (Fraction(float(end)) * (size - 1) for end in (roi if cropped else (0, 1)))
        return ((high - low) / (output - 1), low) if output > 1 else (Fraction(0), (low + high) / 2 * cropped)
    step = 1 / scale
    starts = {
        "half_pixel": (step - 1) / 2,
        "half_pixel_symmetric": (step - 1 + size - output * step) / 2,
        "pytorch_half_pixel": (step - 1) / 2 * (output > 1),
        "asymmetric": Fraction(0),
        "tf_half_pixel_for_nn": step / 2,
    }
    return step, starts[transformation]


def resized_axes(
    shape: Sequence[int],
    roi: np.ndarray | None,
    scales: np.ndarray | None,
    sizes: np.ndarray | None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> dict[int, Samples]:
    """Return the samples of each axis that a Resize with these inputs and attributes changes."""
    named = _named_axes(axes, len(shape))
    before = [shape[axis] for axis in named]
    stored = stored_scales(scales, len(shape), axes)
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if stored:
        factors = [exact_scale(scale) for scale in stored.values()]
        after = list(dims.fixed(map(_scaled, before, stored.values())))
        if after == before and not crops:
            return {}
    else:
        assert sizes is not None
        after, factors = _fitted(before, sizes.tolist(), keep_aspect_ratio_policy)
    regions = [(0.0, 1.0)] * len(named)
    if crops and roi is not None and roi.size:
        regions = list(zip(*roi.astype(float).reshape(2, -1).tolist()))
    return {
        axis: _nearest_in_float32(size, output, stored[axis], **attributes)
        if stored and picks_in_float32(stored[axis], **attributes)
        else resize_samples(size, output, factor, region, **attributes)
        for axis, size, output, factor, region in zip(named, before, after, factors, regions)
        if (output, factor, region) != (size, 1, (0, 1))
    }


def axis_scales(
    x: TensorType,
    y: TensorType,
    scales: TensorType | None,
    sizes: TensorType | None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> dict[int, tuple[Dim, Dim]] | None:
    """Return the scale of each axis that may change, as numerator and denominator, or `None` if it depends on data."""
    named = _named_axes(axes, x.rank)
    before: list[Any] = [x.shape[axis] for axis in named]
    ratios: list[tuple[Dim, Dim]]
    if sizes is None or sizes.size == 0:
        if scales is None or scales.constant is None:
            return None
        ratios = [exact_scale(scale).as_integer_ratio() for scale in scales.constant.tolist()]
    elif keep_aspect_ratio_policy == "stretch":
        ratios = [(y.shape[axis], size) for axis, size in zip(named, before)]
    elif sizes.constant is not None and all(isinstance(size, int) for size in before):
        ratios = [
            scale.as_integer_ratio() for scale in _fitted(before, sizes.constant.tolist(), keep_aspect_ratio_policy)[1]
        ]
    else:
        return None
    return {axis: (p, q) for axis, (p, q) in zip(named, ratios) if p != q}


@op(dtypes={"roi": FLOATS, "scales": (f32,), "sizes": (i64,)})
def Resize(
    x: TensorType,
    roi: TensorType | None = None,
    scales: TensorType | None = None,
    sizes: TensorType | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> TensorType:
    """Resample `axes` by `scales` or to `sizes`. An empty `roi`, `scales` or `sizes` counts as left out."""
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, _NEAREST)
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS)
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    require_numbers(cubic_coeff_a=cubic_coeff_a, extrapolation_value=extrapolation_value)
    if mode != "nearest" and x.dtype.kind in ("string", "bool"):
        raise ShapeError(f"{x.dtype} elements cannot be interpolated")
    roi, scales, sizes = (None if given is None or given.size == 0 else given for given in (roi, scales, sizes))
    named = _named_axes(axes, x.rank)
    before = [x.shape[axis] for axis in named]
    if coordinate_transformation_mode == "tf_crop_and_resize":
        require_shape(roi, "roi", 2 * len(named))
    if sizes is not None:
        if scales is not None:
            require_equal(scales.size, 0, "it takes scales or sizes, not both")
        after = _sized(before, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        require_shape(scales, "scales", len(named))
        factors = [None] * len(named) if scales.constant is None else scales.constant.tolist()
        after = [_scaled(size, factor) for size, factor in zip(before, factors)]
    else:
        raise SchemaError("it needs either scales or sizes")
    changed = dict(zip(named, after))
    return x.with_shape(tuple(changed.get(axis, size) for axis, size in enumerate(x.shape)))


@Resize.reference
def _(
    x: np.ndarray,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    **attributes: Any,
) -> np.ndarray:
    changes = resized_axes(x.shape, roi, scales, sizes, **attributes)
    dtype, nearest = DType.of(x.dtype), attributes["mode"] == "nearest"
    y = x if nearest or dtype.kind == "complex" else x.astype(float) if dtype.is_integer else wide(x)
    for axis, samples in changes.items():
        y = y.take(samples.indices[:, 0], axis) if nearest else _interpolate(y, axis, samples)
    for axis, samples in changes.items():
        if samples.outside.any():
            y[(slice(None),) * axis + (samples.outside,)] = attributes["extrapolation_value"]
    if dtype.is_integer and not nearest:
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y


def _interpolate(x: np.ndarray, axis: int, samples: Samples) -> np.ndarray:
    weights = samples.weights.T.astype(x.dtype).reshape(samples.weights.shape[::-1] + (1,) * (x.ndim - axis - 1))
    terms = (x.take(indices, axis) * weight for indices, weight in zip(samples.indices.T, weights))
    return functools.reduce(np.add, terms)


def _cubic(t: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic convolution kernel at the distances `t`."""
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, np.where(t < 2, a * (t - 1) * (t - 2) ** 2, 0))


def _named_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    return normalize_axes(axes or range(rank), rank)


def _scaled(size: Dim, scale: float | None) -> Dim:
    """Return floor(size * scale), where `None` is a scale that depends on data."""
    if scale is None:
        return fresh()
    p, q = _stored_scale(scale).as_integer_ratio()
    if not isinstance(size, int) and max(p, q) > _SYMBOLIC_TERMS:
        return fresh()
    return (dims.float_product(size, p) if is_rounded(scale) else size * p) // q


def _sized(before: Sequence[Any], sizes: TensorType, policy: str) -> Sequence[Dim]:
    if policy != "stretch":
        require_shape(sizes, "sizes", len(before))
        if sizes.constant is None or not all(isinstance(size, int) for size in before):
            return [fresh() for _ in before]
    wanted = listed_sizes(sizes, "sizes", len(before))
    if policy != "stretch":
        return _fitted(before, dims.fixed(wanted), policy)[0]
    for size, output in zip(before, wanted):
        if size != output and sizes.sizes is not None:  # otherwise this is checked when the sizes are known
            require_equal(dims.if_zero(size, output, 0), 0, "an empty axis cannot be resized to {}", output)
    return wanted


def _fitted(before: Sequence[int], wanted: Sequence[int], policy: str) -> tuple[list[int], list[Fraction]]:
    """Return the sizes and the scales that `policy` makes of the `wanted` sizes."""
    factors = [Fraction(output, size) if size else Fraction(1) for size, output in zip(before, wanted)]
    if policy == "stretch":
        return list(wanted), factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [math.floor(size * factor + Fraction(1, 2)) for size in before], [factor] * len(before)
