"""Write instructions, hand out registers, and turn sizes into arithmetic that is done once."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassine.dims import Apply, Atom, Dim, Expr, Symbol, operations_in
from glassine.errors import GraphError, ShapeError
from glassine.jit.compiler import Code
from glassine.jit.launch import Resident
from glassine.runtime.instructions import WORDS, Fixed, Opcode
from glassine.runtime.program import Grow, Program, Request

Listing = list[tuple[Opcode | None, tuple[int, ...], Request | None]]
"""Instructions before they have positions. One with no opcode places a label."""

_OPCODES = {
    "floordiv": Opcode.DIVIDE,
    "min": Opcode.MINIMUM,
    "max": Opcode.MAXIMUM,
    "if_zero": Opcode.IF_ZERO,
    "float_product": Opcode.FLOAT_PRODUCT,
}


@dataclass(eq=False)
class Segment:
    """A run of steps within which no new size becomes known, and its prologue.

    The prologue has three parts, which go on growing while later steps are assembled: guards and sizes, the layout of
    the segment's arena, and the filling of argument blocks. It is skipped if it has already run in this epoch.
    """

    number: int
    sizes: Listing = field(default_factory=list)
    layout: Listing = field(default_factory=list)
    blocks: Listing = field(default_factory=list)
    scratch: dict[int, None] = field(default_factory=dict)
    """The registers with the scratch sizes of its launches."""


class Writer:
    """The instructions and registers of one program. A label is a register that holds a position."""

    def __init__(self) -> None:
        self.registers = [0] * len(Fixed)
        self.pointers: list[int] = []
        self.codes: list[tuple[int, Code | Resident]] = []
        self.arenas: list[int] = [Fixed.SCRATCH]
        self.symbols: dict[Symbol, int] = {}
        self.segments: list[Segment] = []
        self._listing: Listing = []
        self._listings = [self._listing]
        self._constants: dict[int, int] = {}
        self._computed: dict[Any, int] = {}  # known symbols, sizes and operations, as seen from the present plan
        self._levels: dict[int, int] = {}  # the segment in which a register gets its value
        self._floor = 0  # the first segment of the present plan

    @staticmethod
    def beside(program: Program) -> Writer:
        """Return a writer of further instructions, which run on the registers of `program` and know its symbols."""
        writer = Writer()
        writer.registers, writer.symbols = program.registers.tolist(), dict(program.symbols)
        writer._computed.update(program.symbols)
        return writer

    def allocate(self, *initial: int) -> int:
        """Return the first of new consecutive registers with these values."""
        self.registers += initial or (0,)
        return len(self.registers) - max(len(initial), 1)

    def constant(self, value: int) -> int:
        """Return a register that always holds `value`."""
        if value not in self._constants:
            if not -(1 << 63) <= value < 1 << 63:
                raise ShapeError(f"the size {value} does not fit in 64 bits")
            self._constants[value] = self.allocate(value)
        return self._constants[value]

    def point(self, register: int, target: int) -> int:
        """Make `register` hold the address of the register `target`, and return it."""
        self.registers[register] = 8 * target
        self.pointers.append(register)
        return register

    def code(self, register: int, code: Code | Resident) -> int:
        """Make `register` hold the address of `code`, and return it."""
        self.codes.append((register, code))
        return register

    def arena(self) -> int:
        """Return a new arena: a register for its address, followed by one for its capacity."""
        self.arenas.append(self.allocate(0, -1))
        return self.arenas[-1]

    def emit(self, opcode: Opcode, *operands: int, request: Request | None = None) -> None:
        """Append an instruction."""
        self._listing.append((opcode, operands, request))

    def result(self, opcode: Opcode, *operands: int) -> int:
        """Append an instruction that writes a new register, and return that."""
        register = self.allocate()
        self.emit(opcode, register, *operands)
        return register

    def place(self, label: int) -> None:
        """Make `label` stand for the next instruction."""
        self._listing.append((None, (label,), None))

    def jump(self, label: int) -> None:
        """Append a jump."""
        self.emit(Opcode.JUMP_IF_EQUAL, label)

    def reserve(self, arena: int, size: int, *, keep: bool = False) -> None:
        """Append a check that `arena` holds `size` bytes, which has Python grow it if not."""
        self.emit(Opcode.EXPECT_AT_MOST, size, arena + 1, request=Grow(arena, size, keep))

    @contextmanager
    def into(self, listing: Listing) -> Iterator[None]:
        """Append to `listing` within this block."""
        outer, self._listing = self._listing, listing
        yield
        self._listing = outer

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Write a plan that may not run. Nothing is hoisted out of it, and what it learns is forgotten after it."""
        count, floor, self._floor = len(self._computed), self._floor, len(self.segments)
        yield
        while len(self._computed) > count:
            self._computed.popitem()
        self._floor = floor

    def begin_segment(self) -> Segment:
        """Append the prologue of a new segment."""
        segment = Segment(len(self.segments))
        self.segments.append(segment)
        done, epoch = self.allocate(), self.allocate(-1)
        self.emit(Opcode.JUMP_IF_EQUAL, done, epoch, Fixed.EPOCH)
        self._listing = []
        self._listings += [segment.sizes, segment.layout, segment.blocks, self._listing]
        self.emit(Opcode.MOVE, epoch, Fixed.EPOCH)
        self.place(done)
        return segment

    def bind(self, symbol: Symbol, value: int, request: Request) -> None:
        """Append the binding of `symbol`, which is known from the next segment on."""
        if symbol not in self.symbols:
            self.symbols[symbol] = self.allocate()
        register = self._computed[symbol] = self.symbols[symbol]
        self._levels[register] = len(self.segments)
        self.emit(Opcode.BIND, register, value, request=request)

    def declare(self, symbol: Symbol) -> None:
        """Make `symbol` known from the start. It is 0 until Python sets its register."""
        self.symbols[symbol] = self._computed[symbol] = self.allocate()

    def knows(self, *symbols: Symbol) -> bool:
        """Say whether all of `symbols` have been bound."""
        return all(symbol in self._computed for symbol in symbols)

    def segment_of(self, *registers: int) -> Segment:
        """Return the earliest segment of the present plan in which all of `registers` have their values."""
        return self.segments[max(self._floor, *(self._levels.get(register, 0) for register in registers))]

    def size(self, dim: Dim) -> int:
        """Return a register that holds `dim`, worked out in the earliest prologue that can."""
        if not isinstance(dim, Expr):
            return self.constant(int(dim))
        if dim not in self._computed:
            for operation in operations_in(dim, self._computed):
                self._computed[operation] = self._operation(operation)
            terms = [
                self.fold(Opcode.MULTIPLY, [*map(self._atom, product), *self._coefficient(factor, product)])
                for product, factor in dim.terms
            ]
            self._computed[dim] = self.fold(Opcode.ADD, terms)
        return self._computed[dim]

    def apply(self, opcode: Opcode, *operands: int) -> int:
        """Return a register that holds an operation on sizes, worked out in the earliest prologue that can."""
        if (opcode, operands) not in self._computed:
            segment = self.segment_of(*operands)
            register = self._computed[opcode, operands] = self.allocate()
            self._levels[register] = segment.number
            segment.sizes.append((opcode, (register, *operands), None))
        return self._computed[opcode, operands]

    def fold(self, opcode: Opcode, operands: Sequence[int]) -> int:
        """`apply` a binary operation across one or more registers."""
        return functools.reduce(functools.partial(self.apply, opcode), operands)

    def link(self) -> tuple[np.ndarray, dict[int, Request]]:
        """Give the labels their positions, and return the instructions and their requests."""
        rows: list[tuple[int, ...]] = []
        requests: dict[int, Request] = {}
        for opcode, operands, request in (entry for listing in self._listings for entry in listing):
            if opcode is None:
                self.registers[operands[0]] = len(rows)
                continue
            if request is not None:
                requests[len(rows)] = request
            rows.append((opcode, *operands, 0, 0, 0, 0)[:WORDS])
        return np.array(rows, np.int64), requests

    def _coefficient(self, factor: int, product: tuple[Atom, ...]) -> list[int]:
        return [] if factor == 1 and product else [self.constant(factor)]

    def _atom(self, atom: Atom) -> int:
        if atom not in self._computed:
            raise GraphError(f'the plan needs the size "{atom}" before any input or step gives it')
        return self._computed[atom]

    def _operation(self, atom: Apply) -> int:
        operands = [self.size(argument) for argument in atom.arguments]
        if atom.operation == "if_zero":
            return self.apply(Opcode.IF_ZERO, *operands)
        if atom.operation == "stretch":
            return functools.reduce(self._stretch, operands)
        return self.fold(_OPCODES[atom.operation], operands)

    def _stretch(self, a: int, b: int) -> int:
        return self.apply(Opcode.IF_ZERO, self.apply(Opcode.SUBTRACT, a, self.constant(1)), b, a)
