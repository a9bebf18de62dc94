"""Bytes laid out for `gemm`, whose word is then a *quad*: four bytes that are neighbours along the depth."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine.dtypes import i32, u8
from glassine.jit import In, Lanes, Out, at_most, kernel, lanes, loop, number, parallel, select, target
from glassine.jit.bytes import QUAD
from glassine.jit.direct import aligned
from glassine.kernels import tiles


def pack(b: np.ndarray) -> np.ndarray:
    """Lay the bytes `b[..., tap, depth, column]` out as `[..., panel, quad, column]`. Each tap ends on a whole quad."""
    *batch, taps, depth, columns = b.shape
    wide = tiles.width(columns)
    panels, quads = -(-columns // wide), -(-depth // QUAD)
    padded = np.zeros((*batch, panels * wide, taps, quads * QUAD), np.int8)
    padded[..., :columns, :, :depth] = np.moveaxis(b, -1, -3)
    packed = aligned((*batch, panels, taps * quads, wide), np.int32)
    packed[...] = padded.view(np.int32).reshape(*batch, panels, wide, taps * quads).mT
    return packed


@kernel
def pack_quads(b: In, packed: Out) -> None:
    """Do at run time what `pack` does, with the taps as an axis of their own: `[..., panel, tap, quad, column]`."""
    *batch, taps, depth, columns = b.shape
    panels, _, quads, wide = packed.shape[-4:]
    across: Any = Lanes(0, wide)
    for *outer, panel, tap in parallel(*batch, panels, taps, cost=depth * (4 if b.strides[-1] == 1 else 60)):
        source = Lanes(panel * wide, across.width, columns - number(panel) * wide)
        for quad in loop(quads):
            word: Any = 0
            for place in range(QUAD):
                k = number(quad) * QUAD + place
                row = b[(*outer, tap, at_most(k, depth - 1), source)].view(u8).to(i32)
                word = select(k < depth, row, 0) << 8 * place | word
            packed[(*outer, panel, tap, quad, across)] = word


@kernel
def interleave(x: In, y: Out) -> None:
    """Copy the bytes of `x[..., pixel, channel]`, a plane for each of at most four channels, into rows of pixels."""
    *rows, count, _ = x.shape
    channels: Any = x.shape[-1]
    picks = [i // channels * QUAD + i % channels for i in range(target().lanes * channels)]
    picks += [0] * (QUAD * target().lanes - len(picks))
    for *row, _ in parallel(*rows, 1, cost=count):
        for j in lanes(count):
            quads = sum(x[(*row, j, c)].to(i32) << 8 * c for c in range(channels))
            filled = channels * (j.width if j.count is None else j.count)
            y[(*row, j.start, Lanes(0, len(picks), filled))] = number(quads).view(u8).shuffle(picks)
