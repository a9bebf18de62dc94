"""Run a graph of launches natively, as one job of the pool whose tasks are scheduler loops.

A launch joins an append-only queue when its last predecessor ends. Each thread claims a chunk of the oldest launch
that nobody has begun or, failing that, helps with the oldest that has iterations left. All state is in the table, so
the threads may leave at any time, for Python to see to its signals, and come back.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum, auto

from glassine.jit import Number, Tensor, Variable, at_least, at_most, clamp, loop, select, variable, when
from glassine.jit.control import call, forever, give
from glassine.jit.launch import routine
from glassine.jit.pool import TASK_CYCLES
from glassine.jit.system import atomic_add, atomic_load, atomic_store, compare_and_swap, relax
from glassine.jit.tensor import memory
from glassine.runtime.instructions import Described, Fixed, Frame, cycles, now

CHUNKS_PER_THREAD = 8
SPINS = 1000
"""How often an idle thread polls before it offers its core to others."""


class Head(IntEnum):
    """The first words of a table. The nodes follow, then the queue, then the lists of successors."""

    COUNT = 0
    QUEUED = auto()
    DONE = auto()
    LEAVING = auto()
    FAILED = auto()  # the register that describes the first launch to fail
    FRAME = auto()
    WORK = auto()  # the address of `work`
    CYCLES = auto()


class _Node(IntEnum):
    LAUNCH = 0
    PREDECESSORS = auto()
    SUCCESSORS = auto()  # where in the table they begin
    SUCCESSORS_END = auto()
    WAITING = auto()
    CLAIMED = auto()
    UNFINISHED = auto()
    CHUNK = auto()


def table_of(launches: Sequence[int], predecessors: Sequence[Sequence[int]]) -> list[int]:
    """Lay out the table for the launches described at these registers, each of which waits for some earlier ones."""
    successors: list[list[int]] = [[] for _ in launches]
    for index, waits in enumerate(predecessors):
        for earlier in waits:
            successors[earlier].append(index)
    table = [len(launches), *[0] * (len(Head) - 1)]
    position = len(Head) + len(launches) * (len(_Node) + 1)
    for launch, waits, followers in zip(launches, predecessors, successors):
        table += [launch, len(waits), position, position + len(followers), 0, 0, 0, 0]
        position += len(followers)
    return [*table, *[0] * len(launches), *(index for followers in successors for index in followers)]


def _node(table: Tensor, index: Number) -> Tensor:
    return memory(table.address(len(Head) + index * len(_Node)))


def _queue(table: Tensor) -> Tensor:
    return _node(table, table[Head.COUNT])


def _enqueue(table: Tensor, index: Number) -> None:
    atomic_store(_queue(table).address(atomic_add(table.address(Head.QUEUED), 1)), index)


def _launch(r: Tensor, node: Tensor) -> Tensor:
    return memory(r.address(node[_Node.LAUNCH]))


def _iterations(r: Tensor, node: Tensor) -> Number:
    """Count an empty launch as one iteration, so that some thread claims it and releases its successors."""
    return at_least(_launch(r, node)[Described.ITERATIONS], 1)


@routine
def prepare(frame_address: Number, address: Number) -> None:
    """Make the table ready for a run."""
    frame, table = memory(frame_address), memory(address)
    r = memory(frame[Frame.REGISTERS])
    table[Head.QUEUED] = table[Head.DONE] = table[Head.FAILED] = table[Head.CYCLES] = 0
    table[Head.FRAME] = frame_address
    for index in loop(table[Head.COUNT]):
        _queue(table)[index] = -1
    for index in loop(table[Head.COUNT]):
        node = _node(table, index)
        launch, iterations = _launch(r, node), _iterations(r, node)
        chunks = clamp(cycles(launch) // TASK_CYCLES, 1, frame[Frame.THREADS] * CHUNKS_PER_THREAD)
        launch[Described.FAILURE] = node[_Node.CLAIMED] = 0
        node[_Node.UNFINISHED], node[_Node.CHUNK] = iterations, (iterations + chunks - 1) // chunks
        node[_Node.WAITING] = node[_Node.PREDECESSORS]
        table[Head.CYCLES] += at_most(cycles(launch), 1 << 32)
        with when(node[_Node.PREDECESSORS] == 0):
            _enqueue(table, index)


@routine
def advance(frame_address: Number, address: Number) -> Number:
    """Run launches until all are done, one fails or Python is wanted. Give `Head.FAILED`."""
    frame, table = memory(frame_address), memory(address)
    r, threads = memory(frame[Frame.REGISTERS]), frame[Frame.THREADS]
    table[Head.LEAVING] = frame[Frame.BUDGET] = 0
    job = table[Head.WORK], address, threads, table[Head.CYCLES] // threads
    call(r[Fixed.DISPATCH], r[Fixed.POOL], threads, *job, r[Fixed.SCRATCH], r[Fixed.STRIDE])
    return table[Head.FAILED]


@routine
def work(address: Number, _begin: Number, _end: Number, own_scratch: Number) -> None:
    """One thread's scheduler loop. It has the signature of a kernel."""
    table = memory(address)
    frame = memory(table[Head.FRAME])
    r = memory(frame[Frame.REGISTERS])
    oldest, spins = variable(0), variable(0)
    with forever() as leave:
        leave(atomic_load(table.address(Head.LEAVING)) != 0)
        chosen = _choose(table, r, oldest)
        leave(oldest == table[Head.COUNT])
        spins.set(select(chosen < 0, spins + 1, 0))
        with when(chosen < 0):
            relax()
            with when(spins > SPINS):
                call(r[Fixed.YIELD])
        with when(chosen >= 0):
            _run_chunks(table, frame, r, _node(table, chosen), own_scratch)


def _choose(table: Tensor, r: Tensor, oldest: Variable) -> Number:
    """Return a node with unclaimed iterations, or -1, and move `oldest` past the queued nodes that have none."""
    chosen, place = variable(-1), variable(oldest)
    with forever() as leave:
        leave(place == table[Head.COUNT])
        index = atomic_load(_queue(table).address(place))
        leave(index < 0)
        claimed = atomic_load(_node(table, index).address(_Node.CLAIMED))
        spent = claimed >= _iterations(r, _node(table, index))
        oldest.set(select(spent & (place == oldest), place + 1, oldest))
        chosen.set(select(~spent & ((chosen < 0) | (claimed == 0)), index, chosen))
        leave(claimed == 0)
        place += 1
    return chosen


def _run_chunks(table: Tensor, frame: Tensor, r: Tensor, node: Tensor, own_scratch: Number) -> None:
    launch, iterations, chunk = _launch(r, node), _iterations(r, node), node[_Node.CHUNK]
    memory(own_scratch)[0] = 0  # as the pool does, so that a kernel's `memo` is never another launch's
    with forever() as leave:
        begin = atomic_add(node.address(_Node.CLAIMED), chunk)
        leave(begin >= iterations)
        end = at_most(begin + chunk, iterations)
        with when(launch[Described.ITERATIONS] > 0):
            call(launch[Described.CODE], launch.address(Described.BLOCK), begin, end, own_scratch)
        with when(atomic_load(launch.address(Described.FAILURE)) != 0):
            compare_and_swap(table.address(Head.FAILED), 0, node[_Node.LAUNCH])
            atomic_store(table.address(Head.LEAVING), 1)
            give()
        with when(atomic_add(node.address(_Node.UNFINISHED), begin - end) == end - begin):
            for place in loop(node[_Node.SUCCESSORS], node[_Node.SUCCESSORS_END]):
                with when(atomic_add(_node(table, table[place]).address(_Node.WAITING), -1) == 1):
                    _enqueue(table, table[place])
            atomic_add(table.address(Head.DONE), 1)
            # Between launches the thread's scratch is free, and it always has room for a timespec.
            late = now(r, own_scratch) >= at_most(frame[Frame.DUE], r[Fixed.DEADLINE])
            with when(late | (atomic_load(r.address(Fixed.CANCELLED)) != 0)):
                atomic_store(table.address(Head.LEAVING), 1)
