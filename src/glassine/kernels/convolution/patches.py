"""Convolution as a matrix product whose rows are the windows of an image, read where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import i64, u8
from glassine.jit import Lanes, Tensor, at_most, loop, number, scratch, select, target, variable, when
from glassine.jit.control import forever, unravel
from glassine.jit.numbers import Index
from glassine.jit.tensor import dense_strides
from glassine.kernels.matmul.rows import Cut, Pointers, per_word


@dataclass(frozen=True)
class Patches:
    """One row for each output pixel of `x[group, image, *space, channel]`, whose channels are contiguous.

    A task lists the address of every tap of its rows; a tap in the padding points at `zeros`, and a tile skips one
    that does so for all its rows. The product's output is `[group, ..., pixel, channel]`, with the pixels in row-major
    order over however many axes.
    """

    x: Tensor
    zeros: Tensor
    output: Shape
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: Shape
    padded: tuple[bool, ...]

    @property
    def depth(self) -> Dim:
        return self.grain * math.prod(self.kernel)

    @property
    def grain(self) -> Dim:
        """The words of one tap. Its last is read whole."""
        return dims.ceildiv(self.x.shape[-1], per_word(self.x.dtype))

    @property
    def footprint(self) -> Dim:
        return self.grain * min(math.prod(self.kernel), 2 * math.prod(self.strides))

    def reader(self, capacity: int, shape: Shape) -> Callable[[tuple[Index, ...], Index, Index], Cut]:
        table = scratch(i64, math.prod(self.kernel), capacity + target().lanes)
        listed_group, listed_pixel = variable(-1), variable(-1)

        def cut(row: Index, start: Any, depth: Any) -> Pointers:
            taps = table.sliced(0, start // self.grain, depth // self.grain)
            blank = 0 if self.x.dtype is u8 else self.zeros.address()  # bytes are padded with their zero point
            return Pointers(taps.sliced(1, row, capacity), self.grain, blank)

        def block(outer: tuple[Any, ...], first: Index, count: Index) -> Cut:
            pixel = sum(index * stride for index, stride in zip((*outer[1:], first), dense_strides(shape[1:-1])))
            with when((listed_group != outer[0]) | (listed_pixel != pixel)):  # consecutive tasks share their rows
                listed_group.set(outer[0])
                listed_pixel.set(pixel)
                self._list(table, self.x[outer[0]], pixel, count)
            return cut

        return block

    def _list(self, table: Tensor, x: Tensor, first: Any, count: Any) -> None:
        """Fill the table by runs of pixels along the last axis. Whole vectors are stored, so it has room to spare."""
        done, width = variable(0), target().lanes // 2
        with forever() as leave:
            leave(done >= count)
            image, *corner = unravel(first + done, (x.shape[0], *self.output))
            run = at_most(count - done, self.output[-1] - corner[-1])
            for tap in loop(math.prod(self.kernel)):
                offsets = unravel(tap, self.kernel)
                for j in loop(0, run, width):
                    address, inside = x.address(image), number(True)
                    for axis, (o, k) in enumerate(zip(corner, offsets)):
                        position = number(o * self.strides[axis] + k * self.dilations[axis] - self.begins[axis])
                        step = x.strides[axis + 1] * x.dtype.itemsize
                        address += position * step
                        if axis == len(corner) - 1:
                            address += (Lanes(j, width) * (self.strides[axis] * step)).indices
                            position += (Lanes(j, width) * self.strides[axis]).indices
                        if self.padded[axis]:
                            inside &= (position >= 0) & (position < x.shape[axis + 1])
                    table[tap, Lanes(done + j, width)] = select(inside, address, self.zeros.address())
            done += run
