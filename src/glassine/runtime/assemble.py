"""Turn a plan into a program, in one pass over its steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType
from glassine.errors import GraphError, OptionError
from glassine.jit.launch import Address, Argument, Launch, Resident
from glassine.jit.pool import dispatch, serve
from glassine.runtime import scheduler
from glassine.runtime.arenas import LENT
from glassine.runtime.assembly import Assembly, Tables
from glassine.runtime.instructions import Described, Fixed, Opcode, interpret
from glassine.runtime.liveness import storage_of
from glassine.runtime.plan import ROOM, IfStep, LoopStep, NativeStep, Plan, Slot, Step
from glassine.runtime.program import Compute, Edge, LaunchFailure, Member, Poll, Program, Stretch
from glassine.runtime.regions import assemble_if, assemble_loop
from glassine.runtime.writer import Writer

EXECUTORS = ("serial", "dag")


def assemble(plan: Plan) -> Program:
    """Return the program that runs `plan` in the manner of `plan.executor`."""
    if plan.executor not in EXECUTORS:
        raise OptionError(f'there is no executor "{plan.executor}"; the kinds are "serial" and "dag"')
    steps = {step: index for index, step in enumerate(dict.fromkeys(plan.walk()))}
    slots = dict(plan.slots)
    for region in (region for step in steps for region in step.regions):
        slots.update(region.slots)
    results = {storage_of(name, slots): name for name in reversed(plan.outputs) if _may_be_lent(slots.get(name))}
    writer = Writer()
    writer.code(Fixed.DISPATCH, dispatch())
    types = (slot.type for slot in plan.slots.values() if isinstance(slot.type, TensorType))
    if any(ROOM in dims.symbols_of(*found.known_shape or ()) for found in types):
        writer.declare(ROOM)
    tables = Tables(slots, steps, writer.allocate(*[0] * 2 * len(steps)), plan.executor == "dag", results)
    assembly = Assembly(plan, writer, tables)
    inputs = tuple(map(assembly.arrival, (*plan.inputs, *_unwritten(plan, slots, set(plan.inputs)))))
    for name, sizes in inputs:
        assembly.receive("the inputs", name, sizes)
    _assemble_steps(assembly)
    writer.emit(Opcode.RETURN)
    for slot in slots.values():
        if slot.view is not None:
            assembly.base(slot.view.base)
    exclusive = {name: tables.homes[storage] for storage, name in results.items() if storage in tables.homes}
    instructions, requests = writer.link()
    return Program(
        plan, instructions, requests, np.array(writer.registers, np.int64), np.array(writer.pointers, np.int64),
        tuple(writer.codes), tables.launches, tuple(steps), tables.flags, slots, inputs, writer.symbols,
        tables.addresses, tables.constants(), tables.homes, exclusive, frozenset(tables.borrowed),
        tuple(writer.arenas), tuple(tables.transient), interpret(), serve(),
    )  # fmt: skip


def _may_be_lent(slot: Slot | None) -> bool:
    found = slot and slot.type
    if not isinstance(found, TensorType) or found.known_shape is None:
        return False
    return dims.bounds(found.size)[1] * found.dtype.itemsize >= LENT


def _unwritten(plan: Plan, slots: dict[str, Slot], filled: set[str]) -> Iterator[str]:
    """Yield the storage that is read while neither a step nor the plan's caller has filled it."""

    def missing(names: Sequence[str | None]) -> Iterator[str]:
        for name in (storage_of(name, slots) for name in names if name is not None):
            if name not in filled and slots.get(name, Slot()).constant is None:
                filled.add(name)
                yield name

    for step in plan.steps:
        yield from missing(step.inputs)
        for region in step.regions:
            filled.update(region.inputs)
            yield from _unwritten(region, slots, filled)
        temporaries = step.temporaries if isinstance(step, NativeStep) else ()
        filled.update(storage_of(name, slots) for name in (*step.outputs, *temporaries) if name is not None)
    yield from missing(plan.outputs)


@dataclass
class _Stretch:
    """Consecutive steps of one segment that the DAG executor may run side by side, each written as a subroutine."""

    first: int
    head: int
    members: list[Member] = field(default_factory=list)
    launches: list[list[int]] = field(default_factory=list)
    patches: list[tuple[int, int, int]] = field(default_factory=list)
    is_native: bool = True


def _assemble_steps(assembly: Assembly) -> None:
    assembly.settle()
    _Steps(assembly).assemble()
    for segment in assembly.segments:
        assembly.memory.lay_out(segment)


class _Steps:
    """The walk over one plan's steps."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.writer, self.tables = assembly, assembly.writer, assembly.tables
        self.stretch: _Stretch | None = None
        self.objects: set[str] = set()  # the declared slots that this plan's Python steps fill
        self.dead: list[str] = []  # those of them that are to be emptied when Python next runs

    def assemble(self) -> None:
        assembly, liveness = self.assembly, self.assembly.liveness
        ancestors: list[int] = []
        for index, (step, waits) in enumerate(zip(assembly.plan.steps, liveness.hazards())):
            if step.regions:
                self._end_stretch()
            elif self.tables.concurrent and self.stretch is None:
                self.stretch = _Stretch(index, self.writer.allocate())
                self.writer.jump(self.stretch.head)
            # Storage is reused only from steps that this one waits for anyway, so that reuse adds no hazard.
            finished = -1
            if self.stretch is not None:
                finished = (1 << self.stretch.first) - 1
                for earlier in waits:
                    finished |= ancestors[earlier]
            ancestors.append(finished | 1 << index if self.stretch else 0)
            with self._bracketed(step, index, waits):
                self._assemble(step, index, finished)
            if assembly.has_news:
                self._end_stretch()
                assembly.settle()
            self._retire(index)
        self._end_stretch()

    @contextmanager
    def _bracketed(self, step: Step, index: int, waits: list[int]) -> Iterator[None]:
        writer, stretch, number = self.writer, self.stretch, self.tables.steps[step]
        if stretch is not None:
            writer.place(entry := writer.allocate())
        writer.emit(Opcode.POLL, request=Poll())
        writer.emit(Opcode.MARK, self.tables.flags + 2 * number, request=Edge(number, True))
        yield
        if not self.assembly.has_news:
            self.assembly.settle()
        writer.emit(Opcode.MARK, self.tables.flags + 2 * number + 1, request=Edge(number, False))
        if stretch is None:
            self.dead += self._dying_objects(index)
        else:
            writer.emit(Opcode.RETURN)
            inside = tuple(earlier - stretch.first for earlier in waits if earlier >= stretch.first)
            stretch.members.append(Member(entry, inside, self._dying_objects(index)))

    def _assemble(self, step: Step, index: int, finished: int) -> None:
        if isinstance(step, NativeStep):
            self._native(step, index, finished)
        elif isinstance(step, IfStep):
            assemble_if(self.assembly, step, finished, _assemble_steps)
        elif isinstance(step, LoopStep):
            assemble_loop(self.assembly, step, finished, _assemble_steps)
        else:
            self._python(step, index)

    def _retire(self, index: int) -> None:
        """Note what the step touched, and free the buffers of what dies with it."""
        buffers, liveness = self.assembly.buffers, self.assembly.liveness
        for name in (*liveness.reads[index], *liveness.writes[index]) if self.tables.concurrent else ():
            if name in buffers:
                buffers[name].users |= 1 << index
        for name in liveness.dying[index]:
            if name in buffers:
                self.assembly.memory.release(buffers.pop(name))

    def _dying_objects(self, index: int) -> tuple[str, ...]:
        return tuple(name for name in self.assembly.liveness.dying[index] if name in self.objects)

    def _native(self, step: NativeStep, index: int, finished: int) -> None:
        assembly, buffers = self.assembly, self.assembly.buffers
        for source, result in step.in_place:
            free = source in buffers and source in assembly.liveness.dying[index]
            fits = free and result not in buffers and assembly.bytes_of(source) == assembly.bytes_of(result)
            if fits and result not in self.tables.results and not buffers[source].users & ~finished:
                assembly.house(step, result, finished, buffers.pop(source))
        for storage in assembly.liveness.writes[index]:
            if storage not in step.updates:
                assembly.house(step, storage, finished)
        described = [self._launch(step, launch) for launch in step.launches]
        if self.stretch is not None:
            self.stretch.launches.append(described or [self.writer.allocate(*[0] * (Described.BLOCK + 1))])
        self._bind(step)

    def _bind(self, step: NativeStep) -> None:
        for symbol, scalar in step.binds.items():
            self.assembly.bind(str(step), symbol, self.writer.result(Opcode.LOAD_WORD, self.assembly.address(scalar)))

    def _launch(self, step: Step, launch: Launch) -> int:
        """Append a launch, have the prologue describe it, and return the register where the description begins."""
        assembly, writer, segment = self.assembly, self.writer, self.assembly.segments[-1]
        first = writer.allocate(*[0] * (Described.BLOCK + 1 + len(launch.arguments)))
        writer.code(first + Described.CODE, launch.code)
        writer.point(first + Described.BLOCK, first + Described.FAILURE)
        segment.scratch[writer.size(launch.scratch)] = None
        words: dict[int, Argument] = dict(enumerate(launch.arguments, first + Described.BLOCK + 1))
        words |= {first + Described.ITERATIONS: launch.iterations, first + Described.COST: launch.cost}
        for register, word in words.items():
            if isinstance(word, dims.Expr):
                segment.blocks.append((Opcode.MOVE, (register, writer.size(word)), None))
            elif isinstance(word, Resident):
                writer.code(register, word)
            elif not isinstance(word, Address):
                writer.registers[register] = int(word)
            else:
                if assembly.storage(word.slot) != word.slot:
                    raise GraphError(f'{step} launches "{launch.name}" on a view of "{word.slot}", itself a view')
                operands = register, assembly.base(word.slot), writer.size(word.offset)
                if assembly.is_settled(word.slot):
                    segment.blocks.append((Opcode.ADD, operands, None))
                else:
                    writer.emit(Opcode.ADD, *operands)
                    if self.stretch is not None:
                        self.stretch.patches.append(operands)
        writer.emit(Opcode.LAUNCH, first, request=LaunchFailure(first, False))
        self.tables.launches[first] = step, launch
        return first

    def _python(self, step: Step, index: int) -> None:
        assembly, writer, slots = self.assembly, self.writer, self.tables.slots
        predicted: Dim = 0
        for name in filter(None, step.outputs):
            if assembly.storage(name) != name or assembly.is_settled(name):
                raise GraphError(f'{step} writes "{name}", which is not its to write')
            if name in slots:
                self.objects.add(name)
                self.tables.transient[name] = None
                found = slots[name].type
                if isinstance(found, TensorType) and writer.knows(*dims.symbols_of(*found.known_shape or ())):
                    predicted += dims.prod(found.known_shape or ()) * found.dtype.itemsize
        results = tuple(None if name is None else assembly.arrival(name) for name in step.outputs)
        after = self._dying_objects(index) if self.stretch is None else ()
        writer.emit(Opcode.ASK, request=Compute(step, results, writer.size(predicted), tuple(self.dead), after))
        self.dead.clear()
        for name, sizes in filter(None, results):
            assembly.receive(str(step), name, sizes)
        if self.stretch is not None:
            self.stretch.is_native = False

    def _end_stretch(self) -> None:
        """Write what runs the stretch: the native scheduler if it can, and Python threads if not."""
        writer, stretch, self.stretch = self.writer, self.stretch, None
        if stretch is None:
            return
        natively, done = writer.allocate(), writer.allocate()
        writer.place(stretch.head)
        if stretch.is_native:
            writer.emit(Opcode.JUMP_IF_EQUAL, natively, Fixed.WATCHED, writer.constant(0))
        writer.emit(Opcode.ASK, request=Stretch(tuple(stretch.members)))
        if stretch.is_native:
            writer.jump(done)
            writer.place(natively)
            self._schedule(stretch)
            writer.place(done)
            self.dead += (name for member in stretch.members for name in member.dying)

    def _schedule(self, stretch: _Stretch) -> None:
        writer = self.writer
        predecessors: list[list[int]] = []
        ends: list[int] = []
        for member, launches in zip(stretch.members, stretch.launches):
            predecessors.append([ends[earlier] for earlier in member.waits])
            for _ in launches[1:]:
                predecessors.append([len(predecessors) - 1])
            ends.append(len(predecessors) - 1)
        table = writer.allocate(*scheduler.table_of([at for own in stretch.launches for at in own], predecessors))
        writer.code(table + scheduler.Head.WORK, scheduler.work())
        self.assembly.segments[-1].scratch[writer.constant(0)] = None
        for patch in stretch.patches:
            writer.emit(Opcode.ADD, *patch)
        writer.emit(Opcode.CALL, writer.code(writer.allocate(), scheduler.prepare()), table)
        writer.place(again := writer.allocate())
        writer.emit(Opcode.POLL, request=Poll())
        failed = LaunchFailure(table + scheduler.Head.FAILED, True)
        writer.emit(Opcode.CALL, writer.code(writer.allocate(), scheduler.advance()), table, request=failed)
        writer.emit(Opcode.JUMP_IF_AT_MOST, again, table + scheduler.Head.DONE, writer.constant(len(predecessors) - 1))
        last = self.assembly.plan.steps[stretch.first + len(stretch.members) - 1]
        assert isinstance(last, NativeStep)
        self._bind(last)
