"""Maps: a formula at every position of its output."""

from __future__ import annotations

from glassine import dims
from glassine.jit import Out, at_most, kernel, lanes, number, parallel, target
from glassine.jit.launch import Launch
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import memory_order

_SPAN = 2048
"""Long rows are cut into pieces of this many elements, for threads to share."""


@kernel
def elementwise(y: Destination) -> None:
    """Evaluate the formula of `y` everywhere."""
    *outer, width = y.shape
    whole = dims.is_at_most(width, 2 * _SPAN)
    cost = 4 + dims.minimum(width, _SPAN) * (y.cycles + len(y.tensors)) // target().lanes
    for *row, piece in parallel(*outer, 1, 1 if whole else dims.ceildiv(width, _SPAN), cost=cost):
        for j in lanes(width if whole else at_most(width - piece * _SPAN, _SPAN)):
            y[(*row[:-1], j + piece * _SPAN)] = None


@kernel
def write_sizes(y: Out, sizes: dims.Shape) -> None:
    """Store symbolic sizes as data."""
    for index, size in enumerate(sizes):
        y[index] = number(size)


def evaluate(y: Destination) -> Launch:
    """Launch a map in the order that `y` lies in memory."""
    return elementwise.launch(y.transposed(*memory_order(y.y)).coalesced())
