"""Inline assembly that LLVM may neither change nor reorder. All but `opaque` need x86.

A loop that needs all the registers has one good schedule, and LLVM does not find it: it hoists loads, rotates the sums
through other registers, and spills. It also turns an integer broadcast, which AMD's cores do in the load unit, into a
float one, which takes a turn on the arithmetic units.
"""

from __future__ import annotations

from glassine.dtypes import DType, f32, i32, u16
from glassine.errors import UnsupportedError
from glassine.jit import cpu
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Number, llvm_type

WIDTH = 16


def broadcast(address: Number, offset: Number, displacement: int = 0) -> Number:
    """Return the f32 at the sum of an address and two byte counts, in every lane."""
    return _instruction(f"vpbroadcastd {displacement}($1,$2), $0", "=v,r,r", f32, address, offset)


def add(a: Number, b: Number) -> Number:
    """Return a + b."""
    return _instruction("vaddps $1, $2, $0", "=v,v,v", f32, a, b)


def multiply_add(total: Number, a: Number, b: Number) -> Number:
    """Return total + a · b, in the register of `total`."""
    return _instruction("vfmadd231ps $1, $2, $0", "=v,v,v,0", f32, a, b, total)


def dot_bf16(total: Number, a: Number, b: Number) -> Number:
    """Return `total` plus, in each lane, the products of the two bf16 that `a` and `b` hold there."""
    return _instruction("vdpbf16ps $1, $2, $0", "=v,v,v,0", f32, a, b, total)


def dot_shorts(total: Number, a: Number, b: Number) -> Number:
    """Return `total` plus the products of each lane's two i16. LLVM would use two instructions on Intel's cores."""
    return _instruction("vpdpwssd $1, $2, $0", "=v,v,v,0", i32, a, b, total)


def to_bf16(x: Number) -> Number:
    """Return the bits of the nearest bf16 of each lane."""
    return _instruction("vcvtneps2bf16 $1, $0", "=v,v", u16, x)


def pair_to_bf16(low: Number, high: Number) -> Number:
    """The same for two registers, into one."""
    _require_assembler()
    assembly = 'asm "vcvtne2ps2bf16 $2, $1, $0", "=v,v,v"'
    return Number(emitter().builder.call(llvm_type(u16, 2 * WIDTH), assembly, [high.ir, low.ir]), u16, 2 * WIDTH)


def opaque(x: Number) -> Number:
    """Return an integer of which LLVM knows nothing, so that it keeps it in a register."""
    return x.like(emitter().builder.call(x.ir.type, 'asm "", "=r,0"', [x.ir]))


def settled(x: Number) -> Number:
    """Return an x86 register, computed by this point. LLVM cannot regroup an integer sum across it."""
    registers = "v" if x.width == WIDTH else "x"
    return x.like(emitter().builder.call(x.ir.type, f'asm sideeffect "", "={registers},0"', [x.ir]))


def _instruction(text: str, constraints: str, dtype: DType, *operands: Number) -> Number:
    _require_assembler()
    width = emitter().target.lanes
    assembly = f'asm sideeffect "{text}", "{constraints}"'
    return Number(emitter().builder.call(llvm_type(dtype, width), assembly, [x.ir for x in operands]), dtype, width)


def _require_assembler() -> None:
    """llvmlite has an assembler only for the machine that it runs on, and LLVM ends the process if it lacks one."""
    if cpu.architecture() != "x86_64":
        target = emitter().target
        raise UnsupportedError(
            f"this model's code for {target.full_name} can be compiled only on an x86-64 machine\n"
            f"hint: build it there, or for x86_64-{target.system}-avx2"
        )
