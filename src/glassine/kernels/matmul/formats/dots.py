"""Products with so few columns that a panel would be mostly padding. Here the depth lies across the lanes instead."""

from __future__ import annotations

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.jit import (
    Lanes,
    Number,
    accumulator,
    at_most,
    branch,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    target,
)
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.format import Format, Packed, Product
from glassine.kernels.matmul.panels import pack_panels
from glassine.kernels.matmul.rows import Rows, runs

_ROWS = 64
_LEAST_DEPTH = 32
"""Shallower products of two activations are better read where they lie, with any strides."""


@kernel
def dots(a: Rows, b: Packed, y: Destination) -> None:
    """y[..., row, column] = a[..., row, :] · b[..., column, :, 0]."""
    *batch, rows, _ = y.shape
    (columns, depth, _), width = b.panels.shape[-3:], target().lanes
    blocks, read, partial = dims.ceildiv(rows, _ROWS), a.reader(_ROWS, y.shape), scratch(f32, columns, width, width)
    whole = Lanes(0, width)

    for *outer, block, _ in parallel(*batch, blocks, 1, cost=_ROWS * columns * (depth // width + 4)):
        first = block * _ROWS
        count = at_most(rows - number(first), _ROWS)
        cut, out, weights = read(tuple(outer), first, count), y[tuple(outer)], b.panels[tuple(outer)]
        for row in loop(0, count, width):
            height = at_most(count - row, width)
            for i in loop(height):
                sums = [accumulator(0.0) for _ in range(columns)]
                for start, line in runs(cut(row + i, 0, depth)):
                    for k in lanes(line.shape[0]):
                        for column, total in enumerate(sums):
                            total += line[k] * weights[column, k + start, 0]
                for column, total in enumerate(sums):
                    partial[column, i, whole] = total
            for column in loop(columns):
                totals = _sum_each([partial[column, i, whole] for i in range(width)])
                for full in branch(height == width):
                    out[Lanes(first + row, width, None if full else height), column] = totals


class Dots(Format):
    """Plain f32 with a panel for each column."""

    name = "dots"
    note = "by dot products"
    driver = dots
    packer = pack_panels

    def obstacle(self, product: Product) -> str | None:
        if not isinstance(product.depth, int) or product.depth < (1 if product.is_constant else _LEAST_DEPTH):
            return "its sums are too short, or of no fixed length"
        return None if product.columns in range(1, target().lanes // 4 + 1) else "there are too many columns"

    def speedup(self, product: Product) -> float:
        depth, columns = dims.fixed((product.depth, product.columns))
        return (depth + 8) / (2 * columns * (dims.ceildiv(depth, target().lanes) + 3))

    def width(self, columns: Dim) -> int:
        return 1


def _sum_each(vectors: list[Number]) -> Number:
    """Return the vector whose lane i is the sum of `vectors[i]`. There are as many as each has lanes."""
    width = run = len(vectors)
    while (run := run // 2) > 0:
        low = [start + i for start in range(0, 2 * width, 2 * run) for i in range(run)]
        high = [index + run for index in low]
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
