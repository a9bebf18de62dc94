"""Matrix products of f64 and of integers, for which the GEMM driver has no format."""

from __future__ import annotations

from glassine import dims
from glassine.jit import In, Lanes, accumulator, at_most, kernel, loop, number, parallel, scratch, target, when
from glassine.jit.tensor import memo, when_new
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import wide

_ROWS, _TILES = 6, 8
"""The rows of a tile of sums in registers, and the tiles of a task."""


@kernel
def plain_product(a: In, b: In, y: Destination) -> None:
    """y = a @ b, where all have the same leading axes. A thread packs one panel of `b` at a time, if it is reused."""
    *batch, rows, columns = y.shape
    depth, height = a.shape[-1], min(_ROWS, max(dims.bounds(rows)[1], 1))
    width = min(wide(columns), target().lanes * (target().registers // 8) * 4 // max(a.dtype.itemsize, 4))
    packs = not dims.is_at_most(rows, _ROWS)
    note, panel = memo(), scratch(b.dtype, depth * packs, width)
    extents, whole = (*batch, dims.ceildiv(columns, width)), Lanes(0, width)
    cost = dims.minimum(rows, height * _TILES) * (depth + 2) * 2
    for *outer, across, down in parallel(*extents, dims.ceildiv(rows, height * _TILES), cost=cost):
        j = Lanes(across * width, width, None if columns % width == 0 else at_most(columns - across * width, width))
        if packs:
            with when_new(note, (*outer, across), extents):
                for k in loop(depth):
                    panel[k, whole] = b[*outer, k, j]
        first = down * height * _TILES
        for top in loop(first, at_most(first + height * _TILES, rows), height):
            lines = [a[*outer, at_most(top + i, rows - 1)] for i in range(height)]  # a last tile repeats the last row
            sums = [accumulator(0, a.dtype, width=width) for _ in lines]
            for k in loop(depth):
                factor = panel[k, whole] if packs else b[*outer, k, j]
                for line, total in zip(lines, sums):
                    total.set(total + line[k] * factor)
            for i, total in enumerate(sums):
                with when(number(top + i) < rows):
                    y[*outer, top + i, j] = total.snapshot()
