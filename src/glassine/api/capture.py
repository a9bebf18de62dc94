"""Read values of the user's model out of the optimised run, whose plan stays as it is.

A value that a step reads or writes is copied between two steps. One that was fused away is computed from those copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassine.api.inputs import conform
from glassine.api.replay import Replay, Samples, enclosing, owners_of
from glassine.errors import OptionError
from glassine.ir import Constant, Graph, Input, Value
from glassine.ir.origins import select
from glassine.lower.slots import plain
from glassine.ops import If
from glassine.runtime import Executor, Observer, Operator, Plan, Step
from glassine.runtime.values import owned

if TYPE_CHECKING:
    from glassine.api.model import Model


class Captured(dict[str, Any]):
    """A model's outputs, then the captured values. A value in a loop is a list; one in a branch not taken is `None`."""

    recomputed: frozenset[str] = frozenset()
    """The values that the optimised run never stores, which the references computed from the nearest that it does."""


class Tap(NamedTuple):
    """Where a value can be read: in a slot, as `step` starts or once it has `written` it."""

    step: Step
    written: bool
    slot: str
    perm: tuple[int, ...] | None


def values_by_name(graph: Graph) -> dict[str, list[Value]]:
    """Map each name of the user's to its values. Regions side by side may use the same name."""
    named: dict[str, list[Value]] = {}
    for value in (value for node in graph.walk() for value in node.outputs):
        for name in value.origins:
            named.setdefault(name, []).append(value)
    return named


def taps_of(plan: Plan, graph: Graph) -> dict[Value, Tap]:
    """Say where each computed value of the user's `graph` can be read while `plan` runs, if anywhere."""
    named = values_by_name(graph)
    found = [(name, tap) for name, tap in _taps(plan) if len(named.get(name, ())) == 1]
    return {named[name][0]: tap for name, tap in found if named[name][0].producer.op not in (Constant, Input)}


def _taps(plan: Plan) -> Iterator[tuple[str, Tap]]:
    moments: dict[str | None, tuple[Step, bool]] = {}
    for step in plan.steps:
        moments |= {name: (step, False) for name in step.inputs if name not in moments}
        moments |= dict.fromkeys(step.outputs, (step, True))
        for region in step.regions:
            yield from _taps(region)
    # Only the plan's own slots, so that each is read exactly once whenever the plan runs.
    for slot_name, slot in plan.slots.items():
        for name, perm in slot.origins.items() if slot_name in moments else ():
            yield name, Tap(*moments[slot_name], slot_name, perm)


class Sampler(Observer):
    """Copies values out of one run. `choose` picks them from those that the plan holds."""

    def __init__(self, graph: Graph, choose: Callable[[Collection[Value]], Iterable[Value]]) -> None:
        self._graph, self._choose = graph, choose
        self.plan = Plan(steps=())
        self.taps: dict[Value, Tap] = {}
        self.samples: Samples = {}

    def start(self, running: Executor) -> None:
        # After a failed assumption the run starts again, and what the first plan gave does not count.
        self.plan, self.samples = running.plan, {}
        self.taps = taps_of(running.plan, self._graph)
        by_step: dict[Step, dict[Value, Tap]] = {}
        for value in self._choose(self.taps):
            by_step.setdefault(self.taps[value].step, {})[value] = self.taps[value]
        for operator in running.operators:
            if operator.step in by_step:
                operator.attach(_Copier(by_step[operator.step], self.samples))


class _Copier(Observer):
    def __init__(self, taps: Mapping[Value, Tap], samples: Samples) -> None:
        self._taps, self._samples = taps, samples

    def start(self, running: Operator) -> None:
        self._copy(running.inputs, written=False)

    def stop(self, running: Operator) -> None:
        self._copy(running.outputs, written=True)

    def _copy(self, slots: Mapping[str, Any], *, written: bool) -> None:
        for value, tap in self._taps.items():
            if tap.written == written and tap.slot in slots:
                held = slots[tap.slot]
                held = held if tap.perm is None else np.transpose(held, tap.perm)
                self._samples.setdefault(value, []).append(owned(held))


def inputs_for(graph: Graph, feed: Mapping[str, Any]) -> list[Any]:
    """Return the inputs of `graph` in order, from a feed that a run has accepted."""
    given = ((x, feed.get(x.name, x.producer.attributes["default"])) for x in graph.inputs)
    return [conform(array, plain(x.type), x.name) for x, array in given]


def run_capturing(
    model: Model,
    graph: Graph,
    feed: Mapping[str, Any],
    patterns: str | Iterable[str],
    timeout: float | None,
    observers: Iterable[Observer],
) -> Captured:
    """Do `model.run` with `capture`. `graph` is what the model was compiled from."""
    named = values_by_name(graph)
    patterns = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    _refuse_node_names(patterns, named, graph)
    names = [name for name in select(patterns, [*named, *graph.outputs], "value") if name not in graph.outputs]
    replay = Replay(graph, [value for name in names for value in named[name]])
    sampler = Sampler(graph, replay.frontier)
    result = Captured(model.run(feed, timeout=timeout, observers=(*observers, sampler)))
    found = replay.run(inputs_for(graph, feed), sampler.samples)

    owners, recomputed = owners_of(graph), set()
    times = Counter(id(array) for arrays in found.values() for array in arrays)
    for name in names:
        arrays: list[Any] = []
        for value in named[name]:
            is_copy = value in sampler.samples and len(value.origins) == 1
            arrays += (x if is_copy and times[id(x)] == 1 else owned(x) for x in found.get(value, ()))
            if value in found and value not in sampler.samples and value.producer.op not in (Constant, Input):
                recomputed.add(name)
        repeats = any(outer.op is not If for value in named[name] for outer in enclosing(value.producer, owners))
        result[name] = arrays if repeats or len(arrays) > 1 else next(iter(arrays), None)
    result.recomputed = frozenset(recomputed)
    return result


def _refuse_node_names(patterns: Iterable[Any], values: Collection[str], graph: Graph) -> None:
    """Viewers show the names of nodes more readily than those of values, so say which value was meant."""
    strangers = {pattern for pattern in patterns if isinstance(pattern, str) and pattern not in values}
    for node in graph.walk() if strangers else ():
        if node.name in strangers and node.name not in graph.outputs and node.outputs and node.output.origins:
            raise OptionError(
                f'"{node.name}" is a node, not a value; its output is "{next(iter(node.output.origins))}"'
            )
