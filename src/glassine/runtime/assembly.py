"""The state that all steps share while they are assembled: the places of slots, and the sizes known so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import TensorType, string
from glassine.errors import GraphError
from glassine.guards import Guard
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.runtime.instructions import Opcode
from glassine.runtime.liveness import Liveness, storage_of
from glassine.runtime.memory import Buffer, MemoryPlan
from glassine.runtime.plan import Plan, Slot, Step
from glassine.runtime.program import FilledSlot, GuardFailure, SizeMismatch
from glassine.runtime.writer import Segment, Writer


@dataclass
class Tables:
    """The tables collected for a plan and those nested in it. See `Program`."""

    slots: dict[str, Slot]
    steps: dict[Step, int]
    flags: int
    concurrent: bool
    results: dict[str, str]
    """The storage behind the outputs that may be large, with the first output that views it."""
    launches: dict[int, tuple[Step, Launch]] = field(default_factory=dict)
    addresses: dict[str, int] = field(default_factory=dict)
    homes: dict[str, int] = field(default_factory=dict)
    borrowed: set[str] = field(default_factory=set)
    transient: dict[str, None] = field(default_factory=dict)

    def constants(self) -> dict[str, np.ndarray]:
        """Return the constants as steps may see them."""
        found = {}
        for name, slot in self.slots.items():
            if slot.constant is not None:
                found[name] = np.require(
                    slot.constant, requirements=["C", "A"] if name in self.addresses else None
                ).view()
                found[name].flags.writeable = False
        return found


class Assembly:
    """One plan in the course of being assembled."""

    def __init__(self, plan: Plan, writer: Writer, tables: Tables) -> None:
        self.plan, self.writer, self.tables = plan, writer, tables
        self.liveness = Liveness(plan, tables.slots)
        self.memory = MemoryPlan(writer)
        self.buffers: dict[str, Buffer] = {}
        """Those of the live storage."""
        self.segments: list[Segment] = []
        self.has_news = True
        """Whether sizes have become known that the present segment does not have."""
        self._guards = sorted(plan.guards, key=lambda guard: not guard.assumed)  # the others may rest on these
        self._checks: list[tuple[int, Dim, str, str]] = []

    def tensor(self, name: str) -> Tensor:
        """Return a slot as a view of its storage."""
        slot = self.tables.slots.get(name, Slot())
        if slot.view is not None:
            return slot.view
        found = slot.type if slot.constant is None else TensorType.of(slot.constant)
        if not isinstance(found, TensorType) or found.known_shape is None or found.dtype is string:
            raise GraphError(f'native code cannot use "{name}", which is {found or "of unknown type"}')
        return Tensor.dense(name, found.dtype, found.shape)

    def bytes_of(self, name: str) -> Dim:
        """Return the size of a dense slot."""
        tensor = self.tensor(name)
        return tensor.size * tensor.dtype.itemsize

    def base(self, storage: str) -> int:
        """Return the register with the address of a storage slot."""
        if storage not in self.tables.addresses:
            self.tables.addresses[storage] = self.writer.allocate()
        return self.tables.addresses[storage]

    def is_settled(self, storage: str) -> bool:
        """Say whether a storage slot stays where it is for a whole epoch."""
        return storage in self.tables.homes or self.tables.slots.get(storage, Slot()).constant is not None

    def address(self, tensor: Tensor) -> int:
        """Append the working out of where `tensor` begins, and return the register."""
        offset = self.writer.size(tensor.offset * tensor.dtype.itemsize)
        return self.writer.result(Opcode.ADD, self.base(tensor.base), offset)

    def house(self, step: Step, storage: str, finished: int, buffer: Buffer | None = None) -> None:
        """Give storage that `step` writes natively a buffer, unless it has one."""
        if storage in self.buffers:
            return
        if storage in self.plan.inputs or storage in self.tables.transient or self.is_settled(storage):
            raise GraphError(f'{step} writes "{storage}", which is not its to write')
        if storage in self.tables.results:
            buffer = self.memory.take_apart(self.bytes_of(storage))
        self.buffers[storage] = buffer = buffer or self.memory.take(self.bytes_of(storage), finished)
        self.tables.addresses[storage], self.tables.homes[storage] = buffer.address, buffer.arena

    def storage(self, name: str) -> str:
        """Return the slot whose bytes `name` stands for."""
        return storage_of(name, self.tables.slots)

    def arrival(self, name: str) -> FilledSlot:
        """Set registers aside for the sizes of a slot that Python fills."""
        found = self.tables.slots.get(name, Slot()).type
        if not isinstance(found, TensorType) or found.known_shape is None:
            return FilledSlot(name, None)
        first = self.writer.allocate(*[0] * found.rank)
        return FilledSlot(name, range(first, first + found.rank))

    def receive(self, where: str, name: str, sizes: Sequence[int] | None) -> None:
        """Record a slot's run-time sizes. New symbols are bound, and `settle` checks the rest."""
        if sizes is None:
            return
        declared = self.tables.slots[name].type
        shape = declared.shape if isinstance(declared, TensorType) else self.tensor(name).shape
        if len(shape) != len(sizes):
            raise GraphError(f'{where}: "{name}" has rank {len(shape)}, but is given a value of rank {len(sizes)}')
        for axis, (dim, found) in enumerate(zip(shape, sizes)):
            symbol = dims.as_symbol(dim)
            if symbol is not None and not self.writer.knows(symbol):
                self.bind(where, symbol, found)
            else:
                self._checks.append((found, dim, where, f"{literal(name)} has size {{}} on axis {axis}, not {{}}"))

    def bind(self, where: str, symbol: Symbol, value: int) -> None:
        """Append the binding of a symbol, which ends the segment."""
        self.writer.bind(symbol, value, SizeMismatch(where, "{} cannot be a size", (value,)))
        self.has_news = True

    def settle(self) -> None:
        """Begin a segment if sizes have become known, and check those that were received."""
        writer = self.writer
        if self.has_news:
            self.has_news = False
            self.segments.append(writer.begin_segment())
            waiting, self._guards = self._guards, []
            for guard in waiting:
                if writer.knows(*guard.symbols):
                    self._check(guard)
                else:
                    self._guards.append(guard)
        for found, dim, where, problem in self._checks:
            if writer.knows(*dims.symbols_of(dim)):
                expected = writer.size(dim)
                writer.emit(
                    Opcode.EXPECT_EQUAL, found, expected, request=SizeMismatch(where, problem, (found, expected))
                )
        self._checks.clear()

    def _check(self, guard: Guard) -> None:
        writer = self.writer
        shapes = [found.known_shape or () for _, found in guard.operands if isinstance(found, TensorType)]
        shown = dims.symbols_of(guard.left, guard.right, *guard.shown, *(dim for shape in shapes for dim in shape))
        sides = writer.size(guard.left), writer.size(guard.right)
        with writer.into(self.segments[-1].sizes):
            opcode = Opcode.EXPECT_EQUAL if guard.relation == "==" else Opcode.EXPECT_AT_MOST
            writer.emit(opcode, *sides, request=GuardFailure(guard, tuple(filter(writer.knows, shown))))


def literal(name: str) -> str:
    """Quote a name so that `str.format` leaves it alone."""
    return '"' + name.replace("{", "{{").replace("}", "}}") + '"'
