"""Atomics, spinning, checked arithmetic and failure reports, mainly for the thread pool and the plan interpreter."""

from __future__ import annotations

from glassine.dtypes import boolean, i32, i64
from glassine.jit import ir
from glassine.jit.control import give, when
from glassine.jit.emitter import emitter
from glassine.jit.ir import BIT, POINTER, WORD
from glassine.jit.numbers import Index, Number, number
from glassine.jit.tensor import memory

FAILURE_WORDS = 5
"""A failure record: which of the kernel's messages, counted from 1, and up to four numbers to put in it."""

_FLAGGED = ir.Type("{i64, i1}")


def _pointer(address: Index) -> ir.Value:
    return emitter().builder.convert("inttoptr", number(address).ir, POINTER)


def atomic_load(address: Index) -> Number:
    """Read a word. Like every atomic here, it is sequentially consistent."""
    return Number(emitter().builder.effect(WORD, f"load atomic i64, {_pointer(address)} seq_cst, align 8"), i64)


def atomic_store(address: Index, value: Index) -> None:
    """Write a word."""
    atomic_swap(address, value)


def atomic_swap(address: Index, value: Index) -> Number:
    """Write a word and return what it was."""
    return _update("xchg", address, value)


def atomic_add(address: Index, amount: Index) -> Number:
    """Add to a word and return what it was."""
    return _update("add", address, amount)


def _update(operation: str, address: Index, operand: Index) -> Number:
    text = f"atomicrmw {operation} {_pointer(address)}, {number(operand).ir} seq_cst"
    return Number(emitter().builder.effect(WORD, text), i64)


def _unpack(pair: ir.Value) -> tuple[Number, Number]:
    word, flag = (emitter().builder.pure(kind, f"extractvalue {pair}, {i}") for i, kind in enumerate((WORD, BIT)))
    return Number(word, i64), Number(flag, boolean)


def compare_and_swap(address: Index, expected: Index, value: Index) -> Number:
    """Write a word if it holds `expected`, and say whether it did."""
    text = f"cmpxchg {_pointer(address)}, {number(expected).ir}, {number(value).ir} seq_cst seq_cst"
    return _unpack(emitter().builder.effect(_FLAGGED, text))[1]


def relax() -> None:
    """Tell the CPU that this is a spin loop."""
    active = emitter()
    if active.target.is_x86:
        active.intrinsic("llvm.x86.sse2.pause", ir.VOID, [])
    else:
        active.intrinsic("llvm.aarch64.hint", ir.VOID, [number(1, i32).ir])


def checked(operation: str, a: Index, b: Index) -> tuple[Number, Number]:
    """Return the "add", "sub" or "mul" of two words, and whether it overflowed."""
    return _unpack(emitter().intrinsic(f"llvm.s{operation}.with.overflow.i64", _FLAGGED, [number(a).ir, number(b).ir]))


def copy_bytes(destination: Index, source: Index, count: Index) -> None:
    """Copy between addresses; the ranges may overlap."""
    operands = [_pointer(destination), _pointer(source), number(count).ir, number(False).ir]
    emitter().intrinsic("llvm.memmove.p0.p0.i64", ir.VOID, operands)


def fail_if(condition: Number, message: str, *shown: Index) -> None:
    """End the task, and after it the run, if `condition` holds. `message` has a {} for each of `shown`."""
    active = emitter()
    if message not in active.failures:
        active.failures.append(message)
    with when(condition):
        record = memory(Number(active.word(0), i64))
        with when(compare_and_swap(record.address(), 0, active.failures.index(message) + 1)):
            for index, value in enumerate(shown[: FAILURE_WORDS - 1], 1):
                record[index] = value
        give()
