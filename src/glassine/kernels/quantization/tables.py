"""Look-ups in tables that are quantised in blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.dtypes import f32, i32, i64
from glassine.jit import In, Lanes, Number, Out, Tensor, at_most, kernel, lanes, loop, number, parallel, select


@dataclass(frozen=True)
class Table:
    """Rows of fields, lowest first in each byte, that stand for `(field - zero_point) * scale` block by block."""

    data: Tensor
    scales: Tensor
    zero_points: Tensor | int
    """Packed as the data is, or one number."""
    bits: int
    block: int


@kernel
def gather_blocks(table: Table, indices: In, y: Out) -> None:
    """y[i] = row `indices[i]` of the table, or zeros if there is none."""
    (count, width), rows, each = y.shape, table.data.shape[0], 8 // table.bits

    def field(packed: Tensor, k: Any) -> Number:
        return packed[k // each].to(i32) >> number(k % each * table.bits, i32) & 2**table.bits - 1

    for i in parallel(count, cost=2 * width):
        index = number(indices[i], i64)
        exists = (index >= -rows) & (index < rows)
        row = select(exists, select(index < 0, index + rows, index), 0)
        for block in loop(dims.ceildiv(width, table.block)):
            zero = table.zero_points if isinstance(table.zero_points, int) else field(table.zero_points[row], block)
            scale, start = table.scales[row, block], block * table.block
            for j in lanes(at_most(width - number(start), table.block)):
                packed = Lanes(
                    (start + j.start) // each,
                    j.width // each,
                    None if j.count is None else (j.count + each - 1) // each,
                )
                spread = table.data[row, packed].shuffle([lane // each for lane in range(j.width)]).to(i32)
                shifts = Lanes(0, j.width).indices.to(i32) % each * table.bits
                real = ((spread >> shifts & 2**table.bits - 1) - zero).to(f32) * scale
                y[i, j + start] = select(exists, real, 0.0)
