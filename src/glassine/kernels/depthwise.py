"""Depthwise convolution, channels-last: a vector of channels at several neighbouring pixels at once."""

from __future__ import annotations

import math
from typing import Any

from glassine import dims
from glassine.dims import Shape
from glassine.jit import In, Lanes, Tensor, accumulator, clamp, kernel, lanes, loop, number, parallel, target
from glassine.jit.control import Variable, branch, forever, unravel, variable, when
from glassine.kernels.formula import Destination

_PIXELS = 8
"""Enough independent sums to hide the latency of a multiply-add; neighbours also share their loads."""


@kernel
def depthwise(
    x: In, w: In, y: Destination, taps: tuple[int, ...], strides: tuple[int, ...], gaps: tuple[int, ...], begins: Shape
) -> None:
    """y[n, *o, c] = Σₖ w[k, c] · x[n, *(o·stride + k·gap - begin), c], where padding counts as zero."""
    *rows, width, channels = y.shape
    size, stride, gap, begin = x.shape[-2], strides[-1], gaps[-1], begins[-1]
    cost = width * channels * (math.prod(taps) + 2 * y.cycles) // target().lanes

    for image, *corner, _ in parallel(*rows, 1, cost=cost):
        out = y[(image, *corner)]

        def lines(image: Any = image, corner: Any = corner) -> Any:
            """Loop over the rows of the image that the window covers, each with its row of weights."""
            for tap in loop(math.prod(taps[:-1])):
                offsets = unravel(tap, taps[:-1])
                at = [number(o * s + k * g - b) for o, s, k, g, b in zip(corner, strides, offsets, gaps, begins)]
                inside = number(True)
                for position, extent in zip(at, x.shape[1:]):
                    inside &= (position >= 0) & (position < extent)
                with when(inside):
                    yield x[(image, *at)], w.sliced(0, tap * taps[-1], taps[-1])

        # Pixels in [first, last) read no padding along the row. A last run of them overlaps the one before.
        first = clamp(number(dims.ceildiv(begin, stride)), 0, width)
        last = clamp(number((size + begin - 1 - (taps[-1] - 1) * gap) // stride + 1), first, width)
        roomy = last - first >= _PIXELS
        pixel = variable(0)
        with forever() as leave:
            leave(pixel >= width)
            for whole in branch(roomy & (pixel >= first) & (pixel < last)):
                start = clamp(pixel, 0, last - _PIXELS) if whole else pixel.snapshot()
                for c in lanes(channels):
                    sums = [accumulator(0.0) for _ in range(_PIXELS if whole else 1)]
                    for line, weights in lines():
                        (_run if whole else _edge)(line, weights, sums, start * stride - begin, stride, gap, c)
                    for offset, total in enumerate(sums):
                        out[start + offset, c] = total.snapshot()
                pixel.set(start + (_PIXELS if whole else 1))


def _run(line: Tensor, weights: Tensor, sums: list[Variable], start: Any, stride: int, gap: int, c: Lanes) -> None:
    """Add one row of taps to neighbouring pixels, loading each input once."""
    count: Any = weights.shape[0]
    line, loaded = line.sliced(0, start, line.shape[0]), [weights[k, c] for k in range(count)]
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(len(sums)):
        for k in range(count):
            readers.setdefault(pixel * stride + k * gap, []).append((pixel, k))
    for position in sorted(readers):
        value = line[position, c]
        for pixel, k in readers[position]:
            sums[pixel] += value * loaded[k]


def _edge(line: Tensor, weights: Tensor, sums: list[Variable], start: Any, stride: int, gap: int, c: Lanes) -> None:
    """Add one row of taps to one pixel, passing over those in the padding."""
    for k in loop(weights.shape[0]):
        position = start + k * gap
        with when((position >= 0) & (position < line.shape[0])):
            sums[0] += line[position, c] * weights[k, c]
