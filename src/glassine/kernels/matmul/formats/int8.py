"""Unsigned bytes in A times signed ones in B, summed exactly in i32. A word is a *quad*: four neighbours in a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import i8, i32, u8
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_most,
    kernel,
    loop,
    number,
    parallel,
    pinned,
    select,
    target,
)
from glassine.jit.bytes import QUAD, SMALL, dot, dot_small, has_dot, rewards_small, signed_dot
from glassine.jit.direct import aligned
from glassine.jit.numbers import Index
from glassine.kernels.matmul.format import Budget, Format, Product, Stage
from glassine.kernels.matmul.formats.shorts import Int16, Widened, add_as_shorts
from glassine.kernels.matmul.rows import Rows
from glassine.kernels.matmul.tile import ROWS, Prefetcher, Sums, Tile, add_by_lane, add_by_word


def pack_bytes(b: np.ndarray, width: int, grain: int = 1) -> np.ndarray:
    """Lay `b[..., tap, depth, column]` out as `[..., panel, quad, column]`, with a multiple of `grain` quads.

    Each tap ends on a whole quad.
    """
    *batch, taps, depth, columns = b.shape
    panels, quads = dims.ceildiv(columns, width), dims.ceildiv(depth, QUAD)
    padded = np.zeros((*batch, panels * width, taps, quads * QUAD), np.int8)
    padded[..., :columns, :, :depth] = np.moveaxis(b, -1, -3)
    packed = aligned((*batch, panels, dims.round_up(taps * quads, grain), width), np.int32)
    packed[..., : taps * quads, :] = padded.view(np.int32).reshape(*batch, panels, width, taps * quads).mT
    return packed


@kernel
def pack_quads(b: In, packed: Out) -> None:
    """Pack the bytes `b[..., tap, depth, column]` as `[..., panel, tap, quad, column]` at run time."""
    *batch, taps, depth, columns = b.shape
    panels, _, quads, width = packed.shape[-4:]
    for *outer, panel, tap in parallel(*batch, panels, taps, cost=depth * (4 if b.strides[-1] == 1 else 60)):
        source = Lanes(panel * width, width, columns - number(panel) * width)
        for quad in loop(quads):
            word = number(0, i32)
            for place in range(QUAD):
                k = number(quad) * QUAD + place
                row = b[(*outer, tap, at_most(k, depth - 1), source)].view(u8).to(i32)
                word = select(k < depth, row, 0) << 8 * place | word
            packed[(*outer, panel, tap, quad, Lanes(0, width))] = word


class Int8(Format):
    """Any bytes. Where x86 has no dot product of them, they are widened to 16 bits."""

    name = precision = "int8"
    operand, sums = u8, i32
    packer = pack_quads

    @property
    def height(self) -> int:
        """On Arm without a mixed dot product, the sums of B or partial products need registers too."""
        if target().is_x86 or has_dot(target()):
            return ROWS
        return 5 if target().has("dotprod") else 4

    def speedup(self, product: Product) -> float:
        if has_dot(target()):
            return 4
        return 3.2 if target().has("dotprod") else Int16.SPEEDUP  # by tests/arm_tiles.py

    def budget(self) -> Budget:
        """Chosen on minilm-int8 and resnet50-int8. More rows share the widening of a panel."""
        budget = replace(super().budget(), group_bytes=target().l1_share(0.54))
        return replace(budget, rows=(144, 204), resident_rows=144) if self.stage is Widened else budget

    @property
    def stage(self) -> type[Stage]:
        return Widened if target().is_x86 and not has_dot(target()) else Stage

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return 2 * steps if self.stage is Widened else a.footprint

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        return (pack_bytes(b, self.width(b.shape[-1])),)

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return dot(total, a, b)

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        if has_dot(target()):
            super().add_depth(sums, line, b, prefetcher)
        elif target().has("dotprod"):
            _add_as_signed(sums, line, b, prefetcher)
        elif target().is_x86 and len(sums) > 1:  # one row shares nothing that would pay
            add_as_shorts(sums, line, b, prefetcher)
        else:
            add_by_word(sums, [line(i) for i in range(len(sums))], b, prefetcher, dot)


class Int7(Int8):
    """Weights of seven bits, as a quantiser's `reduce_range` leaves them. Two of their products fit in 16 bits."""

    name = "int7"
    stage = Stage

    def obstacle(self, product: Product) -> str | None:
        if not product.is_constant:
            return "its weights are not constant"
        return None if rewards_small(target()) else "this CPU gains nothing from small weights"

    def veto(self, filters: np.ndarray) -> str | None:
        return (
            None if filters.min(initial=0) >= -SMALL and filters.max(initial=0) <= SMALL else "its weights need 8 bits"
        )

    def speedup(self, product: Product) -> float:
        return 2.8

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return pinned.settled(dot_small(total, a, b))

    add_depth = Tile.add_depth


def _add_as_signed(sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
    """Add a · b = (a − 128) · b − (−128) · b, in products of signed bytes. The last term is one more row."""
    lines, least = [line(i) for i in range(len(sums))], number(-128, i8).splat(QUAD * target().lanes).view(i32)
    offsets = {column: accumulator(0, i32) for column in sums[0]}
    add_by_lane([*sums, offsets], lines, b, prefetcher, signed_dot, lambda rows: [*(a ^ least for a in rows), least])
    for row in sums:
        for column, total in row.items():
            total -= offsets[column]
