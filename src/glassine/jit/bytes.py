"""Dot products of bytes, and rounding to bytes, in the best instructions of each target."""

from __future__ import annotations

from collections.abc import Sequence

from glassine.dtypes import DType, i8, i16, i32, u8, u16
from glassine.jit import pinned
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Number, at_most, llvm_type, number, select
from glassine.jit.targets import Target

QUAD = 4
"""How many neighbouring bytes make one lane of a dot product."""

SMALL = 64
"""The largest magnitude of a signed byte of which two products with unsigned ones always fit in 16 bits."""

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_PRESENT_ROUNDING = 4


def has_dot(target: Target) -> bool:
    """Say whether `dot` is a single instruction, which needs no registers to spare."""
    return target.has({16: "avx512vnni", 8: "avxvnni"}.get(target.lanes, "i8mm"))


def rewards_small(target: Target) -> bool:
    """Say whether products of bytes are faster if the sum of any two is known to fit in 16 bits."""
    return target.is_x86 and target.lanes > 4 and not has_dot(target)


def dot(total: Number, unsigned: Number, signed: Number, *, small: bool = False) -> Number:
    """Return `total` plus, in each i32 lane, the products of the four unsigned and the four signed bytes there.

    No partial sum saturates. The factors are registers of any dtype.
    `small` promises that the unsigned bytes are under 128.
    """
    target, a, b = emitter().target, unsigned.view(u8), signed.view(i8)
    if target.is_x86:
        if has_dot(target):
            return _call(f"x86.avx512.vpdpbusd.{32 * target.lanes}", i32, total, a, b)
        if small and rewards_small(target):
            return dot_small(total, a, b)
        even, odd = (_pairs(widen(a, parity), widen(b, parity)) for parity in (0, 1))
        return total + (even + odd)
    if has_dot(target):
        return _call("aarch64.neon.usdot.v4i32.v16i8", i32, total, a, b)
    if target.has("dotprod"):
        if small:
            return signed_dot(total, a, b)
        shift = signed_dot(number(0, i32).splat(total.width), number(-128, i8).splat(b.width), b)
        return signed_dot(total - shift, a ^ 0x80, b)
    for parity in (0, 1):  # one product fits in 16 bits
        total = total + _call("aarch64.neon.saddlp.v4i32.v8i16", i32, widen(a, parity) * widen(b, parity))
    return total


def signed_dot(total: Number, a: Number, b: Number) -> Number:
    """Do what `dot` does for two signed factors. It needs Arm's dotprod, and is fastest if `a` repeats one lane."""
    return _call("aarch64.neon.sdot.v4i32.v16i8", i32, total, b.view(i8), a.view(i8))


def widen(x: Number, parity: int) -> Number:
    """Return the even (0) or the odd (1) bytes of `x`, as i16."""
    if x.dtype is u8:
        return (x.view(u16) >> 8 if parity else x.view(u16) & 0xFF).view(i16)
    return (x.view(i16) if parity else x.view(i16) << 8) >> 8


def dot_shorts(totals: Sequence[Number], a: Number, vectors: Sequence[Number]) -> list[Number]:
    """Add to each total, in each i32 lane, the products of the two i16 of `a` and of its vector, modulo 2³².

    It needs x86. With all products ahead of the sums, Zen 3 keeps the sums off its multipliers more often.
    """
    if emitter().target.has("avx512vnni"):
        return [pinned.dot_shorts(total, a, b) for total, b in zip(totals, vectors)]
    products = [pinned.settled(_pairs(a.view(i16), b.view(i16))) for b in vectors]
    return [pinned.settled(total + product) for total, product in zip(totals, products)]


def dot_small(total: Number, unsigned: Number, signed: Number) -> Number:
    """Do what `dot` does where `rewards_small`, for factors of which one has seven bits. Larger ones saturate."""
    pairs = _call(_x86("pmaddubs.w.512", "pmadd.ub.sw"), i16, unsigned.view(u8), signed.view(i8))
    return total + _pairs(pairs, number(1, i16).splat(pairs.width))


def round_to_bytes(x: Number, *, zero: int, to: DType) -> Number:
    """Return saturate(round(x) + zero), with ties to even. NaN gives the least byte. Four registers go fastest."""
    target, low = emitter().target, 0 if to is u8 else -128
    x = at_most(x, float(low + 255 - zero))
    if not target.is_x86 or x.width != QUAD * target.lanes:
        x = select(x > float(low - zero), x, float(low - zero))
        return (x + _ROUNDER).view(i32).to(to) + zero
    a, b, c, d = (_nearest(x.shuffle(range(start, start + target.lanes))) for start in range(0, x.width, target.lanes))
    shorts = [_call(_x86("packssdw.512", "packssdw", "packssdw.128"), i16, *pair) for pair in ((a, b), (c, d))]
    pack = "packuswb" if to is u8 else "packsswb"
    shifted = (part.intrinsic("sadd.sat", zero) for part in shorts)
    packed = _call(_x86(f"{pack}.512", pack, f"{pack}.128"), to, *shifted)
    # Each 128 bits were packed apart, and hold four bytes of every register.
    return packed.view(i32).shuffle([i for first in range(4) for i in range(first, target.lanes, 4)]).view(to)


def _nearest(x: Number) -> Number:
    """Round one x86 register to i32. What is too low for that, and NaN, give the least integer."""
    if x.width == 16:
        unmasked = number(0, i32).splat(16), number(0xFFFF, u16), number(_PRESENT_ROUNDING, i32)
        return _call("x86.avx512.mask.cvtps2dq.512", i32, x, *unmasked)
    return _call("x86.avx.cvt.ps2dq.256" if x.width == 8 else "x86.sse2.cvtps2dq", i32, x)


def _pairs(a: Number, b: Number) -> Number:
    """Multiply 16-bit lanes, and add neighbours in 32 bits."""
    return _call(_x86("pmaddw.d.512", "pmadd.wd"), i32, a, b)


def _x86(avx512: str, avx2: str, sse2: str = "") -> str:
    return {16: f"x86.avx512.{avx512}", 8: f"x86.avx2.{avx2}", 4: f"x86.sse2.{sse2 or avx2}"}[emitter().target.lanes]


def _call(name: str, dtype: DType, *operands: Number) -> Number:
    """Call an intrinsic that gives one register of `dtype`."""
    width = emitter().target.lanes * 32 // dtype.bits
    result = emitter().intrinsic(f"llvm.{name}", llvm_type(dtype, width), [x.ir for x in operands])
    return Number(result, dtype, width)
