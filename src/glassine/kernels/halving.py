"""Products in bf16 with f32 sums. Tensors stay f32 in memory; rows are rounded as they are staged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, u16
from glassine.jit import Number, Tensor, lanes, loop, number, pinned, scratch, when
from glassine.jit.numbers import Index
from glassine.jit.tensor import memory
from glassine.kernels import tiles
from glassine.kernels.gemm import Cut, Stage, runs

_ZIP = [lane + side * pinned.WIDTH for lane in range(pinned.WIDTH) for side in (0, 1)]


def pack(b: np.ndarray) -> np.ndarray:
    """Round `b[..., depth, column]` to bf16 and lay it out in panels, two neighbours along the depth to an element."""
    bits = b.view(np.uint32)
    rounded = np.where(np.isnan(b), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    words = rounded[..., 0::2, :].copy()
    words[..., : b.shape[-2] // 2, :] |= rounded[..., 1::2, :] << 16
    return tiles.pack(words, tiles.width(b.shape[-1])).view(np.float32)


def round_row(pieces: Iterable[tuple[Any, Tensor]], words: Tensor, depth: Dim, scale: float = 1.0) -> None:
    """Scale and round the pieces of a row, each given with its start, two neighbours to a word."""
    halves = memory(words.address(), u16)
    for start, line in pieces:
        for j in lanes(line.shape[0]):
            halves[j + start] = pinned.to_bf16(line[j] * scale)
    if depth % 2 != 0:
        with when(number(depth % 2) != 0):
            halves[depth] = 0


def interleave(first: Number, second: Number) -> Number:
    """Return words that hold the nearest bf16 of two vectors, lane by lane. They pass for f32."""
    return pinned.to_bf16(first).shuffle(_ZIP, pinned.to_bf16(second)).view(f32)


@dataclass(frozen=True)
class Halving:
    """Stages rows of `depth` elements for weights that `pack` has laid out."""

    depth: Dim
    grain: int = 16

    def stage(self, capacity: int, pass_depth: Dim) -> Stage:
        depth: Any = self.depth
        words = scratch(f32, capacity, (dims.ceildiv(depth, 32) | 1) * 16)  # type: ignore[operator]

        def fill(cut: Cut, count: Index) -> None:
            for i in loop(count):
                round_row(runs(cut(i, 0, depth)), words[i], depth)

        def cut(row: Index, start: Index, length: Any) -> tiles.Halves:
            return tiles.Halves(words.sliced(0, row, tiles.ROWS).sliced(1, start, length))

        return Stage(fill, cut, lambda row, first: lambda total, j: total)
