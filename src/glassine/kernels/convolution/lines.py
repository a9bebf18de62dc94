"""The sources of the sliding kernel. Each copies a piece of a row of the image into a padded *line* in L1.

A *chunk* is the filters that one task computes. A line has one *plane* for each input channel of a group.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from glassine import dims
from glassine.dtypes import DType, f32, i32, u8
from glassine.jit import Lanes, Number, Tensor, accumulator, at_most, lanes, loop, number, target
from glassine.jit.bytes import QUAD, dot
from glassine.jit.numbers import Index
from glassine.jit.pinned import opaque
from glassine.jit.tensor import memory
from glassine.kernels.elementwise.formula import Destination, Term
from glassine.kernels.matmul.tile import ROWS, add_products


class Piece(NamedTuple):
    """What goes into a line: `pixels[column, channel]` from column `start` on, and padding around them."""

    pixels: Tensor
    start: Any
    chunk: Any
    filters: int
    """How many the chunk has."""

    def margins(self, columns: int) -> Iterator[Any]:
        """Loop over the columns of a line that are padding."""
        yield from loop(self.start)
        yield from loop(self.start + self.pixels.shape[0], columns)


class Steps(NamedTuple):
    """The products of one output with one line: in each plane, `taps` columns from `first`, `gap` apart."""

    planes: int
    taps: int
    gap: int
    first: int = 0


def evenly(count: int, most: int) -> int:
    """Return the size of the fewest nearly equal parts of `count` that have at most `most` each."""
    count = max(count, 1)
    return int(dims.ceildiv(count, dims.ceildiv(count, most)))


def vectors(count: int, first: Index = 0) -> list[Lanes]:
    """Return the vectors that cover `count` elements from `first`."""
    width = target().lanes
    return [Lanes(first + at, width, None if at + width <= count else count - at) for at in range(0, count, width)]


@dataclass(frozen=True)
class Lines:
    """Lines of f32 whose lanes are filters, of several groups. Each lane holds the input that its filter reads."""

    x: Tensor
    """As `[image, *space, channel]`."""
    padding: Tensor | None
    """A scalar, or `None` for zero."""
    channels: int
    filters: int
    """The inputs and the outputs of one group."""

    sums: ClassVar[DType] = f32
    band: ClassVar[int] = 4
    """The rows of a band, for each that two bands both stage. Chosen on MobileNetV2."""

    @property
    def chunk(self) -> int | None:
        """The filters of a chunk, unless any whole number of vectors will do."""
        return None

    def layout(self, columns: int, chunk: int) -> Tensor:
        """Return a line as `[plane, column, lane]`, with no base yet."""
        return Tensor.dense(None, self.sums, (self.channels, columns, dims.round_up(chunk, target().lanes)))

    def steps(self, taps: int, gap: int) -> Steps:
        """Say how a row of the window meets a line."""
        return Steps(self.channels, taps, gap)

    def words(self, w: np.ndarray) -> np.ndarray:
        """Turn the weights `[..., channel, tap]` into one word for each of the `steps`."""
        return w.astype(np.float32, copy=False)

    def cycles(self, chunk: int) -> int:
        """Return the rough cost of staging one column."""
        return 2 * self.channels * dims.ceildiv(chunk, target().lanes)

    def stage(self, line: Tensor, piece: Piece) -> None:
        """Fill a line."""
        self._pad(line, piece)
        for column in loop(piece.pixels.shape[0]):
            for lane in vectors(piece.filters):
                for plane, value in enumerate(self._planes(piece.pixels[column], piece.chunk * line.shape[2], lane)):
                    line[plane, piece.start + column, replace(lane, count=None)] = value

    def read(self, line: Tensor, plane: Index, column: Index, vector: Index) -> Number:
        """Return the inputs of one vector of filters."""
        return line[plane, column, Lanes(vector * target().lanes, target().lanes)]

    def accumulate(self, total: Number, inputs: Number, weights: Number) -> Number:
        """Return `total` plus the products of two vectors."""
        return total + inputs * weights

    def _margin(self) -> Number:
        return number(0 if self.padding is None else self.padding[()], self.sums)

    def _pad(self, line: Tensor, piece: Piece) -> None:
        for column in piece.margins(line.shape[1]):
            for plane in loop(self.channels):
                for lane in vectors(line.shape[2]):
                    line[plane, column, lane] = self._margin()

    def _planes(self, pixel: Tensor, first: Any, lane: Lanes) -> list[Number]:
        """Return each input of the filters `first + lane`, as the type of the sums."""
        channels, filters, width = self.channels, self.filters, lane.width
        if width % filters:  # where groups begin differs from one vector to the next
            groups = (lane + first).indices // filters
            groups = groups.intrinsic("smin", pixel.shape[0] // channels - 1)
            return [pixel[groups * channels + plane].to(self.sums) for plane in range(channels)]
        real = lane.count and lane.count // filters * channels
        inputs = pixel[Lanes((first + lane.start) // filters * channels, width // filters * channels, real)]
        inputs = inputs.to(self.sums)
        return [inputs.shuffle([i // filters * channels + plane for i in range(width)]) for plane in range(channels)]


@dataclass(frozen=True)
class QuadLines(Lines):
    """Lines of bytes for a dot product instruction. A word holds its column's byte and those of the three before."""

    sums = i32

    def steps(self, taps: int, gap: int) -> Steps:
        return Steps(self.channels, dims.ceildiv(taps, QUAD), QUAD, (taps - 1) % QUAD)

    def words(self, w: np.ndarray) -> np.ndarray:
        return _quads(w, (-w.shape[-1] % QUAD, 0))

    def stage(self, line: Tensor, piece: Piece) -> None:
        words = [(lane, [accumulator(0, i32) for _ in range(self.channels)]) for lane in vectors(piece.filters)]

        def push(column: Any, pixel: Tensor | None) -> None:
            for lane, planes in words:
                first = piece.chunk * line.shape[2]
                values = [self._margin()] * self.channels if pixel is None else self._planes(pixel, first, lane)
                for plane, (word, value) in enumerate(zip(planes, values)):
                    word.set(value.intrinsic("fshr", word, 8))
                    line[plane, column, replace(lane, count=None)] = word

        for column in loop(piece.start):
            push(column, None)
        for column in loop(piece.pixels.shape[0]):
            push(piece.start + column, piece.pixels[column])
        for column in loop(piece.start + piece.pixels.shape[0], line.shape[1]):
            push(column, None)

    def accumulate(self, total: Number, inputs: Number, weights: Number) -> Number:
        return dot(total, inputs, weights)


@dataclass(frozen=True)
class GroupLines(Lines):
    """Lines of one group's inputs as they are. A chunk is that group, and every lane reads the same element."""

    @property
    def chunk(self) -> int:
        return self.filters

    @property
    def is_planar(self) -> bool:
        """Whether a channel's columns are neighbours in memory, as they then are in a line."""
        return bool(self.x.strides[-2] == 1 and self.x.strides[-1] != 1)

    def layout(self, columns: int, chunk: int) -> Tensor:
        if self.is_planar:
            return Tensor.dense(None, f32, (self.channels, columns, 1))
        return Tensor.dense(None, f32, (columns, self.channels, 1)).transposed(1, 0, 2)

    def cycles(self, chunk: int) -> int:
        return dims.ceildiv(self.channels, target().lanes)

    def stage(self, line: Tensor, piece: Piece) -> None:
        pixels, width = piece.pixels.sliced(1, piece.chunk * self.channels, self.channels), target().lanes
        for column in piece.margins(line.shape[1]):
            for plane in lanes(self.channels):
                line[plane, column, 0] = self._margin()
        if self.is_planar:
            for plane in loop(self.channels):
                for column in lanes(pixels.shape[0], width=width * 4 // line.dtype.itemsize):
                    line[plane, column + piece.start, 0] = pixels[column, plane]
        else:
            for column in loop(pixels.shape[0]):
                for plane in lanes(self.channels):
                    line[plane, column + piece.start, 0] = pixels[column, plane]

    def read(self, line: Tensor, plane: Index, column: Index, vector: Index) -> Number:
        return line[plane, column, 0].splat(target().lanes)


@dataclass(frozen=True)
class GroupQuadLines(GroupLines):
    """The same for a dot product instruction. A word is four neighbours in memory: columns, or else channels."""

    sums = i32

    def layout(self, columns: int, chunk: int) -> Tensor:
        return replace(super().layout(columns, chunk), dtype=u8)

    def steps(self, taps: int, gap: int) -> Steps:
        if self.is_planar:
            return Steps(self.channels, dims.ceildiv(taps, QUAD), QUAD)
        return Steps(dims.ceildiv(self.channels, QUAD), taps, gap)

    def words(self, w: np.ndarray) -> np.ndarray:
        if self.is_planar:
            return _quads(w, (0, -w.shape[-1] % QUAD))
        return _quads(w.mT, (0, -self.channels % QUAD)).mT

    def read(self, line: Tensor, plane: Index, column: Index, vector: Index) -> Number:
        """What a word takes in beyond the window has weights of zero."""
        address = line.address(plane if self.is_planar else plane * QUAD, column)
        return memory(address, u8)[Lanes(0, QUAD)].view(i32).splat(target().lanes)

    def accumulate(self, total: Number, inputs: Number, weights: Number) -> Number:
        return dot(total, inputs, weights)


@dataclass(frozen=True)
class ExpandedLines(Lines):
    """Lines of a pointwise convolution of `x`, computed as they are needed. A chunk is one panel of its weights."""

    panels: Tensor
    bias: Tensor
    activation: tuple[Term, ...]

    band = 14

    @property
    def chunk(self) -> int:
        return int(self.panels.shape[-1])

    def cycles(self, chunk: int) -> int:
        return int((self.panels.shape[1] + 4) * chunk // (2 * target().lanes))

    def stage(self, line: Tensor, piece: Piece) -> None:
        """The products are too shallow to pay for a call, so the tile is emitted here and finished in registers."""
        self._pad(line, piece)
        count, panel, across = piece.pixels.shape[0], self.panels[piece.chunk], vectors(self.chunk)
        bias = self.bias.sliced(0, piece.chunk * self.chunk, self.chunk)
        out = Destination(line[0].sliced(0, piece.start, count), (), self.activation).after("Add", bias)
        height = evenly(min(dims.estimate(self.x.shape[-2], line.shape[1]), line.shape[1]), ROWS)
        for top in loop(0, count, height):
            rows = [at_most(top + i, count - 1) for i in range(height)]  # the last may be computed again
            pixels = [memory(opaque(piece.pixels.address(row)), f32) for row in rows]
            sums = [[accumulator(0.0) for _ in across] for _ in rows]
            for k in loop(panel.shape[0]):
                add_products(sums, (x[k] for x in pixels), [panel[k, lane] for lane in across], self.accumulate)
            for row, totals in zip(rows, sums):
                for lane, total in zip(across, totals):
                    out[row, lane] = total.snapshot()


def _quads(w: np.ndarray, zeros: tuple[int, int]) -> np.ndarray:
    """Pad the last axis with so many zeros before and after, and make words of it."""
    padded = np.pad(w.astype(np.int8), [*[(0, 0)] * (w.ndim - 1), zeros])
    return np.ascontiguousarray(padded).view(np.int32)
