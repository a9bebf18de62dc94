"""Rounding to bf16, the upper half of an f32."""

from __future__ import annotations

from glassine.dtypes import f32, u16, u32
from glassine.jit import pinned
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Number, select

_EXPONENT, _SIGN, _QUIET = 0x7F800000, 0x80000000, 0x400000


def to_bf16(x: Number) -> Number:
    """Return the bits of the nearest bf16 of each lane, ties to even. As in the CPU, denormals are zero."""
    if emitter().target.has_bf16 and x.width == pinned.WIDTH:
        return pinned.to_bf16(x)
    if emitter().target.has_bf16 and x.width == 2 * pinned.WIDTH:
        return pinned.pair_to_bf16(x.shuffle(range(pinned.WIDTH)), x.shuffle(range(pinned.WIDTH, x.width)))
    if x.width > 2 * pinned.WIDTH:
        low, high = (to_bf16(x.shuffle(range(start, start + x.width // 2))) for start in (0, x.width // 2))
        return low.shuffle(range(x.width), high)
    word = flushed(x).view(u32)
    return (select(x != x, word | _QUIET, word + 0x7FFF + (word >> 16 & 1)) >> 16).to(u16)


def flushed(x: Number) -> Number:
    """Return `x` with zeros for denormal numbers."""
    word = x.view(u32)
    return select(word & _EXPONENT == 0, word & _SIGN, word).view(f32)


def interleave(first: Number, second: Number) -> Number:
    """Return words that hold the nearest bf16 of two vectors, lane by lane. They pass for f32."""
    width = first.width
    both = to_bf16(first.shuffle(range(2 * width), second))
    return both.shuffle([lane + side * width for lane in range(width) for side in (0, 1)]).view(f32)
