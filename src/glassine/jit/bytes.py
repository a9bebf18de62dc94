"""Dot products of bytes, in the best instructions of each target. All are exact: none saturates."""

from __future__ import annotations

from glassine.dtypes import DType, i8, i16, i32, u8, u16
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Number, llvm_type, number
from glassine.jit.targets import Target

QUAD = 4
"""How many neighbouring bytes make one lane of a dot product."""


def has_dot(target: Target) -> bool:
    """Say whether `dot` is a single instruction, which needs no registers to spare."""
    return target.has({16: "avx512vnni", 8: "avxvnni"}.get(target.lanes, "i8mm"))


def dot(total: Number, unsigned: Number, signed: Number, *, small: bool = False) -> Number:
    """Return `total` plus, in each i32 lane, the products of the four unsigned and the four signed bytes there.

    The factors are registers of any dtype. `small` promises that the unsigned bytes are under 128.
    """
    target, a, b = emitter().target, unsigned.view(u8), signed.view(i8)
    if target.is_x86:
        if has_dot(target):
            return _call(f"x86.avx512.vpdpbusd.{32 * target.lanes}", i32, total, a, b)
        if small and target.lanes > 4:
            pairs = _call(_x86("pmaddubs.w.512", "pmadd.ub.sw"), i16, a, b)
            return total + _pairs(pairs, number(1, i16).splat(pairs.width))
        left, right = a.view(u16), b.view(i16)
        return total + (_pairs(left & 0xFF, right << 8 >> 8) + _pairs(left >> 8, right >> 8))
    if has_dot(target):
        return _call("aarch64.neon.usdot.v4i32.v16i8", i32, total, a, b)
    if target.has("dotprod"):
        if small:
            return _signed_dot(total, a, b)
        shift = _signed_dot(number(0, i32).splat(total.width), number(-128, i8).splat(b.width), b)
        return _signed_dot(total - shift, a ^ 0x80, b)
    return total + portable_dot(a, b)


def portable_dot(a: Number, b: Number) -> Number:
    """Return the sums of four products, in operations that every target has. One product fits in 16 bits."""
    return _neighbours(_neighbours((a.to(i16) * b.to(i16)).to(i32)))


def _neighbours(x: Number) -> Number:
    return x.shuffle(range(0, x.width, 2)) + x.shuffle(range(1, x.width, 2))


def _pairs(a: Number, b: Number) -> Number:
    """Multiply 16-bit lanes, and add neighbours in 32 bits."""
    return _call(_x86("pmaddw.d.512", "pmadd.wd"), i32, a, b)


def _signed_dot(total: Number, a: Number, b: Number) -> Number:
    return _call("aarch64.neon.sdot.v4i32.v16i8", i32, total, a, b)


def _x86(widest: str, narrower: str) -> str:
    return {16: f"x86.avx512.{widest}", 8: f"x86.avx2.{narrower}", 4: f"x86.sse2.{narrower}"}[emitter().target.lanes]


def _call(name: str, dtype: DType, *operands: Number) -> Number:
    """Call an intrinsic that gives one register of `dtype`."""
    width = emitter().target.lanes * 32 // dtype.bits
    result = emitter().intrinsic(f"llvm.{name}", llvm_type(dtype, width), [x.ir for x in operands])
    return Number(result, dtype, width)
