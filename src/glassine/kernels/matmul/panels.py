"""Panels, the layout of a product's right operand: a few vectors of columns, stored row after row."""

from __future__ import annotations

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.jit import In, Lanes, Out, kernel, loop, number, parallel, target
from glassine.jit.direct import aligned

_ROW_LOADS = 0.35
"""A narrow panel loads A as often as a wide one, which costs about this many vectors of columns."""


def width(columns: Dim | None = None, *, odd: bool = False) -> int:
    """Return the columns of the widest panel, or of the one that covers `columns` at the least cost.

    With few registers, an `odd` one may be wider still, by a vector or three. The tile then takes its rows in parts.
    """
    lanes, most = target().lanes, target().registers // 8
    if not isinstance(columns, int):
        return lanes * most
    choices = (*range(most, 0, -1), *((3, 5) if odd and most == 2 else ()))
    cost = {n: n + _ROW_LOADS * (1 if n <= most else n / most + 0.2) for n in choices}
    return lanes * min(choices, key=lambda n: dims.ceildiv(columns, n * lanes) * cost[n])


def count(columns: Dim, panel: int = 0) -> Dim:
    """Return how many panels, by default of the widest kind, hold so many columns."""
    return dims.ceildiv(columns, panel or width())


def pack(b: np.ndarray, panel: int, depth: int = 0) -> np.ndarray:
    """Lay `b[..., rows, columns]` out as `[..., panels, depth, panel]`, padded with zeros."""
    *batch, rows, columns = b.shape
    whole, rest = divmod(columns, panel)
    packed = aligned((*batch, whole + bool(rest), depth or rows, panel), b.dtype)
    packed[..., :whole, :rows, :] = b[..., : columns - rest].reshape(*batch, rows, whole, panel).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :rows, :rest] = b[..., columns - rest :]
    return packed


@kernel
def pack_panels(b: In, packed: Out) -> None:
    """Pack `b[..., tap, depth, column]` as `[..., panel, tap, depth, column]` at run time."""
    *batch, taps, depth, columns = b.shape
    panels, wide = packed.shape[-4], packed.shape[-1]
    for *outer, panel, tap in parallel(*batch, panels, taps, cost=depth * (4 if b.strides[-1] == 1 else 20)):
        source = Lanes(panel * wide, wide, None if columns % wide == 0 else columns - number(panel) * wide)
        for k in loop(depth):
            packed[(*outer, panel, tap, k, Lanes(0, wide))] = b[(*outer, tap, k, source)]
