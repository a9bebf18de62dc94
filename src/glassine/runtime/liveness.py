"""Which storage each step touches, when storage dies, and which steps must wait for which."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from glassine.errors import GraphError
from glassine.jit.launch import Address
from glassine.runtime.plan import NativeStep, Plan, Slot, Step


def storage_of(name: str, slots: Mapping[str, Slot]) -> str:
    """Return the slot whose bytes `name` stands for."""
    slot = slots.get(name)
    return name if slot is None or slot.view is None else slot.view.base


class Liveness:
    """The accesses of one plan's steps, by their positions. Sets of steps are bit masks."""

    def __init__(self, plan: Plan, slots: Mapping[str, Slot]) -> None:
        self._plan = plan
        self.reads = [_storage(_read(step), slots) for step in plan.steps]
        self.writes = [_storage(_written(step), slots) for step in plan.steps]
        last = {name: index for index in range(len(plan.steps)) for name in (*self.reads[index], *self.writes[index])}
        kept = _storage(plan.outputs, slots)
        self.dying: list[list[str]] = [[] for _ in plan.steps]
        """The storage that no later step touches and that is no output."""
        for name, index in last.items():
            if name not in kept:
                self.dying[index].append(name)

    def hazards(self) -> Iterator[list[int]]:
        """Yield for each step the earlier ones that it must wait for: its control edges and its hazards on storage."""
        positions: dict[Step, int] = {}
        writers: dict[str, int] = {}
        readers: dict[str, list[int]] = {}
        for index, (step, reads, writes) in enumerate(zip(self._plan.steps, self.reads, self.writes)):
            if strangers := [other for other in step.after if other not in positions]:
                raise GraphError(f"{step} waits for {strangers[0]}, which does not come before it in the plan")
            waits = [positions[other] for other in step.after]
            waits += [writers[name] for name in (*reads, *writes) if name in writers]
            waits += [reader for name in writes for reader in readers.pop(name, ())]
            yield sorted(set(waits))
            positions[step] = index
            writers.update(dict.fromkeys(writes, index))
            for name in reads:
                readers.setdefault(name, []).append(index)


def _storage(names: Iterable[str | None], slots: Mapping[str, Slot]) -> dict[str, None]:
    return dict.fromkeys(storage_of(name, slots) for name in names if name is not None)


def _addresses(step: Step) -> Iterator[Address]:
    launches = step.launches if isinstance(step, NativeStep) else ()
    return (argument for launch in launches for argument in launch.arguments if isinstance(argument, Address))


def _read(step: Step) -> Iterator[str | None]:
    yield from step.inputs
    yield from (address.slot for address in _addresses(step) if not address.written)
    for region in step.regions:
        yield from region.outputs
        for inner in region.steps:
            yield from _read(inner)


def _written(step: Step) -> Iterator[str | None]:
    yield from step.outputs
    if isinstance(step, NativeStep):
        yield from step.temporaries
        yield from (address.slot for address in _addresses(step) if address.written)
