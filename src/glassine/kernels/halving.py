"""Products in bf16 with f32 sums. Tensors stay f32 in memory; rows are rounded as they are staged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, u16
from glassine.jit import Tensor, lanes, loop, pinned, scratch
from glassine.jit.numbers import Index
from glassine.kernels import tiles
from glassine.kernels.gemm import Cut, Stage, runs


def pack(b: np.ndarray) -> np.ndarray:
    """Round `b[..., depth, column]` to bf16 and lay it out in panels, two neighbours along the depth to an element."""
    bits = b.view(np.uint32)
    rounded = np.where(np.isnan(b), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    words = rounded[..., 0::2, :].copy()
    words[..., : b.shape[-2] // 2, :] |= rounded[..., 1::2, :] << 16
    return tiles.pack(words, tiles.width(b.shape[-1])).view(np.float32)


@dataclass(frozen=True)
class Halving:
    """Stages rows of `depth` elements for weights that `pack` has laid out."""

    depth: Dim
    grain: int = 16

    def stage(self, capacity: int) -> Stage:
        depth: Any = self.depth
        words = scratch(f32, capacity, (dims.ceildiv(depth, 32) | 1) * 16)  # type: ignore[operator]
        halves = Tensor.dense(words.base, u16, (capacity, 2 * words.shape[1]))

        def fill(cut: Cut, count: Index) -> None:
            for i in loop(count):
                for start, line in runs(cut(i, 0, depth)):
                    for j in lanes(line.shape[0]):
                        halves[i, j + start] = pinned.to_bf16(line[j])
                if depth % 2:
                    halves[i, depth] = 0

        def cut(row: Index, start: Index, length: Any) -> tiles.Halves:
            return tiles.Halves(words.sliced(0, row, tiles.ROWS).sliced(1, start, length))

        return Stage(fill, cut, lambda row, first: lambda total, j: total)
