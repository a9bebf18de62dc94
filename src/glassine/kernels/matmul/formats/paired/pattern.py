"""Which products a tile pairs, and what its staging and its packing must agree on."""

from __future__ import annotations

from typing import NamedTuple

from glassine.dtypes import f32, i32
from glassine.jit import Number, target
from glassine.kernels.matmul.tile import ROWS

SQUARABLE = (1e-30, 1e30)
"""The sums of squares that f32 can measure."""

RUN = 192
"""A tile starts its sums afresh after so many terms. They round less so, and more rows may be paired."""


class Pattern(NamedTuple):
    """Which products are paired: of every `period` terms of a sum, the two from one of `firsts`.

    The vectors of a panel take the `firsts` in turn.
    """

    period: int
    firsts: tuple[int, ...]
    rows: int
    """Of a full tile."""
    stretch: int
    """The terms that one turn of the tile's loop adds."""

    @staticmethod
    def of_target() -> Pattern:
        """With 16 registers there are none to add into. So a word of A first serves one vector plainly, and is then
        overwritten by its sum with the other."""
        return Pattern(3, (0,), ROWS, 3) if target().registers > 16 else Pattern(4, (0, 2), 5, 8)

    def first(self, column: int) -> int:
        """Return the first of the terms that a column of a panel pairs."""
        return self.firsts[column // target().lanes % len(self.firsts)]

    @property
    def span(self) -> int:
        """Terms that are whole periods, and as many vectors as hide the latency of a sum."""
        return self.period * target().lanes


def root(square: Number) -> tuple[Number, Number]:
    """Return a power of two near the root of `square`, and its reciprocal."""
    exponent = (((square.view(i32) >> 23) & 255) + 128) >> 1
    return (exponent << 23).view(f32), ((254 - exponent) << 23).view(f32)
