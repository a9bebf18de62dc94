"""Whether a convolution uses Winograd's algorithm, and with which tiles."""

from __future__ import annotations

import itertools
import math
from typing import Any

from glassine import dims
from glassine.dtypes import f32, i16
from glassine.jit import Tensor, target
from glassine.kernels import tiles, toom_cook
from glassine.kernels.formula import Destination
from glassine.kernels.toom_cook import Axis
from glassine.kernels.winograd import transform_weights, winograd
from glassine.lower.arithmetic import weights_need_plain_sums
from glassine.lower.geometry import Convolution

# The cost model, in cycles of one core; fitted on resnet50, in f32 and int8, and piper.
_TRANSFORM_CYCLES = 2.5  # for a vector, for each axis
_BYTES_PER_CYCLE = 3.5  # of weights from main memory
_LEAST_CHANNELS = 8


def tiling(problem: Convolution, rival: float) -> tuple[Axis, ...] | None:
    """Return the tiles that are expected to be fastest, if they beat the direct sum.

    That multiplies `rival` times as fast as Winograd's products do, which are of f32, or of i16 for bytes.
    """
    window, w, rank = problem.window, problem.weights.constant, len(problem.window.kernel)
    if problem.groups > 1 or w is None or rank > 2 or set(window.strides) != {1} or problem.channels < _LEAST_CHANNELS:
        return None
    exact = problem.image.dtype is not f32
    if not exact and (problem.builder.draft.exact or problem.image in problem.builder.shared.raw):
        return None
    inputs, outputs = problem.channels, dims.estimate(dims.round_up(len(w), tiles.width(len(w))))
    words = outputs * (inputs / tiles.per_word(i16) if exact else inputs)
    images = dims.estimate(problem.image.shape[0], 1)

    def cycles(places: dims.Dim, products: Any, transforms: int) -> float:
        multiplying = words / 2 + transforms * _TRANSFORM_CYCLES * (inputs + outputs)
        computing = images * dims.estimate(places, 256) * products * multiplying / target().lanes
        return max(computing, products * words * f32.itemsize / _BYTES_PER_CYCLE)

    def cost(axes: tuple[Axis, ...]) -> float:
        return cycles(dims.prod(axis.count for axis in axes), math.prod(axis.points for axis in axes), rank)

    known = toom_cook.WHOLE_POINTS if exact else toom_cook.POINTS
    geometry: Any = zip(window.kernel, window.dilations, window.begins, window.output)
    choices = [
        [Axis(points, taps, gap, begin, size, exact) for points in known if _is_usable(points, taps, problem)]
        for taps, gap, begin, size in geometry
    ]
    direct = cycles(dims.prod(window.output), dims.prod(window.kernel), 0) / rival
    faster = sorted((axes for axes in itertools.product(*choices) if cost(axes) < 0.9 * direct), key=cost)
    if faster and not exact and weights_need_plain_sums(w.reshape(len(w), -1)):
        return None
    return next((axes for axes in faster if not exact or toom_cook.is_exact(w, axes)), None)


def _is_usable(points: int, taps: int, problem: Convolution) -> bool:
    """Say whether such a tile saves products, and in floats stays within four times the error of a plain sum."""
    rank, is_float = len(problem.window.kernel), problem.image.dtype is f32
    if points == 8:
        return rank == 1 and 2 < taps < points and taps * problem.channels >= 160
    return 1 + (is_float and points == 6 and rank == 2) < taps < points


def launch(problem: Convolution, axes: tuple[Axis, ...], margin: Tensor, y: Destination) -> None:
    """Convolve an image that is padded with the pixel `margin`."""
    builder, key = problem.builder, ("winograd", *(axis.points for axis in axes))
    x, u = problem.pixels(), builder.prepared(problem.weights, key, lambda w: transform_weights(w, axes))
    kind = "int8 " if axes[0].exact else ""
    detail = f"{kind}Winograd convolution, {'x'.join(str(axis.outputs) for axis in axes)} outputs a tile"
    builder.launch(winograd.launch(x, margin, u, y, axes), detail, problem.flops(y))
