"""A plan under construction.

Layout is nothing but strides. Every value keeps the shape that the model gives it and is a view of some storage, so a
channels-last image is still `[batch, channel, height, width]`, and transposing, slicing and most reshaping cost
nothing. A kernel picks the memory order of what it writes, and asks for a copy only if it cannot read what it gets.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import DType, TensorType
from glassine.guards import Guard
from glassine.ir import Node, Origin, Value
from glassine.jit import Tensor, target
from glassine.jit.launch import Launch
from glassine.kernels.elementwise import copy, write_sizes
from glassine.kernels.formula import Destination
from glassine.lower.arithmetic import Rounding
from glassine.runtime.plan import NativeStep, Slot, Step


@dataclass
class Shared:
    """What the builders of a plan and of the plans nested in it have in common."""

    backend: str
    threads: int
    on_launch: Callable[[Launch], None] = lambda launch: None
    precision: str = "f32"
    keep_f32: frozenset[str] = frozenset()
    """The names of the user's nodes to which `precision` does not apply."""
    rounding: Rounding = field(default_factory=Rounding)
    raw: Container[Value] = ()
    names: Counter[str] = field(default_factory=Counter)
    slots: dict[str, Slot] = field(default_factory=dict)
    """Every slot, of whichever plan."""
    prepared: dict[Hashable, tuple[np.ndarray, Any]] = field(default_factory=dict)


@dataclass
class Draft:
    """The step being built."""

    name: str
    origins: dict[Origin, None]
    after: dict[Step, None] = field(default_factory=dict)
    inputs: dict[str, None] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    temporaries: list[str] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    in_place: list[tuple[str, str]] = field(default_factory=list)
    binds: dict[Symbol, Tensor] = field(default_factory=dict)
    operator: str = ""
    detail: str = ""
    flops: Dim = 0
    engine: str = "jit"
    exact: str | None = None
    fusion: Callable[[Sequence[int] | None], Destination] | None = None


class Builder:
    """Collects the slots and steps of one plan. Lowerings read, write and launch through it, into `draft`."""

    def __init__(
        self, shared: Shared, guards: Iterable[Guard], known: Iterable[Symbol], outer: Builder | None = None
    ) -> None:
        self.shared = shared
        self.guards = tuple(guards)
        self.known = tuple(known)
        """The symbols that this plan, or one around it, comes to know."""
        self.steps: list[Step] = []
        self.slots: dict[str, Slot] = {}
        self.held: dict[Value, str] = {}
        """The slot of each value that has one so far. Constants and sizes get theirs when first read."""
        self.parts: dict[Value, tuple[Value, int, Dim]] = {}
        """The values that may be written where a concatenation wants them: its result, the axis and the start."""
        self.wholes: dict[Value, tuple[str, tuple[int, ...]]] = {}
        """The slot and the memory order of each concatenation that a part has been written into."""
        self.draft = Draft("", {})
        self._copies: dict[tuple[str, tuple[int, ...]], str] = {}
        self._unclaimed: dict[str, Draft] = {}
        self._equal: dict[Dim, Dim] = dict(outer._equal) if outer else {}
        for guard in self.guards:
            if guard.relation == "==" and (left := self._canonical(guard.left)) != self._canonical(guard.right):
                self._equal[left] = self._canonical(guard.right)

    # What lowerings use.

    @property
    def halves(self) -> bool:
        """Whether the step being built is to multiply in bf16, and can."""
        is_kept = any(origin.name in self.shared.keep_f32 for origin in self.draft.origins)
        return self.shared.precision == "bf16" and target().has_bf16 and not is_kept

    def read(self, value: Value | None) -> Tensor:
        """Return `value` as it lies in memory, with whatever strides."""
        assert value is not None
        return self._read(self.slot_of(value))

    def ordered(self, value: Value | None, order: Sequence[int] | None = None) -> Tensor:
        """Return `value` dense, with its axes in memory in `order` (by default row-major), copying it if it is not."""
        assert value is not None
        return self._read(self.dense_slot_of(value, order))

    def broadcast(self, value: Value | None, shape: Sequence[Dim]) -> Tensor:
        """Return `value` broadcast to `shape`, knowing which sizes the guards make equal."""
        x = self.read(value)
        wanted = shape[len(shape) - x.rank :]
        sizes = (b if a != 1 and self._canonical(a) == self._canonical(b) else a for a, b in zip(x.shape, wanted))
        return replace(x, shape=tuple(sizes)).expanded(shape)

    def peek(self, value: Value | None) -> Tensor:
        """Return how `value` lies in memory, without making it an input of the step."""
        assert value is not None
        if value not in self.held and value.tensor.contents is not None:
            return Tensor.dense("", value.dtype, value.shape)
        return self.tensor(self.held[value])

    def write(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Give `value` dense storage with its axes in memory in `order`, and return it in the value's own shape."""
        name = self._storage(value.name or self.draft.name, value.tensor, order, value.origins)
        self.held[value] = name
        self.draft.outputs.append(name)
        return self.tensor(name)

    def place(self, value: Value, order: Sequence[int] | None) -> Tensor | None:
        """Like `write`, but straight into the concatenation that `value` is a part of, if there is one and it can be.

        The view has gaps. The first part to come decides how the whole lies in memory.
        """
        if value not in self.parts:
            return None
        whole, axis, start = self.parts[value]
        order = tuple(range(value.rank) if order is None else order)
        if whole not in self.wholes:
            self.wholes[whole] = self._storage(whole.name or self.draft.name, whole.tensor, order, {}), order
        name, chosen = self.wholes[whole]
        if chosen != order:
            return None
        self.alias(value, self.tensor(name).sliced(axis, start, value.shape[axis]))
        return self.tensor(self.held[value])

    def destination(self, order: Sequence[int] | None = None) -> Destination:
        """For a lowering that `fuses`: like `write` of its output, but through the elementwise nodes that follow."""
        assert self.draft.fusion is not None
        return self.draft.fusion(order)

    def alias(self, value: Value, view: Tensor) -> None:
        """Let `value` be a view of what is already stored."""
        self.held[value] = self.add_slot(value.name or self.draft.name, Slot(_plain(value), None, view, value.origins))
        self.draft.outputs.append(self.held[value])

    def temporary(self, dtype: DType, *shape: Dim) -> Tensor:
        """Return storage that lasts for this step."""
        self.draft.temporaries.append(self.add_slot(f"{self.draft.name}/temporary", Slot(TensorType(dtype, shape))))
        return Tensor.dense(self.draft.temporaries[-1], dtype, shape)

    def constant(self, array: np.ndarray, name: str = "") -> Tensor:
        """Return a constant of the plan's."""
        return self._read(self._constant(name or f"{self.draft.name}/constant", array))

    def prepared(self, value: Value | None, key: Hashable, prepare: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """Return `prepare` of a constant, such as packed weights. It is called once for each array and `key`."""
        assert value is not None
        return self.constant(self.once(value, key, prepare), f"{value.name or self.draft.name}/packed")

    def once(self, value: Value, key: Hashable, prepare: Callable[[np.ndarray], Any]) -> Any:
        """Return `prepare` of a constant, whatever that gives, calling it once for each array and `key`."""
        assert value.constant is not None
        array = value.constant
        identity = array.ctypes.data, array.shape, array.strides, array.dtype, key
        if identity not in self.shared.prepared:
            self.shared.prepared[identity] = array, prepare(array)  # the array is kept, so its address stays its own
        return self.shared.prepared[identity][1]

    def launch(self, launch: Launch, detail: str = "", flops: Dim = 0) -> None:
        """Add a launch to the step. `detail` says which kernel it got and why."""
        self.shared.on_launch(launch)
        self.draft.launches.append(launch)
        self.draft.detail = detail or self.draft.detail
        self.draft.flops += flops

    def next_step(self) -> None:
        """End the step and begin another for the same node, as is needed once `draft.binds` makes a size known."""
        ended = self.draft
        self.finish()
        self.draft = Draft(ended.name, dict(ended.origins), inputs=dict(ended.inputs), fusion=ended.fusion)
        self.draft.operator = ended.operator

    def stash(self, dtype: DType, *shape: Dim) -> Tensor:
        """Return storage that this step writes and that a later one may `recall`."""
        self.draft.outputs.append(self.add_slot(f"{self.draft.name}/stash", Slot(TensorType(dtype, shape))))
        return Tensor.dense(self.draft.outputs[-1], dtype, shape)

    def recall(self, stashed: Tensor) -> Tensor:
        """Make what an earlier step stashed an input of this one."""
        return self._read(stashed.base)

    # What the scheduler uses.

    def nested(self, guards: Iterable[Guard], known: Iterable[Symbol]) -> Builder:
        """Return a builder for a plan that runs inside the step."""
        return Builder(self.shared, guards, known, self)

    def add_slot(self, name: str, slot: Slot) -> str:
        """Add `slot` under `name`, or under a variation of it if that is taken."""
        unique = name
        while unique in self.shared.slots:
            self.shared.names[name] += 1
            unique = f"{name}#{self.shared.names[name]}"
        self.slots[unique] = self.shared.slots[unique] = slot
        return unique

    def tensor(self, name: str) -> Tensor:
        """Return the view of a slot's storage."""
        slot = self.shared.slots[name]
        assert isinstance(slot.type, TensorType)
        return slot.view or Tensor.dense(name, slot.type.dtype, slot.type.shape)

    def slot_of(self, value: Value) -> str:
        """Return the slot that holds `value`."""
        if value not in self.held and value.constant is not None:
            self.held[value] = self._constant(value.name or "constant", value.constant, value.origins)
        elif value not in self.held:
            assert value.tensor.sizes is not None
            name = self.held[value] = self._storage(value.name or "sizes", value.tensor, None, value.origins)
            flat = Tensor.dense(name, value.dtype, (len(value.tensor.sizes),))
            self._aside(name, write_sizes.launch(flat, value.tensor.sizes), (), "sizes as data", value.producer.origins)
        return self.held[value]

    def dense_slot_of(self, value: Value, order: Sequence[int] | None = None) -> str:
        """Return a slot that holds `value` dense in `order`."""
        name = self.slot_of(value)
        if not value.has_shape:
            return name
        x, order = self.tensor(name), tuple(range(value.rank) if order is None else order)
        if x.transposed(*order).is_dense:
            return name
        if (name, order) not in self._copies:
            if value.constant is not None:
                base = self._constant(f"{name}/reordered", value.constant.transpose(order))
                view = self.tensor(base).transposed(*np.argsort(order).tolist())
                self._copies[name, order] = self.add_slot(base, Slot(_plain(value), None, view))
            else:
                made = self._copies[name, order] = self._storage(f"{name}/reordered", value.tensor, order, {})
                self._aside(made, copy(x, self.tensor(made)), (name,), "copy into another layout", self.draft.origins)
        return self._copies[name, order]

    def claim(self, name: str) -> str:
        """Make a slot an input of the step, which takes over the origins and waits of the views that lead to it."""
        self.draft.inputs[name] = None
        if viewing := self._unclaimed.get(name):
            self.draft.origins = viewing.origins | self.draft.origins
            self.draft.after |= viewing.after
            viewing.origins = {}
        return name

    def unclaimed(self) -> tuple[Origin, ...]:
        """Return the origins of the views that no step has taken over."""
        return tuple(dict.fromkeys(origin for draft in self._unclaimed.values() for origin in draft.origins))

    def finish(self, make: Callable[..., Step] | None = None, **fields: Any) -> Step | None:
        """Turn the draft into a step: a native one, or what `make` builds. A draft of views alone needs none."""
        draft = self.draft
        if make is None and not draft.launches:
            self._unclaimed |= dict.fromkeys(draft.outputs, draft)
            return None
        if make is None:
            make = NativeStep
            fields = {"launches": tuple(draft.launches), "temporaries": tuple(draft.temporaries), "binds": draft.binds}
            fields |= {"in_place": tuple(draft.in_place), "engine": draft.engine}
        detail = draft.detail or ", ".join(dict.fromkeys(launch.name for launch in draft.launches))
        fields = {"inputs": tuple(draft.inputs), "outputs": tuple(draft.outputs), "detail": detail} | fields
        fields["operator"] = draft.operator or "Copy"
        # The node that the step is named after leads, because errors and tables show the first.
        origins = tuple(sorted(draft.origins, key=lambda origin: (origin.name != draft.name, origin.index)))
        self.steps.append(make(name=draft.name, origins=origins, after=tuple(draft.after), flops=draft.flops, **fields))
        return self.steps[-1]

    def begin(self, nodes: Sequence[Node], after: Iterable[Step]) -> None:
        """Start the step that does the work of `nodes`."""
        origins = {origin: None for node in nodes for origin in node.origins}
        operator = nodes[0].op.name
        # A convolution that took in the nodes after it has the name of the last of them; give it back its own.
        namesakes = [origin.name for origin in nodes[0].origins if origin.op == operator]
        name = namesakes[0] if namesakes and nodes[0].name not in namesakes else nodes[0].name
        name = name or next((origin.name for origin in origins), operator)
        self.draft = Draft(name, origins, dict.fromkeys(after), operator=operator)
        self.draft.exact = self.shared.rounding.matters(nodes[0])

    def _read(self, name: str) -> Tensor:
        return self.tensor(self.claim(name))

    def _canonical(self, dim: Dim) -> Dim:
        while dim in self._equal:
            dim = self._equal[dim]
        return dim

    def _constant(self, name: str, array: np.ndarray, origins: Any = None) -> str:
        array = np.require(array, requirements=["C", "A"])
        return self.add_slot(name, Slot(TensorType(DType.of(array.dtype), array.shape), array, None, origins or {}))

    def _storage(self, name: str, held: TensorType, order: Sequence[int] | None, origins: Any) -> str:
        logical = held.with_shape(held.shape)
        if order is None or Tensor.dense("", held.dtype, held.shape).transposed(*order).is_dense:
            return self.add_slot(name, Slot(logical, origins=origins))
        base = self.add_slot(f"{name}/storage", Slot(held.with_shape(tuple(held.shape[axis] for axis in order))))
        return self.add_slot(
            name, Slot(logical, None, self.tensor(base).transposed(*np.argsort(order).tolist()), origins)
        )

    def _aside(self, output: str, launch: Launch, inputs: Sequence[str], detail: str, origins: Any) -> None:
        """Emit a small step of its own, ahead of the one being built."""
        outer, self.draft = self.draft, Draft(output, dict(origins), outputs=[output])
        for name in inputs:
            self.claim(name)
        self.launch(launch, detail)
        self.finish()
        self.draft = outer


def _plain(value: Value) -> TensorType:
    return value.tensor.with_shape(value.shape)


def channels_last(rank: int) -> tuple[int, ...]:
    """Return the memory order in which images are kept."""
    return (0, *range(2, rank), 1)


def is_empty(value: Value) -> bool:
    """Say whether `value` is known to have no elements."""
    return dims.prod(value.shape) == 0
