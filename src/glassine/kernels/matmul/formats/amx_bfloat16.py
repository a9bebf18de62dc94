"""Products in bf16 on tile registers, with f32 sums."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from glassine import dims
from glassine.dtypes import u16
from glassine.jit import Tensor
from glassine.jit.tiles import SIDE
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.amx import StagedRows, TileFormat
from glassine.kernels.matmul.format import Stage, merge_taps
from glassine.kernels.matmul.formats.bfloat16 import round_pairs, round_row
from glassine.kernels.matmul.rows import Pointers, runs


class _RoundedRows(StagedRows):
    def take(self, rows: Tensor | Pointers, words: Tensor) -> None:
        round_row(runs(rows), words, self.a.depth)


class AmxBfloat16(TileFormat):
    """Rows are f32 in memory, and are rounded as they are staged."""

    name = units = "bf16 tiles"
    precision = "bf16"
    stage: ClassVar[type[Stage]] = _RoundedRows

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        words = round_pairs(merge_taps(b))
        return (panels.pack(words, self.width(b.shape[-1]), dims.round_up(words.shape[-2], SIDE)).view(np.float32),)


class AmxStoredBfloat16(AmxBfloat16):
    """Rows are the bits of bf16 already. Each tap ends on a whole word, so it must have an even depth."""

    operand = u16
    stage = StagedRows
