"""Unsigned bytes in A times signed ones in B on tile registers, summed exactly in i32."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import i32, u8
from glassine.jit.bytes import QUAD
from glassine.jit.tiles import SIDE
from glassine.kernels.matmul.amx import TileFormat
from glassine.kernels.matmul.formats.int8 import pack_bytes


class AmxInt8(TileFormat):
    """Any bytes."""

    name = units = "int8 tiles"
    precision = "int8"
    operand, sums = u8, i32
    elements = QUAD

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        return (pack_bytes(b, self.width(b.shape[-1]), SIDE),)
