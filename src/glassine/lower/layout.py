"""The fourth stage: decide where each value lies, and with which strides.

Every value keeps the shape that the model gives it and is a view of some storage. A channels-last image is still
`[batch, channel, height, width]`, and transposing, slicing and most reshaping cost nothing. The chosen offer says in
which order it writes, and asks for a copy only if it cannot read what it gets.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import Type, string
from glassine.ir import Graph, Input, Value
from glassine.jit import Tensor
from glassine.kernels.traversal import memory_order
from glassine.lower import caches
from glassine.lower.candidate import Offer, Order
from glassine.lower.fusion import Group
from glassine.lower.obstacles import typed_regions
from glassine.lower.scope import Scope, symbols_in
from glassine.lower.slots import Slots, plain, same_memory
from glassine.lower.weights import is_constant
from glassine.runtime.plan import Slot

_THINNEST_PART = 8
"""Writing a thinner part of a concatenation in place could waste most of each cache line."""


class Frame(NamedTuple):
    """The slots through which one graph gets its inputs and gives its outputs, and what it knows of sizes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...]
    """The slots of the plan around it that it reads."""
    scope: Scope


@dataclass(frozen=True)
class Layout:
    """Where every value of a graph and of its regions lies."""

    slots: Slots = field(default_factory=Slots)
    held: dict[Value, str] = field(default_factory=dict)
    """The slot of each value that is not inside a group."""
    frames: dict[Graph, Frame] = field(default_factory=dict)
    substitutes: dict[tuple[Group, int], str] = field(default_factory=dict)
    """The dense copies that leaders read in place of inputs, by port."""
    viewed: dict[Group, list[str]] = field(default_factory=dict)
    """The slots that a group's outputs are views of."""
    in_place: dict[Group, list[tuple[str, str]]] = field(default_factory=dict)
    """Pairs of an operand's storage and the result's, which may be one if the operand dies there."""

    # Slots that no group writes. Each is filled only if a step reads it.
    constants: dict[str, tuple[Value, Order]] = field(default_factory=dict)
    """Each with the transposition of the constant that it holds."""
    sizes: dict[str, Value] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    """Each with the slot that it is a copy of."""

    def operand(self, group: Group, port: int) -> str:
        """Return the slot from which the leader of `group` reads an input."""
        return self.substitutes.get((group, port)) or self.held[group.leader.input(port)]

    def add_constant(self, name: str, value: Value, order: Order | None = None) -> str:
        """Add a slot for a constant, and return its name."""
        order = range(value.rank) if order is None else order
        added = self.slots.add_storage(name, value.tensor, order, value.origins if name == value.name else {})
        view = self.slots[added].view
        self.constants[view.base if view else added] = value, order if view else range(value.rank)
        return added


class Operands:
    """The inputs of a group, as they lie in memory. An offer's functions of the layout see them through this."""

    def __init__(self, layout: Layout, scope: Scope, group: Group) -> None:
        self._layout, self._scope, self._group = layout, scope, group
        self.touched: list[str] = []

    def input(self, port: int) -> Tensor:
        """Return an input of the leader."""
        return self._read(self._layout.operand(self._group, port))

    def optional_input(self, port: int) -> Tensor | None:
        """Return an input of the leader, or `None` if it is left out."""
        return self._group.leader.optional_input(port) and self.input(port)

    def broadcast(self, port: int, shape: Sequence[Dim]) -> Tensor:
        """Return an input of the leader, broadcast to `shape`."""
        return self.expand(self.input(port), shape)

    def expand(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Return `x` broadcast to `shape`, knowing which sizes the guards make equal."""
        return self._scope.broadcast(x, shape)

    def loaded(self) -> tuple[Tensor, ...]:
        """Return what the group's formula loads, each broadcast to the result."""
        read = (self._read(self._layout.held[value]) for value in self._group.operands)
        return tuple(self.expand(x, self._group.outputs[0].shape) for x in read)

    def constant(self, array: np.ndarray) -> Tensor:
        """Return a new constant of the plan's."""
        return self._read(self._layout.add_constant("constant", Graph().add_constant(array)))

    def _read(self, name: str) -> Tensor:
        self.touched.append(name)
        return self._layout.slots.tensor(name)


def lay_out(graph: Graph, declared: Sequence[Type | None], groups: Mapping[Graph, Sequence[Group]]) -> Layout:
    """Lay out a model's graph, whose inputs were `declared` with these types."""
    layout, names = Layout(), []
    for value, given in zip(graph.inputs, declared):
        names.append(layout.slots.add(value.name, Slot(plain(given), origins=value.origins)))
    growing = caches.growing_caches(graph, groups[graph])
    for value, given, name in zip(graph.inputs, declared, names):
        layout.held[value] = name
        # Guards may have shown its sizes to be simpler ones. Strings have no bytes to view, and only NumPy reads them.
        if value in growing or (value.type != given and value.dtype is not string):
            view = Tensor.dense(name, value.dtype, value.shape)
            view = caches.contents(name, value, growing[value][1]) if value in growing else view
            layout.held[value] = layout.slots.add(name, Slot(plain(value.type), view=view, origins=value.origins))
    scope = Scope().enter(graph, (found for given in declared for found in symbols_in(given)))
    _Walk(layout, scope, groups, graph, dict(growing.values())).run()
    layout.frames[graph] = Frame(tuple(names), tuple(layout.held[x] for x in graph.outputs.values()), (), scope)
    return layout


class _Part(NamedTuple):
    """Where a concatenation wants one of its inputs."""

    whole: Value
    axis: int
    start: Dim


class _Walk:
    """The walk over the groups of one graph, whose inputs have their slots already."""

    def __init__(
        self, layout: Layout, scope: Scope, groups: Mapping[Graph, Sequence[Group]], graph: Graph,
        appending: Mapping[Group, int] = {},
    ) -> None:  # fmt: skip
        self.layout, self.slots, self.scope, self.groups, self.graph = layout, layout.slots, scope, groups, graph
        self.appending = appending
        """The groups that extend a cache, each with its axis."""
        self.parts = {x: part for x, part in _parts(groups[graph]).items() if not self._is_cache(part.whole)}
        self.wholes: dict[Value, tuple[str, tuple[int, ...]]] = {}
        """The slot and the order of each concatenation that a part has been placed in."""
        self.dense_copies: dict[tuple[str, tuple[int, ...]], str] = {}

    def run(self) -> None:
        for group in self.groups[self.graph]:
            if group.choice is not None:
                self._place(group, group.choice.offer)
            elif is_constant(value := group.outputs[0]) and value not in self.layout.held:
                self.layout.held[value] = self.layout.add_constant(value.name or "constant", value)
            elif group.leader.op is not Input:
                name = self.slots.add_storage(value.name or "sizes", value.tensor, range(value.rank), value.origins)
                self.layout.held[value], self.layout.sizes[name] = name, value

    def dense(self, value: Value, order: Order) -> str:
        """Return a slot that holds `value` dense in `order`: its own, or else a copy."""
        name = self.layout.held[value]
        if self.slots.tensor(name).transposed(*order).is_dense:
            return name
        if (key := (name, tuple(order))) not in self.dense_copies:
            if is_constant(value):
                self.dense_copies[key] = self.layout.add_constant(f"{name}/reordered", value, order)
            else:
                self.dense_copies[key] = self.slots.add_storage(f"{name}/reordered", value.tensor, order)
                self.layout.copies[self.dense_copies[key]] = name
        return self.dense_copies[key]

    def _place(self, group: Group, offer: Offer) -> None:
        node, layout = group.leader, self.layout
        operands = Operands(layout, self.scope, group)
        for port, order in offer.reads(node, operands).items():
            if offer.view is not None and not node.output.exports:
                order = _order_for_reshape(operands.input(port), node.output.shape) or order
            layout.substitutes[group, port] = self.dense(node.input(port), order)
        for region in typed_regions(node) if offer.runs_regions else ():
            self._enter(region, node.inputs)
        if offer.view is not None:
            operands.touched = layout.viewed[group] = []
            for value, view in zip(group.outputs, offer.view(node, operands)):
                self._alias(value, view, group)
            return
        if group in self.appending:
            return self._extend_cache(group, operands.input(0))
        for value in group.outputs:
            name = value.name or group.name
            if not value.has_shape:
                layout.held[value] = self.slots.add(name, Slot(plain(value.type), origins=value.origins))
                continue
            order = tuple(offer.writes(node, operands) if value.index == 0 else range(value.rank))
            if place := self._in_concatenation(value, order, group):
                self._alias(value, place, group)
                continue
            layout.held[value] = self.slots.add_storage(name, value.tensor, order, value.origins)
            if offer.writes_in_place:
                layout.in_place[group] = self._overwritable(operands.loaded(), self.slots.tensor(layout.held[value]))

    def _is_cache(self, value: Value) -> bool:
        return bool(value.exports) and any(group.leader is value.producer for group in self.appending)

    def _extend_cache(self, group: Group, past: Tensor) -> None:
        (present,), axis = group.outputs, self.appending[group]
        held = Slot(present.tensor.with_shape(caches.roomy_shape(present, axis)))
        buffer = self.slots.add(f"{present.name or group.name}/storage", held)
        self._alias(present, caches.contents(buffer, present, axis), group)
        self.layout.in_place[group] = [(past.base, buffer)]

    def _alias(self, value: Value, view: Tensor, group: Group) -> None:
        slot = Slot(plain(value.type), None, view, value.origins)
        self.layout.held[value] = self.slots.add(value.name or group.name, slot)

    def _in_concatenation(self, value: Value, order: tuple[int, ...], group: Group) -> Tensor | None:
        """Return the place of `value`, if it is a concatenation that has storage already, or can be a part of one.

        The first part to come decides how the whole lies in memory.
        """
        if value in self.wholes:
            return self.slots.tensor(self.wholes[value][0])
        if value not in self.parts:
            return None
        whole, axis, start = self.parts[value]
        if whole not in self.wholes:
            self.wholes[whole] = self.slots.add_storage(whole.name or group.name, whole.tensor, order), order
        name, chosen = self.wholes[whole]
        return self.slots.tensor(name).sliced(axis, start, value.shape[axis]) if chosen == order else None

    def _overwritable(self, loaded: Sequence[Tensor], y: Tensor) -> list[tuple[str, str]]:
        """Pair the storage of `y` with that of each operand which fills its own, lies alike and is read once."""
        bases = [x.base for x in loaded]
        alone = (x for x in loaded if bases.count(x.base) == 1 and self.slots.tensor(x.base).size == y.size)
        return [(x.base, y.base) for x in alone if same_memory(replace(x, base=y.base), y)]

    def _enter(self, region: Graph, given: Sequence[Value | None]) -> None:
        """Lay out a region. It reads what it captures from this plan's own slots, and gives dense outputs."""
        held, own, captured = self.layout.held, region.inputs[: len(region.inputs) - region.captures], []
        for value in own:
            held[value] = self.slots.add(value.name or "carried", Slot(plain(value.type), origins=value.origins))
        for inner, outer in zip(reversed(region.inputs[len(own) :]), reversed(given)):
            if outer is not None and inner.is_used and inner.constant is None:
                held[inner] = held[outer]
                captured.append(held[outer])
        scope = self.scope.enter(region, region.info.get("carried", {}).values())
        walk = _Walk(self.layout, scope, self.groups, region)
        walk.run()
        outputs = tuple(walk.dense(value, range(value.rank)) for value in region.outputs.values())
        self.layout.frames[region] = Frame(tuple(held[value] for value in own), outputs, tuple(captured), scope)


def _order_for_reshape(x: Tensor, shape: Shape) -> Order | None:
    """Return an order for a copy of `x` that can be viewed as `shape`, and keeps its innermost axes innermost.

    The copy then moves whole runs, and an image that was channels-last stays so.
    """
    stepping = [axis for axis in memory_order(x) if x.shape[axis] != 1 and x.strides[axis] != 0]
    if not stepping or x.size != dims.prod(shape):
        return None
    prefixes = {dims.prod(shape[:count]) for count in range(len(shape) + 1)}
    cuts = [count for count in range(x.rank + 1) if dims.prod(x.shape[:count]) in prefixes]
    start, stop = max(cut for cut in cuts if cut <= stepping[-1]), min(cut for cut in cuts if cut > stepping[-1])
    order = (*range(start), *range(stop, x.rank), *range(start, stop))
    copied = Tensor.dense("", x.dtype, tuple(x.shape[axis] for axis in order)).transposed(*np.argsort(order).tolist())
    return order if copied.reshaped(*shape) is not None else None


def _parts(groups: Sequence[Group]) -> dict[Value, _Part]:
    """Find the values that can be written straight into a concatenation."""
    offers = {group: group.choice.offer for group in groups if group.choice}
    writable = {group.outputs[0] for group, offer in offers.items() if offer.writes_gaps}
    parts: dict[Value, _Part] = {}
    for group, offer in offers.items():
        if (axis := offer.joins_along) is None or len(group.nodes) > 1:
            continue
        whole, inputs = group.leader.output, group.leader.inputs
        start: Dim = 0
        for part in filter(None, inputs):
            sized = set(dims.symbols_of(*whole.shape, start)) <= set(dims.symbols_of(*part.shape))
            alike = all(a == b for i, (a, b) in enumerate(zip(part.shape, whole.shape)) if i != axis)
            thick = dims.estimate(part.shape[axis]) >= _THINNEST_PART
            if part in writable and sized and alike and thick and inputs.count(part) == 1:
                parts.setdefault(part, _Part(whole, axis, start))
            start += part.shape[axis]
    return parts
