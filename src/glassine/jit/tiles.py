"""Tile registers: Intel's matrix unit, AMX, and a form of it in plain vector code that gives the same bits.

There are eight registers of 16 rows by 16 words. A product adds `a @ b` to a register of sums, where each word of `a`
and of `b` holds two bf16 or four bytes that are neighbours along the depth. In bf16, denormal numbers count as zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from glassine.dtypes import DType, f32, i8, i32, u8, u32
from glassine.jit import ir
from glassine.jit.bfloat16 import flushed
from glassine.jit.bytes import dot
from glassine.jit.control import Lanes, accumulator, loop, when
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Index, Number, number, vector
from glassine.jit.tensor import Tensor, local

SIDE = 16
"""The rows of a register, and the words of each."""

SUMS, FACTORS = range(4), range(4, 8)
"""By convention, the registers that hold sums, and those that hold factors."""

_CONFIGURATION = [1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
"""Palette 1, then the bytes of a row of each register, then the rows of each."""


@contextmanager
def using_tiles(condition: Number | bool = True) -> Iterator[None]:
    """Set up the thread's registers, if `condition` holds, for this block and for the routines that it calls."""
    if emitter().target.emulates_tiles:
        yield
        return
    with when(condition):
        block = local(u8, len(_CONFIGURATION))
        block[Lanes(0, len(_CONFIGURATION))] = vector(_CONFIGURATION, u8)
        _call("ldtilecfg", _pointer(block.address()))
    yield
    with when(condition):
        _call("tilerelease")  # or every switch of threads would save 8 kB


class Tiles:
    """The tile registers, for products whose sums are `dtype`: f32 for bf16, or i32 for unsigned times signed bytes."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def zero(self, tile: int) -> None:
        """Clear a register of sums."""
        _call("tilezero", _register(tile))

    def load(self, tile: int, address: Index, stride: Index, *, streams: bool = False) -> None:
        """Load rows that lie `stride` bytes apart. If it `streams`, they are not kept in L1."""
        _call("tileloaddt164" if streams else "tileloadd64", _register(tile), _pointer(address), number(stride).ir)

    def store(self, tile: int, address: Index, stride: Index) -> None:
        """Store a register of sums."""
        _call("tilestored64", _register(tile), _pointer(address), number(stride).ir)

    def multiply_add(self, sums: int, a: int, b: int) -> None:
        """sums += a @ b."""
        _call("tdpbf16ps" if self.dtype is f32 else "tdpbusd", *map(_register, (sums, a, b)))


class _PlainTiles(Tiles):
    """The same in vector code. Sums lie on the stack, and a factor is read from where it was loaded."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._sums = local(dtype, len(SUMS), SIDE, SIDE)
        self._factors: dict[int, Tensor] = {}

    def zero(self, tile: int) -> None:
        for i in loop(SIDE):
            self._sums[tile, i, Lanes(0, SIDE)] = 0

    def load(self, tile: int, address: Index, stride: Index, *, streams: bool = False) -> None:
        if tile in FACTORS:
            self._factors[tile] = self._rows(address, stride, u32)
        else:
            _copy(self._rows(address, stride, self.dtype), self._sums[tile])

    def store(self, tile: int, address: Index, stride: Index) -> None:
        _copy(self._sums[tile], self._rows(address, stride, self.dtype))

    def multiply_add(self, sums: int, a: int, b: int) -> None:
        lanes, left, right, out = emitter().target.lanes, self._factors[a], self._factors[b], self._sums[sums]
        for i in loop(SIDE):
            for start in loop(0, SIDE, lanes):
                j = Lanes(start, lanes)
                even, odd = (accumulator(0, self.dtype) for _ in range(2))
                for k in loop(SIDE):
                    x, y = left[i, k].splat(lanes), right[k, j]
                    if self.dtype is i32:
                        even.set(dot(even, x, y))
                    else:  # the unit sums the two halves of the words apart
                        even.set(flushed(even + _factor(x << 16) * _factor(y << 16)))
                        odd.set(flushed(odd + _factor(x >> 16 << 16) * _factor(y >> 16 << 16)))
                out[i, j] = out[i, j] + even if self.dtype is i32 else flushed(out[i, j] + flushed(even + odd))

    @staticmethod
    def _rows(address: Index, stride: Index, dtype: DType) -> Tensor:
        return Tensor(number(address), dtype, (SIDE, SIDE), (stride // dtype.itemsize, 1))


def tiles(dtype: DType) -> Tiles:
    """Return the target's tile registers, for sums of `dtype`."""
    return (_PlainTiles if emitter().target.emulates_tiles else Tiles)(dtype)


def _factor(bits: Number) -> Number:
    return flushed(bits.view(f32))


def _copy(source: Tensor, destination: Tensor) -> None:
    for i in loop(SIDE):
        destination[i, Lanes(0, SIDE)] = source[i, Lanes(0, SIDE)]


def _register(tile: int) -> ir.Value:
    return number(tile, i8).ir


def _pointer(address: Index) -> ir.Value:
    return emitter().builder.convert("inttoptr", number(address).ir, ir.POINTER)


def _call(name: str, *operands: ir.Value) -> None:
    emitter().intrinsic(f"llvm.x86.{name}", ir.VOID, operands)
