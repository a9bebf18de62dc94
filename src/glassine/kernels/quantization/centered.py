"""Prepare the operands of a product of bytes that are both known only at run time, each with a zero point:

    (a - α)(b - β) = ab - α Σb - β Σ(a - α)

Each kernel lays one operand out for the tile, and works out its term on the way.
"""

from __future__ import annotations

from typing import Any

from glassine.dtypes import i32, u8
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_most,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    select,
    target,
)
from glassine.jit.bytes import QUAD, dot
from glassine.kernels.movement.transpose import transpose_block

_ONES, _SIGNS = 0x01010101, 0x80808080 - 2**32


def _signed(zero_point: Tensor) -> Number:
    """Return the zero point of the right operand once that is signed."""
    return zero_point[()].to(i32) - (128 if zero_point.dtype is u8 else 0)


@kernel
def stage_rows(a: In, alpha: In, beta: In, rows: Out, terms: Out) -> None:
    """Copy the bytes `a[..., row, depth]`, and give each row its term, -β Σ(a - α)."""
    *outer, depth = a.shape
    for *row, _ in parallel(*outer, 1, cost=20 + 2 * depth // target().lanes):
        total = accumulator(0, i32)
        for k in lanes(depth):
            rows[(*row, k)] = byte = a[(*row, k)]
            total += byte.to(i32)
        terms[(*row, 0)] = _signed(beta) * (alpha[()].to(i32) * number(depth).to(i32) - total.sum())


@kernel
def pack_columns(b: In, alpha: In, packed: Out, terms: Out) -> None:
    """Pack `b[..., depth, column]` signed, as `[..., panel, quad, column]`, and give each column its term, -α Σb."""
    *batch, depth, columns = b.shape
    (panels, quads, width), size = packed.shape[-3:], target().lanes
    is_in_words = b.strides[-2] == 1 and depth % QUAD == 0 and b.strides[-1] % QUAD == 0
    signs, ones = _SIGNS if b.dtype is u8 else 0, number(_ONES, i32).splat(size)
    is_slow = not is_in_words and b.strides[-1] != 1

    for *outer, panel, _ in parallel(*batch, panels, 1, cost=quads * width * (4 if is_slow else 1) // 2):
        first, out = number(panel) * width, packed[(*outer, panel)]
        count = at_most(columns - first, width)
        source = b[tuple(outer)].sliced(1, first, count)
        if is_in_words:
            transpose_block(Tensor(source.address(), i32, (count, quads), (b.strides[-1] // QUAD, 1)), out)
        for start in loop(0, width, size):
            whole, used = Lanes(start, size), Lanes(start, size, None if columns % width == 0 else count - start)
            total = accumulator(0, i32)
            for quad in loop(depth // QUAD):
                word = out[quad, used] if is_in_words else _word([source[quad * QUAD + k, used] for k in range(QUAD)])
                out[quad, whole] = word = word ^ signs
                total.set(dot(total, ones, word, small=True))
            for quad in loop(depth // QUAD, quads):  # the depth ends in zeros
                places = [number(quad) * QUAD + k for k in range(QUAD)]
                rows = ((k, source[at_most(k, depth - 1), used].view(u8) ^ (signs & 0xFF)) for k in places)
                out[quad, whole] = word = _word([select(k < depth, row, 0) for k, row in rows])
                total.set(dot(total, ones, word, small=True))
            terms[(*outer, 0, used + first)] = -alpha[()].to(i32) * total


def _word(rows: list[Number]) -> Any:
    """Interleave four vectors of bytes."""
    first, second, third, fourth = (row.view(u8).to(i32) for row in rows)
    return first | second << 8 | third << 16 | fourth << 24
