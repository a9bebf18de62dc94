"""Squared distances between rows and support vectors, summed from differences: |x|² - 2xv + |v|² would cancel."""

from __future__ import annotations

from glassine import dims
from glassine.jit import In, Lanes, accumulator, at_most, branch, kernel, loop, number, parallel, target
from glassine.kernels.elementwise.formula import Destination

_ROWS, _VECTORS = 4, 2


def panel_width() -> int:
    """Return how many support vectors one panel holds."""
    return _VECTORS * target().lanes


@kernel
def squared_distances(x: In, panels: In, y: Destination) -> None:
    """y[i, j] = |x[i] - v[j]|², where `panels[j // width, :, j % width]` is v[j]."""
    (rows, count), (_, features, width), step = y.shape, panels.shape, target().lanes
    cost = dims.minimum(rows, _ROWS) * _VECTORS * (features + y.cycles)
    for block, panel in parallel(dims.ceildiv(rows, _ROWS), panels.shape[0], cost=cost):
        first = number(block * _ROWS)
        for is_full in branch(first + _ROWS <= rows):
            height = _ROWS if is_full else 1
            for i in loop(first, at_most(first + _ROWS, rows), height):
                sums = {(r, v): accumulator(0.0) for r in range(height) for v in range(0, width, step)}
                for k in loop(features):
                    for (r, v), total in sums.items():
                        difference = x[i + r, k] - panels[panel, k, Lanes(v, step)]
                        total += difference * difference
                for (r, v), total in sums.items():
                    start = number(panel * width + v)
                    y[i + r, Lanes(start, step, count - start)] = total
