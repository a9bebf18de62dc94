"""The state that a program runs on: registers, arenas and Python objects, and the passage of values between them."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType
from glassine.errors import RunError, ShapeError
from glassine.jit import Tensor
from glassine.jit.direct import aligned
from glassine.jit.pool import pool
from glassine.runtime.arenas import LENT_TOGETHER, Arenas, address_of
from glassine.runtime.host import services
from glassine.runtime.instructions import NEVER, Fixed
from glassine.runtime.lending import Loan, cache_pairs
from glassine.runtime.plan import ROOM
from glassine.runtime.program import FilledSlot, Grow, Program

_EPOCH = int(Fixed.EPOCH)


class Machine:
    """One executor's registers and memory."""

    def __init__(self, program: Program, objects: dict[str, Any], threads: int, memory_limit: int) -> None:
        self.program, self.objects = program, objects
        self.arenas = Arenas(memory_limit)
        self.held: dict[str, int] = {}
        """The bytes of the arrays that Python steps have given and that are still live."""
        self._views: dict[str, np.ndarray] = {}
        self._views_epoch = -1
        self._shapes: dict[tuple[Dim, ...], list[int]] = {}
        """The shapes of this epoch's views. The caches of a decoder's layers all have the same."""
        self._grown: set[int] = set()
        self._growing = {pair.present: pair.axis for pair in cache_pairs(program)} if ROOM in program.symbols else {}
        self._lent: dict[int, np.ndarray] = {}
        """The caller's buffers that stand in for arenas in this run, by address."""
        words = aligned(len(program.registers), np.int64)
        self.address = address_of(words)
        words[:] = program.registers
        words[program.pointers] += self.address
        self.registers = r = words.data
        r[Fixed.THREADS], r[Fixed.DEADLINE], r[Fixed.SCRATCH_CAPACITY] = threads, NEVER, -1
        r[Fixed.POOL] = pool.address
        r[Fixed.CLOCK], r[Fixed.CLOCK_ID], r[Fixed.YIELD] = services()
        for register, code in program.codes:
            r[register] = code.address
        for name, constant in program.constants.items():
            if name in program.addresses:
                r[program.addresses[name]] = address_of(constant)

    def grow(self, request: Grow) -> None:
        """Enlarge an arena. One whose contents are not kept is freed first."""
        r, arenas, arena = self.registers, self.arenas, request.arena
        old, size = r[arena], max(r[request.size], 0)
        others = sum(self.held.values()) - (0 if request.keep else arenas.capacity(old))
        arenas.admit(size + others, "for its values")
        r[_EPOCH] += 1
        self._views.clear()
        room = arenas.limit - arenas.size - others
        if request.keep:
            new = arenas.allocate(max(size, min(2 * arenas.capacity(old), room)))
            ctypes.memmove(new, old, arenas.capacity(old))
            arenas.free(old)
        else:
            r[arena], r[arena + 1] = 0, -1
            arenas.free(old)
            # What has grown once tends to go on, as in generating text. Pages that are never touched cost nothing.
            ample = size + size // 4 if arena in self._grown else size
            new = arenas.reclaim(arena, size, min(2 * size, room)) or arenas.allocate(min(ample, room))
        self._grown.add(arena)
        r[arena], r[arena + 1] = new, arenas.capacity(new)

    def borrow(self, loan: Loan) -> None:
        """Put the caller's buffers in the place of the arenas of outputs, and of inputs that are stored already."""
        r, program = self.registers, self.program
        for name, buffer in loan.buffers.items():
            if (arena := program.exclusive.get(name)) is None:
                self.objects[name] = buffer
                continue
            if r[arena]:
                self.arenas.free(r[arena])
            r[arena], r[arena + 1] = address_of(buffer), buffer.nbytes
            self._lent[r[arena]] = buffer
        self._set_room(loan.room)

    def is_lent(self, name: str) -> bool:
        """Say whether an output lies in a buffer of the caller's."""
        return name in self.program.exclusive and self.registers[self.program.exclusive[name]] in self._lent

    def repay(self) -> None:
        """Let go of the caller's buffers."""
        r = self.registers
        for arena in self.program.exclusive.values():
            if r[arena] in self._lent:
                r[arena], r[arena + 1] = 0, -1
        self._lent.clear()
        self._set_room(0)

    def _set_room(self, room: int) -> None:
        if ROOM in self.program.symbols:
            self.registers[self.program.symbols[ROOM]] = room
        self.registers[_EPOCH] += 1
        self._views.clear()

    def can_give(self, name: str, value: Any) -> bool:
        """Say whether `value`, just read from an output, is large and fills most of an arena of its own."""
        arena = self.program.exclusive.get(name)
        if arena is None or value.nbytes < LENT_TOGETHER or not value.flags.c_contiguous:
            return False
        return 2 * value.nbytes > self.arenas.capacity(self.registers[arena])

    def give(self, name: str, value: np.ndarray) -> np.ndarray:
        """Return `value` as the caller's own, and leave its arena empty."""
        r, arena = self.registers, self.program.exclusive[name]
        start, r[arena], r[arena + 1] = r[arena], 0, -1
        r[_EPOCH] += 1
        self._views.clear()
        return np.ndarray(value.shape, value.dtype, self.arenas.lend(arena, start), address_of(value) - start)

    def release(self) -> None:
        """Give back all arenas."""
        r = self.registers
        r[_EPOCH] += 1
        r[Fixed.STRIDE] = 0
        self._grown.clear()
        self._views.clear()
        for arena in self.program.arenas:
            r[arena], r[arena + 1] = 0, -1
        self.arenas = Arenas(self.arenas.limit)

    def store(self, arrival: FilledSlot, value: Any, where: object) -> None:
        """Fill a slot from Python, and tell native code its sizes and where it is."""
        name, sizes = arrival
        if sizes is None:
            self.objects[name] = value
            return
        declared = self.program.slots[name].type
        assert isinstance(declared, TensorType)
        value = np.asarray(value) if isinstance(value, np.generic) else value
        if not isinstance(value, np.ndarray) or value.ndim != len(sizes) or value.dtype != declared.dtype.numpy:
            found = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
            raise ShapeError(f'{where}: "{name}" must be {declared}, not {"empty" if value is None else found}')
        self.store_array(arrival, value)

    def store_array(self, arrival: FilledSlot, value: np.ndarray) -> None:
        """Do `store` for an array that is known to have the slot's dtype and rank."""
        (name, sizes), r = arrival, self.registers
        for register, size in zip(sizes or (), value.shape):
            r[register] = size
        if (address := self.program.addresses.get(name)) is not None:
            if not ((flags := value.flags).c_contiguous and flags.aligned):
                value = value.copy()
            r[address] = address_of(value)
        self.objects[name] = value

    def drop(self, names: tuple[str, ...]) -> None:
        """Empty slots that Python steps filled."""
        for name in names:
            self.objects[name] = None
            self.held.pop(name, None)

    def read(self, name: str) -> Any:
        """Return what a slot holds now. An array in an arena comes as a read-only view, good until the next step."""
        if self._views_epoch != self.registers[_EPOCH]:
            self._views, self._shapes, self._views_epoch = {}, {}, self.registers[_EPOCH]
        view = self._views.get(name)
        if view is not None:
            return view
        program, r = self.program, self.registers
        slot = program.slots.get(name)
        storage = slot.view.base if slot and slot.view else name
        if storage in program.homes:
            start = r[program.homes[storage]]
            block = self._lent[start] if start in self._lent else self.arenas.blocks[start]
            view = self._views[name] = self._view(name, block, r[program.addresses[storage]] - start)
            return view
        if storage in program.borrowed:  # nothing that Python holds keeps this memory alive, so it gets a copy
            whole = program.slots[storage].type
            assert isinstance(whole, TensorType)
            size = self.evaluate(whole.size) * whole.dtype.itemsize
            return self._view(name, ctypes.string_at(r[program.addresses[storage]], size), 0)
        if storage != name:
            return self._view(name, self.read(storage).reshape(-1).view(np.uint8), 0)
        return program.constants[name] if name in program.constants else self.objects.get(name)

    def is_in_arena(self, name: str) -> bool:
        """Say whether a slot's bytes may be reused by a later step."""
        slot = self.program.slots.get(name)
        return (slot.view.base if slot and slot.view else name) in self.program.homes

    def evaluate(self, dim: Dim, done: dict[dims.Atom, int] | None = None) -> int:
        """Return the present value of a size. `done` holds the operations worked out so far, which sizes share."""
        if not isinstance(dim, dims.Expr):
            return dim
        total, done = 0, {} if done is None else done
        for product, term in dim.terms:
            for atom in product:
                if isinstance(atom, dims.Apply):
                    if atom not in done:
                        arguments = [self.evaluate(argument, done) for argument in atom.arguments]
                        (done[atom],) = dims.fixed([dims.OPERATIONS[atom.operation](*arguments)])
                    term *= done[atom]
                elif (register := self.program.symbols.get(atom)) is not None:  # type: ignore[call-overload]
                    term *= self.registers[register]
                else:
                    raise RunError(f'the size "{atom}" is given by no input and no step')
            total += term
        return total

    def _view(self, name: str, memory: Any, start: int) -> np.ndarray:
        """Return a slot as an array, given that its storage begins at `start` in `memory`."""
        slot = self.program.slots[name]
        tensor = slot.view or slot.type
        assert isinstance(tensor, Tensor | TensorType)
        if (shape := self._shapes.get(tensor.shape)) is None:
            shape = self._shapes[tensor.shape] = list(map(self.evaluate, tensor.shape))
        dtype = tensor.dtype.numpy
        if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
            raise ShapeError(f'"{name}" has the shape {shape}, which is too large for an array')
        if 0 in shape:
            view = np.empty(shape, dtype)
        elif slot.view is None:
            view = np.ndarray(shape, dtype, memory, start)
        elif (axis := self._growing.get(name)) is not None:  # as below, but a decoder has many and they should be quick
            room = max(self.registers[self.program.symbols[ROOM]], shape[axis])
            view = np.ndarray((*shape[:axis], room, *shape[axis + 1 :]), dtype, memory, start)
            view = view if room == shape[axis] else view[(*[slice(None)] * axis, slice(shape[axis]))]
        else:
            strides = [self.evaluate(stride) * dtype.itemsize for stride in slot.view.strides]
            view = np.ndarray(shape, dtype, memory, start + self.evaluate(slot.view.offset) * dtype.itemsize, strides)
        view.setflags(write=False)
        return view
