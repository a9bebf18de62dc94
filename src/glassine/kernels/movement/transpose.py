"""Transposition through registers, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence

from glassine import dims
from glassine.dtypes import i32, u8
from glassine.jit import In, Lanes, Number, Out, Tensor, at_most, kernel, lanes, loop, number, parallel, target
from glassine.jit.bytes import QUAD

FEW_CHANNELS = 4
_BLOCK = 32
_RUN = 1024


def transposed(rows: Sequence[Number]) -> list[Number]:
    """Return the columns of a square of vectors: each round swaps the corners of ever larger sub-squares."""
    rows, size = list(rows), len(rows)
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for i in (i for i in range(size) if not i & bit):
            rows[i], rows[i + bit] = rows[i].shuffle(low, rows[i + bit]), rows[i].shuffle(high, rows[i + bit])
    return rows


def transpose_block(x: Tensor, y: Tensor) -> None:
    """y[j, i] = x[i, j] for a matrix `x`."""
    rows, columns = (number(size) for size in x.shape)
    side = min(target().lanes, 8)
    whole_rows, whole_columns = rows & -side, columns & -side
    for i in loop(0, whole_rows, side):
        for j in loop(0, whole_columns, side):
            square = transposed([x[i + offset, Lanes(j, side)] for offset in range(side)])
            for offset, column in enumerate(square):
                y[j + offset, Lanes(i, side)] = column
        for j in loop(whole_columns, columns):
            y[j, Lanes(i, side)] = x[Lanes(i, side), j]
    for i in loop(whole_rows, rows):
        for j in loop(columns):
            y[j, i] = x[i, j]


@kernel
def transpose(x: In, y: Out) -> None:
    """Swap the last two axes."""
    *batch, rows, columns = x.shape
    counts = dims.ceildiv(columns, _BLOCK), dims.ceildiv(rows, _BLOCK)
    for *outer, across, down in parallel(*batch, *counts, cost=_BLOCK * _BLOCK):
        i, j = number(down) * _BLOCK, number(across) * _BLOCK
        height, width = at_most(rows - i, _BLOCK), at_most(columns - j, _BLOCK)
        source = x[tuple(outer)].sliced(0, i, height).sliced(1, j, width)
        transpose_block(source, y[tuple(outer)].sliced(0, j, width).sliced(1, i, height))


@kernel
def interleave(x: In, y: Out) -> None:
    """Copy `x[..., pixel, channel]`, which has a plane for each of a few channels, into pixels that lie end to end."""
    *outer, count, channels = x.shape
    width = target().lanes
    picks = [channel * width + pixel for pixel in range(width) for channel in range(channels)]
    for *row, piece in parallel(*outer, 1, dims.ceildiv(count, _RUN), cost=_RUN * channels // 4):
        source, out, first = x[tuple(row[:-1])], y[tuple(row[:-1])], number(piece) * _RUN
        stop = at_most(first + _RUN, count)
        whole = stop - (stop - first) % width
        for j in loop(first, whole, width):
            planes = [source[Lanes(j, width), min(channel, channels - 1)] for channel in range(FEW_CHANNELS)]
            low, high = (a.shuffle(range(2 * width), b) for a, b in (planes[:2], planes[2:]))
            out[j, Lanes(0, len(picks))] = low.shuffle(picks, high)
        for j in loop(whole, stop):
            for channel in range(channels):
                out[j, channel] = source[j, channel]


@kernel
def interleave_bytes(x: In, y: Out) -> None:
    """Copy the bytes of `x[..., pixel, channel]`, a plane for each of at most four channels, into rows of pixels."""
    *rows, count, channels = x.shape
    picks = [i // channels * QUAD + i % channels for i in range(target().lanes * channels)]
    picks += [0] * (QUAD * target().lanes - len(picks))
    for *row, _ in parallel(*rows, 1, cost=count):
        for j in lanes(count):
            quads = sum(x[(*row, j, c)].to(i32) << 8 * c for c in range(channels))
            filled = channels * (j.width if j.count is None else j.count)
            y[(*row, j.start, Lanes(0, len(picks), filled))] = number(quads).view(u8).shuffle(picks)
