"""Products in bf16 with f32 sums. Tensors stay f32 in memory; rows are rounded as they are staged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, u16
from glassine.jit import Number, Tensor, lanes, loop, number, pinned, scratch, target, when
from glassine.jit.bfloat16 import to_bf16
from glassine.jit.numbers import Index
from glassine.jit.tensor import memory, odd_lines
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.format import Format, Packed, Product, Stage, Work, merge_taps
from glassine.kernels.matmul.rows import Cut, Rows, runs

_LEAST_DEPTH = 32
"""A shallower product gains less from bf16 than rounding its rows costs."""

_ROUNDING_COLUMNS = 4
"""Rounding a row takes as long as its products with this many columns in f32."""


class _RoundedRows(Stage):
    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.words = scratch(f32, capacity, odd_lines(b.panels.shape[-2]))

    def fill(self, cut: Cut, count: Index) -> None:
        for i in loop(count):
            round_row(runs(cut(i, 0, self.a.depth)), self.words[i], self.a.depth)

    def multiply(self, cut: Cut, work: Work) -> None:
        super().multiply(
            lambda row, start, length: self.words.sliced(0, row, work.height).sliced(1, start, length), work
        )


class Bfloat16(Format):
    """Each word of A and of B holds two bf16."""

    name = precision = "bf16"
    stage = _RoundedRows

    def obstacle(self, product: Product) -> str | None:
        if not target().has_bf16:
            return "this CPU has no products of bf16"
        return None if dims.is_at_most(_LEAST_DEPTH, product.depth) else "its sums are too short to gain"

    def speedup(self, product: Product) -> float:
        return 1 / (1 / target().bf16_speedup + _ROUNDING_COLUMNS / max(product.padded_columns, 1))

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        return (panels.pack(round_pairs(merge_taps(b)), self.width(b.shape[-1])).view(np.float32),)

    def grain(self, a: Rows) -> Dim:
        return 16

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return pinned.dot_bf16(total, a, b)


def round_pairs(b: np.ndarray) -> np.ndarray:
    """Round `b[..., depth, column]` to bf16, two neighbours along the depth to a word."""
    bits = b.view(np.uint32)
    rounded = np.where(np.isnan(b), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    words = rounded[..., 0::2, :].copy()
    words[..., : b.shape[-2] // 2, :] |= rounded[..., 1::2, :] << 16
    return words


def round_row(pieces: Iterable[tuple[Any, Tensor]], words: Tensor, depth: Dim, scale: float = 1.0) -> None:
    """Scale and round the pieces of a row, each given with its start, two neighbours to a word."""
    shorts = memory(words.address(), u16)
    for start, line in pieces:
        for j in lanes(line.shape[0], width=2 * target().lanes):
            shorts[j + start] = to_bf16(line[j] * scale)
    if depth % 2 != 0:
        with when(number(depth % 2) != 0):
            shorts[depth] = 0
