"""The memory plan: which storage slots share which buffers, and how buffers lie in arenas.

Sizes are symbolic, so the plan fixes only who shares with whom. A buffer is as large as its largest tenant turns out to
be, and each segment's prologue adds up its buffers to find their offsets.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from glassine import dims
from glassine.dims import Dim
from glassine.jit.tensor import ALIGNMENT
from glassine.runtime.instructions import Fixed, Opcode
from glassine.runtime.writer import Segment, Writer

CANDIDATES = 64
"""Only so many of the buffers freed last are considered, which keeps planning linear."""
WARM = 2
"""A buffer freed later, so likelier to be cached, is preferred to the best fit up to this many times its size."""
WASTE = 8
"""A value does not take a buffer this many times its size: it would keep a large value out."""
SMALL = 4096


@dataclass(eq=False)
class Buffer:
    """A range of an arena that values occupy one after another."""

    arena: int
    address: int
    """The register that holds it."""
    segment: Segment
    sizes: dict[int, None] = field(default_factory=dict)
    estimate: int = 0
    users: int = 0
    """The steps that touch its latest tenant, as a bit mask."""


class MemoryPlan:
    """The buffers of one plan, given out as its steps are assembled in order."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._buffers: dict[Segment, list[Buffer]] = {}
        self._apart: dict[Segment, list[Buffer]] = {}
        self._free: dict[Segment, list[Buffer]] = {}
        self._estimates: dict[Dim, int] = {}

    def take(self, size: Dim, finished: int) -> Buffer:
        """Return a buffer for `size` bytes that no step has touched except those sure to have `finished`."""
        register = self._writer.size(size)
        segment = self._writer.segment_of(register)
        if size not in self._estimates:
            self._estimates[size] = max(dims.estimate(size), 0)
        estimate = self._estimates[size]
        free = self._free.setdefault(segment, [])
        buffer = _best([buffer for buffer in free[: -CANDIDATES - 1 : -1] if not buffer.users & ~finished], estimate)
        if buffer is None:
            buffers = self._buffers.setdefault(segment, [])
            buffer = Buffer(buffers[0].arena if buffers else self._writer.arena(), self._writer.allocate(), segment)
            buffers.append(buffer)
        else:
            free.remove(buffer)
        buffer.sizes[register], buffer.estimate, buffer.users = None, max(buffer.estimate, estimate), 0
        return buffer

    def take_apart(self, size: Dim) -> Buffer:
        """Return a buffer that has an arena to itself. It is never released."""
        register = self._writer.size(size)
        buffer = Buffer(
            self._writer.arena(), self._writer.allocate(), self._writer.segment_of(register), {register: None}
        )
        self._apart.setdefault(buffer.segment, []).append(buffer)
        return buffer

    def release(self, buffer: Buffer) -> None:
        """Let later values have `buffer`."""
        self._free[buffer.segment].append(buffer)

    def lay_out(self, segment: Segment) -> None:
        """Write the part of a prologue that sizes the scratch and the segment's arenas, and places their buffers."""
        writer = self._writer
        with writer.into(segment.layout):
            if segment.scratch:
                stride = self._room([writer.constant(ALIGNMENT), *segment.scratch])
                writer.reserve(Fixed.SCRATCH, writer.result(Opcode.MULTIPLY, stride, Fixed.THREADS))
                writer.emit(Opcode.MAXIMUM, Fixed.STRIDE, Fixed.STRIDE, stride)
            for buffers in filter(None, (self._buffers.get(segment), *([x] for x in self._apart.get(segment, ())))):
                offsets = [writer.constant(0)]
                for buffer in buffers:
                    room = self._room([writer.constant(0), *buffer.sizes])
                    offsets.append(writer.result(Opcode.ADD, offsets[-1], room))
                writer.reserve(buffers[0].arena, offsets[-1])
                for buffer, offset in zip(buffers, offsets):
                    writer.emit(Opcode.ADD, buffer.address, buffer.arena, offset)

    def _room(self, sizes: list[int]) -> int:
        """Return a register with the greatest of `sizes`, rounded up to whole cache lines."""
        writer = self._writer
        greatest = writer.fold(Opcode.MAXIMUM, sizes)
        padded = writer.apply(Opcode.ADD, greatest, writer.constant(ALIGNMENT - 1))
        line = writer.constant(ALIGNMENT)
        return writer.apply(Opcode.MULTIPLY, writer.apply(Opcode.DIVIDE, padded, line), line)


def _best(free: list[Buffer], estimate: int) -> Buffer | None:
    """Choose among buffers listed from the last freed: one that fits well, or else the one that must grow least."""
    if fitting := [buffer for buffer in free if estimate <= buffer.estimate <= max(WASTE * estimate, SMALL)]:
        tightest = min(buffer.estimate for buffer in fitting)
        return next(buffer for buffer in fitting if buffer.estimate <= WARM * tightest)
    return max((buffer for buffer in free if buffer.estimate < estimate), key=lambda b: b.estimate, default=None)
