"""Measure a run's memory traffic and peak memory, and this machine's bandwidth."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType, Type
from glassine.errors import RunError
from glassine.runtime import Executor, NativeStep, Plan, Step
from glassine.runtime.liveness import Liveness

_COPIED_BYTES = 96 << 20

_SELECTING = {"Gather", "GatherElements", "GatherND"}
"""These read no more of an input than they write, however large the table."""


@dataclass(frozen=True)
class Memory:
    """The moment of a run when its values take the most room. Weights and inputs are not counted."""

    peak: int
    step: str
    """The step that runs then."""
    alive: dict[str, int]
    """The bytes of each value that is alive then, the largest first."""
    arenas: int
    """The bytes that the memory plan sets aside for the whole run, scratch space included."""


class Meter:
    """Measures a plan with the sizes of an executor's latest run. In a loop, those of the last iteration."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self.slots = executor, executor.program.slots

    def count(self, size: Dim) -> int:
        """Return the value of a size, or 0 if the run never came to know it."""
        with contextlib.suppress(RunError, ZeroDivisionError):
            return max(self._executor.evaluate(size), 0)
        return 0

    def type_of(self, name: str) -> Type | None:
        """Return the type of a slot, with numbers for its sizes."""
        found = self.slots[name].type if name in self.slots else None
        if isinstance(found, TensorType) and found.known_shape is not None:
            return found.with_shape(tuple(map(self.count, found.shape)))
        return found

    def traffic(self, step: Step) -> int:
        """Return the bytes of a step's operands, which it must read or write at least once."""
        if step.regions:
            return 0
        written = sum(self._bytes(name) for name in step.outputs if name)
        read = [self._bytes(name) for name in dict.fromkeys(step.inputs) if name]
        return written + sum(min(size, written) if step.operator in _SELECTING else size for size in read)

    def memory(self, ran: Collection[Step]) -> Memory:
        """Return the peak among the steps that `ran`."""
        moments = self._moments(self._executor.plan, {}, ran)
        step, alive = max(moments, key=lambda moment: sum(moment[1].values()), default=("", {}))
        largest = sorted(filter(alive.get, alive), key=lambda name: -alive[name])
        named = {name.removesuffix("/storage"): alive[name] for name in largest}
        return Memory(sum(alive.values()), step, named, self._executor.memory)

    def _moments(
        self, plan: Plan, outer: dict[str, int], ran: Collection[Step]
    ) -> Iterator[tuple[str, dict[str, int]]]:
        liveness, alive = Liveness(plan, self.slots), dict[str, int]()
        for step, writes, dying in zip(plan.steps, liveness.writes, liveness.dying):
            if step not in ran:
                return
            for region in step.regions:
                yield from self._moments(region, outer | alive, ran)
            overwritten = {result: source for source, result in _in_place(step) if source in dying and source in alive}
            for source in overwritten.values():
                alive.pop(source, None)
            alive |= {name: self._bytes(name) for name in writes}
            yield step.name, outer | alive
            for name in dying:
                alive.pop(name, None)

    def _bytes(self, name: str) -> int:
        slot = self.slots.get(name)
        if slot is None or not isinstance(slot.type, TensorType) or slot.type.known_shape is None:
            return 0
        view = slot.view
        shape = slot.type.shape if view is None else (n for n, stride in zip(view.shape, view.strides) if stride != 0)
        return self.count(dims.prod(shape)) * slot.type.dtype.itemsize


def measure_bandwidth(threads: int) -> float:
    """Return the bytes a second that so many threads read and write when they copy more than most caches hold."""
    source, target = np.ones((2, threads, _COPIED_BYTES // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:

        def copy() -> float:
            began = time.perf_counter()
            list(pool.map(np.copyto, target, source))
            return time.perf_counter() - began

        return 2 * source.nbytes / min(copy() for _ in range(4))


def _in_place(step: Step) -> tuple[tuple[str, str], ...]:
    return step.in_place if isinstance(step, NativeStep) else ()
