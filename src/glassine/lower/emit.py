"""The last stage: pack the weights, trace the kernels and write the steps down. Everything has been decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from glassine.ir import Graph, Node, Origin
from glassine.jit import Tensor
from glassine.jit.compiler import Code
from glassine.jit.launch import Launch
from glassine.kernels.elementwise.maps import write_sizes
from glassine.kernels.movement.copy import copy
from glassine.lower.builder import Builder, Draft
from glassine.lower.fusion import Group
from glassine.lower.layout import Layout
from glassine.lower.slots import Slots
from glassine.lower.weights import WeightCache, array_of, is_constant, release
from glassine.runtime.decision import Bid, Decision
from glassine.runtime.plan import Plan, Slot, Step


def emit(
    graph: Graph, groups: Mapping[Graph, Sequence[Group]], layout: Layout, on_code: Callable[[Code], None]
) -> Plan:
    """Return the plan of a model's graph. `on_code` is told of each kernel as soon as it is traced."""
    return PlanWriter(graph, groups, layout, on_code, Slots(layout.slots)).write()


@dataclass
class PlanWriter:
    """Collects the steps of one plan, and the slots that they turn out to use."""

    graph: Graph
    groups: Mapping[Graph, Sequence[Group]]
    layout: Layout
    on_code: Callable[[Code], None]
    slots: Slots
    """Those of the layout, and those that steps add for themselves."""
    cache: WeightCache = field(default_factory=WeightCache)
    owned: set[str] = field(default_factory=set)
    """The slots that some plan has taken as its own."""

    def __post_init__(self) -> None:
        self.frame = self.layout.frames[self.graph]
        self.guards = list(self.frame.scope.guards)
        self.steps: list[Step] = []
        self._own: dict[str, Slot] = {}
        self._views: dict[str, Draft] = {}
        """For each slot that is only a view, the draft whose origins and waits its first reader takes over."""

    def write(self) -> Plan:
        """Return the plan."""
        for name in self.frame.inputs:
            self.own(name)
        groups = self.groups[self.graph]
        readers = Counter(x for group in groups for node in group.nodes for x in node.inputs if x and is_constant(x))
        done: dict[Node, Iterable[Step]] = {}
        for group in groups:
            first = len(self.steps)
            if group.choice is not None:
                waits = [step for node in group.nodes for other in node.control_predecessors for step in done[other]]
                group.choice.offer.emit(group.leader, builder := Builder(self, group, waits))
                builder.finish()
            inherited = (step for other in group.leader.predecessors for step in done.get(other, ()))
            done |= dict.fromkeys(group.nodes, self.steps[first:][-1:] or dict.fromkeys(inherited))
            for value in (x for node in group.nodes for x in node.inputs if x is not None and x in readers):
                readers[value] -= 1
                if not readers[value] and not value.exports:
                    release(value)
        return self._close()

    def nested(self, region: Graph) -> Plan:
        """Return the plan of a region of this one's graph."""
        return replace(self, graph=region).write()

    def add(self, draft: Draft) -> None:
        """Add a native step. A draft that launches nothing needs none."""
        if draft.launches:
            self.steps.append(draft.step())
        else:
            self._views |= dict.fromkeys(draft.outputs, draft)

    def claim(self, name: str, reader: Draft) -> str:
        """Make a slot an input of a step, which takes over the origins and waits of the views that lead to it."""
        reader.inputs[self.own(name, reader.origins)] = None
        if viewing := self._views.get(name):
            reader.origins = viewing.origins | reader.origins
            reader.after |= viewing.after
            viewing.origins = {}
        return name

    def own(self, name: str, origins: Mapping[Origin, None] = {}) -> str:
        """Take a slot into the plan unless one has it, and fill it if no group does, on behalf of `origins`."""
        if name in self.owned:
            return name
        self.owned.add(name)
        layout, slot = self.layout, self.slots[name]
        if slot.view is not None:
            self.own(slot.view.base)
        if name in layout.constants:
            value, order = layout.constants[name]
            slot = replace(slot, constant=np.require(array_of(value).transpose(order), requirements=["C", "A"]))
        self._own[name] = slot
        if name in layout.sizes:
            value = layout.sizes[name]
            assert value.tensor.sizes is not None
            flat = Tensor.dense(name, value.dtype, (len(value.tensor.sizes),))
            self._fill(name, "sizes as data", write_sizes.launch(flat, value.tensor.sizes), value.producer.origins)
        elif name in layout.copies:
            launch = copy(self.slots.tensor(layout.copies[name]), self.slots.tensor(name))
            self._fill(name, "copy into another layout", launch, origins, layout.copies[name])
        return name

    def _fill(self, name: str, kernel: str, launch: Launch, origins: Mapping[Origin, None], *inputs: str) -> None:
        """Add a small step that fills a slot, ahead of the step that is being built."""
        draft = Draft(name, dict(origins), Decision(Bid(kernel), kernel), outputs=[name], launches=[launch])
        for source in inputs:
            self.claim(source, draft)
        self.on_code(launch.code)
        self.add(draft)

    def _close(self) -> Plan:
        """Views that only the caller reads count as the work of the last step."""
        caller = Draft("", {}, Decision(Bid(""), ""))
        for name in map(self.own, self.frame.outputs):
            if self.steps:
                self.claim(name, caller)
        if caller.origins:
            last = self.steps[-1]
            self.steps[-1] = replace(last, origins=tuple(dict.fromkeys((*last.origins, *caller.origins))))
        unread = tuple(dict.fromkeys(origin for draft in self._views.values() for origin in draft.origins))
        return Plan(
            steps=tuple(self.steps), inputs=self.frame.inputs, outputs=self.frame.outputs, slots=self._own,
            guards=tuple(self.guards), views=unread,
        )  # fmt: skip
