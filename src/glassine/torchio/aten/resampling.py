"""Interpolation. Only an exported program keeps it whole: `torch.compile` turns it into gathers before we see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import f32, i64
from glassine.ir import Value
from glassine.torchio.aten.movement import count
from glassine.torchio.aten.table import Call, cast, fixed, require, size, translates, vector


@translates("grid_sampler_2d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    names = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return ops.GridSample(x, grid, align_corners=int(align_corners), **names)


def _scales(factors: list[float]) -> np.ndarray:
    return np.array([1, 1, *fixed(factors)], np.float32)


@translates("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(call: Call, x: Value, sizes: Any, factors: list[float] | None) -> Value:
    if factors and all(factor in (1, 2, 4, 8) for factor in factors):
        settings = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return ops.Resize(x, None, _scales(factors), **settings)
    for axis in range(2, x.rank):  # PyTorch rounds the step to f32, which decides some of the pixels
        old, new = cast(size(x, axis), i64), call.shape[axis]
        step = cast(1 / factors[axis - 2], f32) if factors else cast(old, f32) / cast(new, f32)
        x = ops.Gather(x, ops.Min(cast(cast(count(new), f32) * step, i64), old - 1), axis=axis)
    return x


def _interpolation(mode: str) -> Callable[..., Value]:
    def translation(call: Call, x: Value, sizes: Any, align_corners: bool, factors: list[float] | None) -> Value:
        require(x.dtype.is_float, "it interpolates integers")
        settings = {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
        if factors and not align_corners:  # they then map the coordinates, in place of the ratio of the sizes
            return ops.Resize(x, None, _scales(factors), **settings)
        return ops.Resize(x, None, None, vector(call.shape), **settings)

    return translation


translates("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(_interpolation("linear"))
translates("upsample_bicubic2d.vec")(_interpolation("cubic"))
