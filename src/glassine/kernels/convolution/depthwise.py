"""Depthwise convolution, channels-last: a vector of channels at a run of neighbouring pixels at once."""

from __future__ import annotations

import math
from typing import Any

from glassine import dims
from glassine.dims import Shape
from glassine.dtypes import f32, i64
from glassine.jit import (
    In,
    Lanes,
    Tensor,
    accumulator,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
    vector,
    when,
)
from glassine.jit.control import unravel
from glassine.jit.tensor import memory
from glassine.kernels.elementwise.formula import Destination

_PIXELS = 8
"""Enough independent sums to hide the latency of a multiply-add; neighbours also share their loads."""


@kernel
def depthwise(
    x: In, w: In, y: Destination, taps: tuple[int, ...], strides: tuple[int, ...], gaps: tuple[int, ...], begins: Shape
) -> None:
    """y[n, *o, c] = Σₖ w[k, c] · x[n, *(o·stride + k·gap - begin), c], where padding counts as zero.

    A run lists the address of each pixel that it reads, and one in the padding points at zeros. So edges cost nothing.
    """
    *rows, width, channels = y.shape
    pixels = -(-width // -(-width // _PIXELS)) if isinstance(width, int) and width else _PIXELS
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(pixels):
        for k in range(taps[-1]):
            readers.setdefault(pixel * strides[-1] + k * gaps[-1], []).append((pixel, k))
    offsets, most_lines = sorted(readers), math.prod(taps[:-1])
    lines, table = scratch(i64, most_lines, 2), scratch(i64, most_lines, dims.round_up(len(offsets), 8))
    zeros = scratch(x.dtype, channels)
    for c in lanes(channels):
        zeros[c] = 0
    cost = width * channels * (math.prod(taps) + 2 * y.cycles) // target().lanes

    for image, *corner, _ in parallel(*rows, 1, cost=cost):
        out, count = y[(image, *corner)], variable(0)
        for tap in loop(most_lines):  # list the rows of the image that the window covers, each with its weights
            place = unravel(tap, taps[:-1])
            at = [number(o * s + k * g - b) for o, s, k, g, b in zip(corner, strides, place, gaps, begins)]
            inside = number(True)
            for position, extent in zip(at, x.shape[1:]):
                inside &= (position >= 0) & (position < extent)
            lines[count, 0], lines[count, 1] = x.address(image, *at), w.address(tap * taps[-1])
            count += select(inside, 1, 0)

        for start in loop(0, width, pixels):
            _list_pixels(table, lines.sliced(0, 0, count), x, start * strides[-1] - begins[-1], offsets, zeros)
            for c in lanes(channels):
                sums = [accumulator(0.0) for _ in range(pixels)]
                for line in loop(count):
                    weights = [Tensor(lines[line, 1], f32, w.shape, w.strides)[k, c] for k in range(taps[-1])]
                    for column, offset in enumerate(offsets):
                        value = memory(table[line, column], x.dtype)[c]
                        for pixel, k in readers[offset]:
                            sums[pixel] += value * weights[k]
                for pixel, total in enumerate(sums):
                    with when(pixel == 0 or width % pixels == 0 or start + pixel < number(width)):
                        out[start + pixel, c] = total.snapshot()


def _list_pixels(table: Tensor, lines: Tensor, x: Tensor, first: Any, offsets: list[int], zeros: Tensor) -> None:
    """table[line, i] = the address of the pixel `first + offsets[i]` of that line, or of `zeros` if there is none."""
    positions = vector([*offsets, *[0] * (table.shape[1] - len(offsets))]) + first
    inside, steps = (positions >= 0) & (positions < x.shape[-2]), positions * (x.strides[-2] * x.dtype.itemsize)
    for line in loop(lines.shape[0]):
        table[line, Lanes(0, positions.width)] = select(inside, steps + lines[line, 0], zeros.address())
