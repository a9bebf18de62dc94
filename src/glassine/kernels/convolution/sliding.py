"""Convolutions whose groups are too thin for a matrix product: depthwise and grouped ones, and first layers.

A vector of filters slides along a row, with the sums of a run of pixels in registers, so neighbours share their loads.
The rows are read from padded lines in L1, which a thread keeps from one row of outputs to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import DType, i64
from glassine.jit import (
    In,
    Lanes,
    Tensor,
    accumulator,
    at_most,
    branch,
    clamp,
    kernel,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
    when,
)
from glassine.jit.control import unravel
from glassine.jit.tensor import CACHE_LINE, dense_strides, memo
from glassine.kernels.convolution.lines import Lines, Piece, Steps, evenly, vectors
from glassine.kernels.elementwise.formula import Destination

# Chosen on MobileNetV2 and on single layers.
_LINES_SHARE = 0.7  # of L1
_MOST_FILTERS = 64
_MOST_RUNS = 8
_TYPICAL_RUN = 8
_SHORT_FORMULA = 8
"""One of at most so many cycles is emitted for each pixel of a run. A longer one gets a pass over the stored sums."""


@dataclass(frozen=True)
class Slide:
    """The window: on each axis, tap `k` of output `o` is at `o*stride + k*gap - begin`."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    gaps: tuple[int, ...]
    begins: Shape

    @property
    def extents(self) -> tuple[int, ...]:
        """The distance from the first tap to the last, both included."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.gaps))


@dataclass(frozen=True)
class _Tile:
    """What one task gives of a row: `runs` of so many `pixels`, for a `chunk` of filters."""

    slide: Slide
    pixels: int
    runs: int
    chunk: int

    @staticmethod
    def of(lines: Lines, slide: Slide, y: Tensor) -> _Tile:
        """Fit a task's lines and sums into L1."""
        (width, filters), lanes, most = y.shape[-2:], target().lanes, target().registers // 2
        pixels = evenly(width, most) if isinstance(width, int) else _TYPICAL_RUN

        def fitting(runs: int, chunk: int) -> int:
            tile = _Tile(slide, pixels, runs, chunk)
            line = lines.layout(tile.span, chunk)
            needed = math.prod(slide.taps[:-1]) * math.prod(line.shape) * line.dtype.itemsize + tile.columns * chunk * 4
            return target().l1_share(_LINES_SHARE) // needed

        chunk = lines.chunk
        if chunk is None and y.dtype.itemsize == 1:
            chunk = min(4 * lanes, dims.round_up(filters, lanes))  # four vectors are rounded to bytes fastest
        elif chunk is None:
            unit = min(CACHE_LINE // 4, dims.round_up(filters, lanes))  # two tasks should not share a cache line
            chunk = unit * evenly(
                dims.ceildiv(filters, unit), clamp(fitting(_MOST_RUNS // 2, unit), 1, _MOST_FILTERS // unit)
            )
        runs = max((n for n in range(1, _MOST_RUNS + 1) if fitting(n, chunk)), default=2)
        runs = evenly(dims.ceildiv(width, pixels), runs) if isinstance(width, int) else runs
        return _Tile(slide, pixels, runs, chunk)

    @property
    def columns(self) -> int:
        return self.pixels * self.runs

    @property
    def segments(self) -> int:
        """Taps that lie far apart each get a segment of the line, and what is between them is left out."""
        return self.slide.taps[-1] if self.slide.gaps[-1] > self.columns * self.slide.strides[-1] else 1

    @property
    def segment(self) -> int:
        """The columns of one segment."""
        return (self.columns - 1) * self.slide.strides[-1] + (1 if self.segments > 1 else self.slide.extents[-1])

    @property
    def span(self) -> int:
        """The columns of a line."""
        return self.segments * self.segment


class _Cache:
    """The lines of one thread. A row has its place by its position modulo the window's extent, and a tag."""

    def __init__(self, lines: Lines, tile: _Tile, filters: int) -> None:
        self.lines, self.tile, self.filters = lines, tile, filters
        self.layout, places = lines.layout(tile.span, tile.chunk), math.prod(tile.slide.extents[:-1])
        started, self._tags = memo(), scratch(i64, places)
        pitch = dims.round_up(self.layout.size + 3, CACHE_LINE // self.layout.dtype.itemsize)  # a word is read whole
        self._store = scratch(self.layout.dtype, places, pitch)
        with when(started[0] == 0):
            started[0] = 1
            for place in loop(places):
                self._tags[place] = -1

    def gather(self, table: Tensor, identity: Any, image: Any, corner: Sequence[Any], first: Any, chunk: Any) -> Any:
        """List the address and the number of each line of a window, and return how many there are.

        `identity` tells apart all that differs between two tasks but for their `corner`, the position of their row.
        """
        x, slide, count = self.lines.x, self.tile.slide, variable(0)
        for tap in loop(math.prod(slide.taps[:-1])):
            inside, place, tag, at = number(True), number(0), number(identity), []
            for axis, (o, k) in enumerate(zip(corner, unravel(tap, slide.taps[:-1]))):
                reach, size = number(o * slide.strides[axis] + k * slide.gaps[axis]), x.shape[axis + 1]
                at.append(reach - slide.begins[axis])
                inside &= (at[-1] >= 0) & (at[-1] < size)
                place = place * slide.extents[axis] + unravel(reach, (dims.MAX_SIZE, slide.extents[axis]))[1]
                tag = tag * size + at[-1]
            tag = select(inside, tag, -2)
            with when(self.lines.padding is not None or inside):  # rows of zeros add nothing
                with when(self._tags[place] != tag):
                    self._tags[place] = tag
                    line = replace(self.layout, base=self._store.address(place))
                    self._stage(line, x[(image, *at)], select(inside, x.shape[-2], 0), first, chunk)
                table[count, 0], table[count, 1] = self._store.address(place), tap
                count += 1
        return count.snapshot()

    def _stage(self, line: Tensor, row: Tensor, width: Any, first: Any, chunk: Any) -> None:
        slide, length = self.tile.slide, self.tile.segment
        for segment in loop(self.tile.segments):
            left = number(first * slide.strides[-1] + segment * slide.gaps[-1] - slide.begins[-1])
            start = clamp(-left, 0, length)
            pixels = row.sliced(0, left + start, clamp(width - left, start, length) - start)
            for filters in _filters_of(chunk, self.tile.chunk, self.filters):
                self.lines.stage(line.sliced(1, segment * length, length), Piece(pixels, start, chunk, filters))


def _filters_of(chunk: Any, each: int, filters: int) -> Iterator[int]:
    """Emit the body for a whole chunk, and again for a shorter last one."""
    whole, rest = divmod(filters, each)
    for is_whole in branch(number(chunk) < whole if whole and rest else not rest):
        yield each if is_whole else rest


@kernel
def sliding(lines: Lines, w: In, y: Destination, slide: Slide, result: DType) -> None:
    """Convolve with `w[vector of filters, word, lane]` into y[image, *space, filter], as sums of the type `result`.

    The words run over the window's lines, then over the `steps` of each.
    """
    images, *space, width, filters = y.y.shape
    *outer, height = space or [1]
    tile, lanes = _Tile.of(lines, slide, y.y), target().lanes
    steps = lines.steps(slide.taps[-1], tile.segment if tile.segments > 1 else slide.gaps[-1])
    tiles, chunks, each = dims.ceildiv(width, tile.columns), dims.ceildiv(filters, tile.chunk), len(vectors(tile.chunk))
    band = _band(lines, slide, height) if space else 1
    cache, table = _Cache(lines, tile, filters), scratch(i64, math.prod(slide.taps[:-1]), 2)
    sums = scratch(lines.sums, tile.columns, each * lanes)
    at_once = y.cycles <= _SHORT_FORMULA and filters % lanes == tile.chunk % lanes == 0
    at_once &= y.y.dtype.itemsize > 1 or lanes == 16 or tile.chunk < 4 * lanes  # AVX-512 narrows one vector at once
    cost = tile.span * lines.cycles(tile.chunk) + tile.columns * each * (w.shape[1] // 2 + y.cycles)

    for image, *plane, top, across, chunk, below in parallel(
        images, *outer, dims.ceildiv(height, band), tiles, chunks, band, cost=cost
    ):
        row, first = top * band + below, across * tile.columns
        with when(height % band == 0 or number(row) < height):
            corner = (*plane, row) if space else ()
            identity = sum(i * n for i, n in zip((image, across, chunk), dense_strides((images, tiles, chunks))))
            listed = table.sliced(0, 0, cache.gather(table, identity, image, corner, first, chunk))
            columns = tile.columns if width % tile.columns == 0 else at_most(width - first, tile.columns)
            out = y[(image, *corner)].sliced(0, first, columns).sliced(1, chunk * tile.chunk, tile.chunk)
            used = each if filters % tile.chunk == 0 else at_most(w.shape[0] - chunk * each, each)
            for vector in loop(used):
                for start in loop(0, columns, tile.pixels):
                    totals = _run(cache, listed, w[chunk * each + vector], steps, start, vector)
                    for pixel, total in enumerate(totals):
                        if not at_once:
                            sums[start + pixel, Lanes(vector * lanes, lanes)] = total
                            continue
                        with when(pixel == 0 or width % tile.pixels == 0 or start + pixel < number(columns)):
                            out[start + pixel, Lanes(vector * lanes, lanes)] = total.to(result)
            for count in () if at_once else _filters_of(chunk, tile.chunk, filters):
                _finish(sums, out, count, result)


def _band(lines: Lines, slide: Slide, height: Dim) -> int:
    """Return how many rows a thread takes of one tile and chunk before it turns to the next."""
    most = lines.band * max(slide.extents[-2] - 1, 2)
    return evenly(height, most) if isinstance(height, int) else most


def _run(cache: _Cache, table: Tensor, w: Tensor, steps: Steps, start: Any, vector: Any) -> list[Any]:
    """Return the sums of one vector of filters at a run of pixels."""
    lines, pixels, stride = cache.lines, cache.tile.pixels, cache.tile.slide.strides[-1]
    sums = [accumulator(0, lines.sums) for _ in range(pixels)]
    held = evenly(steps.taps, target().registers - max(pixels, target().registers // 2) - 3)

    def add(line: Tensor, plane: Any, word: Any, taps: int) -> None:
        weights = [w[word + k, Lanes(0, w.shape[1])] for k in range(taps)]
        for column, pixel, k in sorted((p * stride + k * steps.gap, p, k) for p in range(pixels) for k in range(taps)):
            sums[pixel].set(lines.accumulate(sums[pixel], lines.read(line, plane, column, vector), weights[k]))

    for entry in loop(table.shape[0]):
        line = replace(cache.layout, base=table[entry, 0]).sliced(1, start * stride + steps.first, 0)
        for plane in loop(steps.planes):
            word, whole = (table[entry, 1] * steps.planes + plane) * steps.taps, steps.taps - steps.taps % held
            for tap in loop(0, whole, held):
                add(line.sliced(1, tap * steps.gap, 0), plane, word + tap, held)
            add(line.sliced(1, whole * steps.gap, 0), plane, word + whole, steps.taps - whole)
    return sums


def _finish(sums: Tensor, out: Destination, filters: int, result: DType) -> None:
    """Send the sums of so many filters through the formula."""
    wide = 4 * target().lanes
    whole = filters - filters % wide
    for column in loop(out.shape[0]):
        for start in loop(0, whole, wide):
            out[column, Lanes(start, wide)] = sums[column, Lanes(start, wide)].to(result)
        for lane in vectors(filters - whole, whole):
            out[column, lane] = sums[column, replace(lane, count=None)].to(result)
