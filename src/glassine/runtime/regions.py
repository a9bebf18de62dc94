"""Assemble `If` and `Loop` into jumps around their nested plans.

Results stay where a nested plan left them until their sizes are known and the step's own outputs have room. Only then
are they copied, so no arena ever grows under a live value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from glassine import dims
from glassine.errors import GraphError
from glassine.runtime.assembly import Assembly, literal
from glassine.runtime.instructions import NEVER, Opcode
from glassine.runtime.plan import IfStep, LoopStep, Plan, Step
from glassine.runtime.program import Poll, SizeMismatch

AssembleSteps = Callable[[Assembly], None]


class _Held(NamedTuple):
    """Registers that say where a dense tensor is and what sizes it has."""

    address: int
    sizes: tuple[int, ...]


def assemble_if(outer: Assembly, step: IfStep, finished: int, assemble_steps: AssembleSteps) -> None:
    """Append an `IfStep`."""
    writer = outer.writer
    results = [None if name is None else _holder(outer, outer.tensor(name).rank) for name in step.outputs]
    then, otherwise, done = (writer.allocate() for _ in range(3))
    writer.emit(Opcode.JUMP_IF_EQUAL, otherwise, _load(outer, Opcode.LOAD_BYTE, step.inputs[0], 0), writer.constant(0))
    for label, branch in zip((then, otherwise), step.regions):
        writer.place(label)
        with writer.nested():
            inner = Assembly(branch, writer, outer.tables)
            assemble_steps(inner)
            for result, name in zip(results, branch.outputs):
                if result is not None:
                    _hold(inner, step, result, _find(inner, step, name))
        writer.jump(done)
    writer.place(done)
    _deliver(outer, step, results, finished)


def assemble_loop(outer: Assembly, step: LoopStep, finished: int, assemble_steps: AssembleSteps) -> None:
    """Append a `LoopStep`."""
    writer, body, count = outer.writer, step.body, step.carried
    zero, one = writer.constant(0), writer.constant(1)
    trips = _load(outer, Opcode.LOAD_WORD, step.inputs[0], NEVER)
    going = _load(outer, Opcode.LOAD_BYTE, step.inputs[1], 1)
    iteration = writer.result(Opcode.MOVE, zero)
    carried = []
    for name in step.inputs[2 : 2 + count]:
        initial = _find(outer, step, name)
        carried.append(_holder(outer, len(initial.sizes)))
        _hold(outer, step, carried[-1], initial)
    stacks = [None if name is None else _stack(outer, name, iteration) for name in step.outputs[count:]]

    again, done = writer.allocate(), writer.allocate()
    writer.place(again)
    writer.emit(Opcode.JUMP_IF_AT_MOST, done, trips, iteration)
    writer.emit(Opcode.JUMP_IF_EQUAL, done, going, zero)
    writer.emit(Opcode.POLL, request=Poll())
    with writer.nested():
        inner = Assembly(body, writer, outer.tables)
        _lend(inner, body, [writer.point(writer.allocate(), register) for register in (iteration, going)], carried)
        for name, held in zip(body.inputs[2:], carried):
            inner.receive(str(step), name, held.sizes)
        assemble_steps(inner)
        still_going = _load(inner, Opcode.LOAD_BYTE, body.outputs[0], 1)
        for stack, name in zip(stacks, body.outputs[1 + count :]):
            if stack is not None:
                _append(inner, step, stack, name)
        # One carried value may be another's next, so all are set aside before any is replaced.
        following = [_set_aside(inner, step, name) for name in body.outputs[1 : 1 + count]]
        for held, value in zip(carried, following):
            _hold(inner, step, held, value)
    writer.emit(Opcode.MOVE, going, still_going)
    writer.emit(Opcode.ADD, iteration, iteration, one)
    writer.jump(again)
    writer.place(done)
    _deliver(outer, step, [*carried, *stacks], finished)


def _load(assembly: Assembly, opcode: Opcode, name: str | None, default: int) -> int:
    if name is None:
        return assembly.writer.result(Opcode.MOVE, assembly.writer.constant(default))
    tensor = assembly.tensor(name)
    count = assembly.writer.size(tensor.size)
    if tensor.size != 1:
        misfit = SizeMismatch("a branch or loop", f"{literal(name)} must have one element, not {{}}", (count,))
        assembly.writer.emit(Opcode.EXPECT_EQUAL, count, assembly.writer.constant(1), request=misfit)
    return assembly.writer.result(opcode, assembly.address(tensor))


def _holder(assembly: Assembly, rank: int) -> _Held:
    return _Held(assembly.writer.allocate(), tuple(assembly.writer.allocate() for _ in range(rank)))


def _find(assembly: Assembly, step: Step, name: str | None) -> _Held:
    if name is None or not (tensor := assembly.tensor(name)).is_dense:
        raise GraphError(f'{step} needs "{name}" to be a dense tensor')
    return _Held(assembly.address(tensor), tuple(map(assembly.writer.size, tensor.shape)))


def _hold(assembly: Assembly, step: Step, holder: _Held, value: _Held) -> None:
    if len(holder.sizes) != len(value.sizes):
        raise GraphError(f"{step} has a value whose rank is both {len(holder.sizes)} and {len(value.sizes)}")
    for destination, source in zip((holder.address, *holder.sizes), (value.address, *value.sizes)):
        assembly.writer.emit(Opcode.MOVE, destination, source)


def _lend(inner: Assembly, body: Plan, counters: Sequence[int], carried: Sequence[_Held]) -> None:
    """Let the body read its inputs where they are."""
    for name, address in zip(body.inputs, (*counters, *(held.address for held in carried))):
        inner.tables.addresses[name] = address
        inner.tables.borrowed.add(name)


def _set_aside(inner: Assembly, step: Step, name: str) -> _Held:
    """Copy a value into one of two arenas that take turns: the other holds what this iteration was given."""
    writer, value = inner.writer, _find(inner, step, name)
    size, spare, present = writer.size(inner.bytes_of(name)), writer.arena(), writer.arena()
    writer.reserve(spare, size)
    writer.emit(Opcode.COPY, spare, value.address, size)
    for word in range(2):
        saved = writer.result(Opcode.MOVE, present + word)
        writer.emit(Opcode.MOVE, present + word, spare + word)
        writer.emit(Opcode.MOVE, spare + word, saved)
    return _Held(present, value.sizes)


def _stack(outer: Assembly, name: str, iteration: int) -> _Held:
    """Begin an empty stack. If it stays empty, those of its sizes that only the body could tell are 0."""
    writer = outer.writer
    sizes = [writer.size(dim if writer.knows(*dims.symbols_of(dim)) else 0) for dim in outer.tensor(name).shape[1:]]
    return _Held(writer.arena(), (iteration, *(writer.result(Opcode.MOVE, size) for size in sizes)))


def _append(inner: Assembly, step: Step, stack: _Held, name: str) -> None:
    writer, value = inner.writer, _find(inner, step, name)
    iteration, *sizes = stack.sizes
    if len(sizes) != len(value.sizes):
        raise GraphError(f'{step} stacks "{name}", of rank {len(value.sizes)}, into a tensor of rank {len(sizes) + 1}')
    for axis, (kept, size) in enumerate(zip(sizes, value.sizes)):
        writer.emit(Opcode.IF_ZERO, kept, iteration, size, kept)
        problem = f"{literal(name)} cannot be stacked: its size on axis {axis} changes from {{}} to {{}}"
        writer.emit(Opcode.EXPECT_EQUAL, kept, size, request=SizeMismatch(str(step), problem, (kept, size)))
    size = writer.size(inner.bytes_of(name))
    offset = writer.result(Opcode.MULTIPLY, iteration, size)
    writer.reserve(stack.address, writer.result(Opcode.ADD, offset, size), keep=True)
    writer.emit(Opcode.COPY, writer.result(Opcode.ADD, stack.address, offset), value.address, size)


def _deliver(outer: Assembly, step: Step, results: Sequence[_Held | None], finished: int) -> None:
    """Assign `results` to the step's outputs."""
    wanted = [(name, result) for name, result in zip(step.outputs, results) if name is not None and result is not None]
    for name, result in wanted:
        outer.receive(str(step), name, result.sizes)
    outer.settle()
    for name, result in wanted:
        outer.house(step, outer.storage(name), finished)
        size = outer.writer.size(outer.bytes_of(name))
        outer.writer.emit(Opcode.COPY, _find(outer, step, name).address, result.address, size)
