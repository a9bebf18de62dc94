"""Means and deviations of the groups of channels of a channels-last image, in one pass over its memory.

Threads share out pieces of the pixels. A piece is read twice while it is in L1, for its mean and for its squares about
that mean, so nothing cancels. Sizes alone decide the cuts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, f64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    accumulator,
    at_most,
    branch,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    sqrt,
)
from glassine.kernels.traversal import wide

PIECE = 128
"""The pixels of a piece."""


@kernel
def moments_of_pieces(x: In, means: Out, squares: Out) -> None:
    """Sum up `x[image, pixel, channel]` as `[image, piece, channel]`."""
    (images, pixels, channels), width = x.shape, wide(x.shape[2])
    whole, rest = divmod(channels, width)
    for image, piece, strip in parallel(images, means.shape[1], dims.ceildiv(channels, width), cost=4 * PIECE):
        rows = x[image].sliced(0, piece * PIECE, count := at_most(pixels - number(piece) * PIECE, PIECE))
        for is_whole in branch(number(strip) < whole if whole and rest else not rest):
            c = Lanes(strip * width, width, None if is_whole else rest)
            total, square = accumulator(0.0, width=width), accumulator(0.0, width=width)
            for i in loop(count):
                total += rows[i, c]
            mean = total / count.to(f32)
            for i in loop(count):
                deviation = rows[i, c] - mean
                square += deviation * deviation
            means[image, piece, c], squares[image, piece, c] = mean, square


@kernel
def merge_moments(means: In, squares: In, centres: Out, scales: Out, pixels: Dim, epsilon: float) -> None:
    """From `[image, piece, group, channel]`, give each `[image, group, channel]` what standardises it."""
    images, pieces, groups, channels = means.shape
    width = wide(channels, 1)
    for image, group in parallel(images, groups, cost=20 + 8 * pieces * dims.ceildiv(channels, width)):

        def parts(image: Any = image, group: Any = group) -> Iterator[tuple[Number, Number, Number]]:
            for piece in loop(pieces):
                weight = at_most(pixels - number(piece) * PIECE, PIECE).to(f64)
                for c in lanes(channels, width=width):
                    yield weight, means[image, piece, group, c].to(f64), squares[image, piece, group, c].to(f64)

        count = number(pixels * channels, f64)
        total, spread = accumulator(0.0, f64, width=width), accumulator(0.0, f64, width=width)
        for weight, mean, _ in parts():
            total += weight * mean
        centre = total.sum() / count
        for weight, mean, square in parts():
            spread += square + weight * (mean - centre) * (mean - centre)
        scale = 1.0 / sqrt(spread.sum() / count + epsilon)
        for c in lanes(channels, width=width):
            centres[image, group, c], scales[image, group, c] = centre.to(f32), scale.to(f32)
