"""Check that every byte which a step reads, and every byte of an output, was written earlier in the same run.

    model.run(feed, observers=[PlanCheck()])

The check follows a real run, so it knows every size, branch and iteration. It does not take a step's word for what the
step writes: it marks fresh storage first, and counts as written only those elements of the step's outputs whose mark
is gone. It also keeps a copy of them, and so notices when anything else overwrites a value that is still needed.
"""

import threading
from dataclasses import dataclass

import numpy as np

from glassine.jit import Tensor
from glassine.jit.launch import Address
from glassine.runtime import Observer
from glassine.runtime.plan import NativeStep

MARKS = {1: 0xA5, 2: 0xFFA5, 4: 0xFFA5_A5A5, 8: 0xFFF5_A5A5_FFA5_A5A5}
"""By the size of an element. As floats they are signalling NaNs, which no arithmetic gives."""


class PlanError(AssertionError):
    """A plan relies on memory that does not hold what it should."""


class PlanCheck(Observer):
    """An observer of a model or an executor that fails the run with a `PlanError`."""

    def start(self, running):
        shadows = _Shadows(running)
        for operator in running.operators:
            operator.attach(shadows)


@dataclass
class _Shadow:
    """What is known of one storage slot, byte by byte."""

    written: np.ndarray
    contents: np.ndarray


class _Shadows(Observer):
    """The observer of all steps of one run."""

    def __init__(self, executor):
        self.machine, self.program = executor._machine, executor.program
        plans = [executor.plan, *(region for step in executor.plan.walk() for region in step.regions)]
        self.plan_of = {step: plan for plan in plans for step in plan.steps}
        self.finished = dict.fromkeys(plans, 0)
        self.shadows = {}
        self.lock = threading.Lock()

    def start(self, running):
        step = running.step
        with self.lock:
            if isinstance(step, NativeStep):
                self.check_launches(step)
                self.mark(step)
            for name in self.in_arenas(step.inputs):
                self.check_read(name, f"{step} reads")

    def stop(self, running):
        if not running._has_results:
            return
        step, plan = running.step, self.plan_of[running.step]
        with self.lock:
            for name in self.in_arenas(step.outputs):
                self.note_written(name)
            self.finished[plan] += 1
            if self.finished[plan] == len(plan.steps):
                self.finish(plan)

    def finish(self, plan):
        """Check a plan's outputs, and forget its storage: one iteration of a loop leaves nothing to the next."""
        for name in self.in_arenas(plan.outputs):
            self.check_read(name, "the plan gives")
        self.finished[plan] = 0
        for step in plan.steps:
            for name in self.in_arenas(step.outputs):
                self.shadows.pop(self.storage(name), None)

    def check_launches(self, step):
        declared = {self.storage(name) for name in self.in_arenas((*step.inputs, *step.outputs, *step.temporaries))}
        for launch in step.launches:
            for name in self.in_arenas(x.slot for x in launch.arguments if isinstance(x, Address)):
                if name not in declared:
                    raise PlanError(f'{step} launches "{launch.name}" on "{name}", which it does not declare')

    def mark(self, step):
        """Mark the storage that `step` is the first to write, unless it has taken over an input's."""
        taken_over = {result for source, result in step.in_place if self.address(source) == self.address(result)}
        for name in map(self.storage, self.in_arenas((*step.outputs, *step.temporaries))):
            if name not in self.shadows and name not in taken_over:
                size = self.program.slots[name].type.dtype.itemsize
                self.memory(name).view(f"u{size}")[:] = MARKS[size]

    def note_written(self, name):
        memory, dtype = self.memory(self.storage(name)), self.tensor(name).dtype
        shadow = self.shadows.setdefault(self.storage(name), _Shadow(np.zeros_like(memory), np.zeros_like(memory)))
        found = self.view(name, memory)
        may_equal_mark = dtype.is_integer and dtype.itemsize < 4
        is_written = may_equal_mark or found != MARKS[dtype.itemsize]
        self.view(name, shadow.written)[...] = np.iinfo(found.dtype).max * np.asarray(is_written, found.dtype)
        self.view(name, shadow.contents)[...] = found

    def check_read(self, name, reader):
        memory = self.memory(self.storage(name))
        shadow = self.shadows.get(self.storage(name)) or _Shadow(np.zeros_like(memory), memory)
        written = self.view(name, shadow.written)
        for wrong, problem in (
            (written != np.iinfo(written.dtype).max, "no step has written"),
            (self.view(name, memory) != self.view(name, shadow.contents), "have been overwritten"),
        ):
            if wrong.any():
                first = np.argwhere(wrong)[0].tolist()
                raise PlanError(f'{reader} "{name}", with {wrong.sum()} elements that {problem}, from {first} on')

    def tensor(self, name):
        slot = self.program.slots[name]
        return slot.view or Tensor.dense(name, slot.type.dtype, slot.type.shape)

    def storage(self, name):
        slot = self.program.slots.get(name)
        return slot.view.base if slot and slot.view else name

    def in_arenas(self, names):
        """Leave out inputs, constants and the results of NumPy steps, which are whole arrays."""
        return [name for name in names if name is not None and self.storage(name) in self.program.homes]

    def address(self, storage):
        return self.machine.registers[self.program.addresses[storage]] if storage in self.program.homes else None

    def memory(self, storage):
        """Return the bytes of a storage slot, writable."""
        held = self.program.slots[storage].type
        size = self.machine.evaluate(held.size) * held.dtype.itemsize
        if size <= 0:
            return np.zeros(0, np.uint8)
        arena = self.machine.registers[self.program.homes[storage]]
        return np.ndarray(size, np.uint8, self.machine.arenas.blocks[arena], self.address(storage) - arena)

    def view(self, name, memory):
        """Return a slot's elements as unsigned integers, given bytes that are laid out as its storage is."""
        tensor, evaluate = self.tensor(name), self.machine.evaluate
        shape, size = [evaluate(dim) for dim in tensor.shape], tensor.dtype.itemsize
        if 0 in shape:
            return np.zeros(shape, f"u{size}")
        strides = [evaluate(stride) * size for stride in tensor.strides]
        try:
            return np.ndarray(shape, f"u{size}", memory, evaluate(tensor.offset) * size, strides)
        except (ValueError, TypeError) as error:
            raise PlanError(f'"{name}" reaches outside its storage, "{tensor.base}"') from error
