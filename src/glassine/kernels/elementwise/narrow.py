"""16-bit floats, held as their bits. The conversions are integer operations, which every target has."""

from __future__ import annotations

from typing import Any

from glassine.dtypes import DType, bf16, f32, u16, u32
from glassine.jit import Number, at_most, select

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def from_bits(bits: Number, *, dtype: DType) -> Number:
    """Return the float32 that the bits of an f16 or a bf16 stand for."""
    word = bits.to(u32)
    if dtype is bf16:
        return (word << 16).view(f32)
    size = word & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = ((size | 0x3F000000).view(f32) - 0.5).view(u32)  # in a half, the last place is worth 2⁻²⁴
    magnitude = select(size < 0x400, subnormal, select(size < 0x7C00, normal, normal + _REBIAS))
    return (magnitude | (word >> 15 << 31)).view(f32)


def to_bits(x: Number, *, dtype: DType, **_: Any) -> Number:
    """Return the bits of the f16 or bf16 nearest to a float32, ties to even."""
    word = x.view(u32)
    size = word & 0x7FFFFFFF
    if dtype is bf16:
        magnitude, nan = _rounded(size, 16), 0x7FC0
    else:
        subnormal = (size.view(f32) + 0.5).view(u32) & 0xFFFF
        magnitude = select(size < _REBIAS + (1 << 23), subnormal, at_most(_rounded(size - _REBIAS, 13), 0x7C00))
        nan = 0x7E00
    return (select(size > _INFINITY, nan, magnitude) | (word >> 31 << 15)).to(u16)


def _rounded(word: Number, dropped: int) -> Number:
    return (word + ((1 << dropped - 1) - 1) + ((word >> dropped) & 1)) >> dropped
