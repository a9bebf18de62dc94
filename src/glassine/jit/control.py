"""Loops, branches and variables. A Python `for` over one of these loops runs its body at trace time, to emit it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, i32, i64
from glassine.errors import SchemaError
from glassine.jit import ir
from glassine.jit.emitter import emitter
from glassine.jit.ir import POINTER, WORD
from glassine.jit.numbers import Index, Number, clamp, llvm_type, number, select, vector


class Variable(Number):
    """A number that can be assigned, with `set` or `+=`. In the tail of a `lanes` loop, idle lanes keep their value."""

    __slots__ = ("_cell",)

    def __init__(self, initial: Number) -> None:
        self.dtype, self.width = initial.dtype, initial.width
        self._cell = emitter().prologue.effect(POINTER, f"alloca {llvm_type(self.dtype, self.width)}")
        self._assign(initial)

    @property
    def ir(self) -> ir.Value:
        builder = emitter().builder
        if self._cell not in builder.block.known:
            builder.block.known[self._cell] = builder.load(llvm_type(self.dtype, self.width), self._cell, 1)
        return builder.block.known[self._cell]

    def snapshot(self) -> Number:
        return self.like(self.ir)

    def _assign(self, value: Number) -> None:
        builder, held = emitter().builder, value.ir
        builder.store(held, self._cell, 1)
        builder.block.known[self._cell] = held

    def set(self, value: Any) -> None:
        """Assign `value`."""
        value, tail = number(value, self.dtype).splat(self.width), emitter().tail
        if tail is not None and tail.width == self.width:
            value = select(tail.mask, value, self)
        self._assign(value)

    def __iadd__(self, other: Any) -> Variable:  # type: ignore[misc]
        self.set(self + other)
        return self

    def __isub__(self, other: Any) -> Variable:  # type: ignore[misc]
        self.set(self - other)
        return self


def variable(initial: Any, dtype: DType | None = None) -> Variable:
    """Return a new variable of the type of `initial`."""
    return Variable(number(initial, dtype))


def accumulator(initial: Any, dtype: DType | None = None, *, width: int = 0) -> Variable:
    """Return a new vector variable, by default as wide as `lanes` steps, with `initial` in every lane."""
    return Variable(number(initial, dtype).splat(width or emitter().target.lanes))


@dataclass(frozen=True, eq=False)
class Lanes:
    """The index of a vector: `width` positions from `start`, `step` apart, of which only the first `count` are real."""

    start: Index
    width: int
    count: Index | None = None
    step: Index = 1

    @property
    def indices(self) -> Number:
        """The positions, as a vector."""
        return vector(range(self.width)) * self.step + self.start

    @property
    def mask(self) -> Number:
        """Which lanes are real."""
        count = self.width if self.count is None else clamp(self.count, 0, self.width)
        return vector(range(self.width), i32) < number(count, i32)

    def __add__(self, shift: Index) -> Lanes:
        return replace(self, start=self.start + shift)

    def __sub__(self, shift: Index) -> Lanes:
        return replace(self, start=self.start - shift)

    def __mul__(self, factor: Index) -> Lanes:
        return replace(self, start=self.start * factor, step=self.step * factor)

    __radd__, __rmul__ = __add__, __mul__


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Any]:
    """A native loop over what `range` would give. `step` must be positive."""
    start, stop = (0, first) if stop is None else (first, stop)
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
        yield from range(start, stop, step)
        return
    active, limit, stride, index = emitter(), number(stop), number(step), variable(start)
    body, done = active.block(), active.block()
    active.builder.fork((index < limit).ir, body, done)
    active.builder.block = body
    current = index.snapshot()
    yield current
    following = current.like(active.builder.binary("add nsw", current.ir, stride.ir))
    index.set(following)
    active.builder.fork((following < limit).ir, body, done)
    active.builder.block = done


def lanes(count: Index, *, width: int = 0) -> Iterator[Lanes]:
    """A native loop over `count` elements, a vector at a time. The body is emitted again, masked, for the tail."""
    active = emitter()
    width = width or active.target.lanes
    left = count % width if width > 1 else 0
    for start in loop(0, count - left, width):
        yield Lanes(start, width)
    if not isinstance(left, int) or left:
        with when(True if isinstance(left, int) else number(left) > 0):
            outer, active.tail = active.tail, Lanes(count - left, width, left)
            yield active.tail
            active.tail = outer


def parallel(*extents: Dim, cost: Dim = 1000) -> Iterator[Any]:
    """The kernel's outermost loop, which threads share: one index for each extent, the last varying fastest.

    `cost` is a rough count of CPU cycles for one iteration; cheap loops stay on one thread. Whatever a kernel does
    outside this loop, every task does, so there it may only read.
    """
    active = emitter()
    if active.work is not None:
        raise SchemaError("a kernel may have only one `parallel` loop")
    active.work = dims.prod(extents), cost
    if active.work[0] == 0:
        return  # the body may divide by an extent
    for flat in loop(*(Number(bound, i64) for bound in active.function.parameters[1:3])):
        indices = unravel(flat, extents)
        yield indices[0] if len(extents) == 1 else indices


def unravel(flat: Any, extents: Sequence[Index]) -> tuple[Any, ...]:
    """Split a row-major position into one index for each extent."""
    indices: list[Any] = []
    for axis, extent in reversed(list(enumerate(extents))):
        if isinstance(extent, int) and extent <= 1:
            indices.append(0)
        elif all(isinstance(outer, int) and outer == 1 for outer in extents[:axis]):
            indices.append(flat)
        else:
            quotient = _divide_unsigned(flat, extent)
            indices.append(flat - quotient * extent)
            flat = quotient
    return tuple(reversed(indices))


def _divide_unsigned(a: Any, b: Index) -> Any:
    return a.like(emitter().builder.binary("udiv", a.ir, number(b).ir)) if isinstance(a, Number) else a // b


@contextmanager
def when(condition: Number | bool) -> Iterator[None]:
    """Run the block only if the scalar `condition` holds."""
    if condition is True:
        yield
        return
    active = emitter()
    then, done = active.block(), active.block()
    active.builder.fork(number(condition).ir, then, done)
    active.builder.block = then
    yield
    active.builder.jump(done)
    active.builder.block = done


def branch(condition: Number | bool) -> Iterator[bool]:
    """Emit the body twice, for `True` and for `False`, and run the one that `condition` picks."""
    if not isinstance(condition, Number):
        yield condition
        return
    active = emitter()
    blocks, done = {True: active.block(), False: active.block()}, active.block()
    active.builder.fork(condition.ir, blocks[True], blocks[False])
    for case, block in blocks.items():
        active.builder.block = block
        yield case
        active.builder.jump(done)
    active.builder.block = done


def cases(subject: Index, options: Sequence[int] | Mapping[int, Any]) -> Iterator[int]:
    """Emit the body once for each option, and run the one that `subject` equals, if any."""
    if isinstance(subject, int):
        yield from [subject] * (subject in options)
        return
    active = emitter()
    done, blocks = active.block(), {option: active.block() for option in options}
    table = " ".join(f"{WORD(int(option))}, {block.label}" for option, block in blocks.items())
    active.builder.do(f"switch {number(subject).ir}, {done.label} [{table}]")
    for option, block in blocks.items():
        active.builder.block = block
        yield option
        active.builder.jump(done)
    active.builder.block = done


@contextmanager
def forever() -> Iterator[Callable[..., None]]:
    """Repeat the block. It is given a function `leave(condition=True)` that ends the loop."""
    active = emitter()
    body, done = active.block(), active.block()

    def leave(condition: Number | bool = True) -> None:
        staying = active.block()
        active.builder.fork(number(condition).ir, done, staying)
        active.builder.block = staying

    active.builder.jump(body)
    active.builder.block = body
    yield leave
    active.builder.jump(body)
    active.builder.block = done


def give(result: Index = 0) -> None:
    """Return from the function."""
    active = emitter()
    active.builder.do(f"ret {number(result, i64).ir}")
    active.builder.block = active.block()


def call(address: Index, *arguments: Index) -> Number:
    """Call the native function at `address` with word arguments, and return its word."""
    builder = emitter().builder
    function = builder.convert("inttoptr", number(address).ir, POINTER)
    return Number(builder.call(WORD, function.name, [number(argument, i64).ir for argument in arguments]), i64)
