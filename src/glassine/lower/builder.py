"""The step under construction: what an offer's `emit` reads, writes and launches through."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from glassine.dims import Dim, Symbol
from glassine.dtypes import DType, TensorType
from glassine.guards import Guard
from glassine.ir import Graph, Origin, Value
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.kernels.elementwise.formula import Destination
from glassine.lower.fusion import Group
from glassine.lower.layout import Operands
from glassine.runtime.decision import Decision
from glassine.runtime.plan import NativeStep, Plan, Slot, Step

if TYPE_CHECKING:
    from glassine.lower.emit import PlanWriter

T = TypeVar("T")


@dataclass
class Draft:
    """What is known of a step so far."""

    name: str
    origins: dict[Origin, None]
    decision: Decision
    operator: str = "Copy"
    engine: str = "jit"
    after: dict[Step, None] = field(default_factory=dict)
    inputs: dict[str, None] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    temporaries: list[str] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    in_place: list[tuple[str, str]] = field(default_factory=list)
    binds: dict[Symbol, Tensor] = field(default_factory=dict)
    updates: tuple[str, ...] = ()
    flops: Dim = 0

    def step(self, make: Callable[..., Step] | None = None, **fields: Any) -> Step:
        """Return the step: a native one, or what `make` builds of these further fields."""
        if make is None:
            make, fields = NativeStep, {"engine": self.engine, "binds": self.binds, "updates": self.updates}
            fields |= {name: tuple(getattr(self, name)) for name in ("launches", "temporaries", "in_place")}
        # The node that the step is named after leads, because errors and tables show the first.
        origins = tuple(sorted(self.origins, key=lambda origin: (origin.name != self.name, origin.index)))
        fields = {"inputs": tuple(self.inputs), "outputs": tuple(self.outputs), "after": tuple(self.after)} | fields
        fields |= {"operator": self.operator, "detail": str(self.decision), "decision": self.decision}
        return make(name=self.name, origins=origins, flops=self.flops, **fields)


class Builder(Operands):
    """Builds the step of one group. Each tensor that it hands out becomes an input or an output of that step."""

    def __init__(self, writer: PlanWriter, group: Group, after: Iterable[Step]) -> None:
        super().__init__(writer.layout, writer.frame.scope, group)
        assert group.choice is not None
        self._writer, self._slots = writer, writer.slots
        _, engine, decision = group.choice
        self._draft = Draft(group.name, group.origins, decision, group.leader.op.name, engine, dict.fromkeys(after))

    # Operands.

    def output(self, index: int = 0) -> Tensor:
        """Return an output, as it was laid out."""
        return self._slots.tensor(self._write(self._layout.held[self._group.outputs[index]]))

    def destination(self) -> Destination:
        """Return the one output, behind the formula of the elementwise nodes that share the step."""
        self._draft.in_place = list(self._layout.in_place.get(self._group, ()))
        loaded = self.loaded()
        return Destination(self.output(), loaded, self._group.terms)

    @property
    def in_place(self) -> list[tuple[str, str]]:
        """The pairs of an input's and an output's storage that may be one. More can be added."""
        return self._draft.in_place

    def temporary(self, dtype: DType, *shape: Dim) -> Tensor:
        """Return storage that lasts for this step."""
        self._draft.temporaries.append(self._add("temporary", Slot(TensorType(dtype, shape))))
        return self._slots.tensor(self._draft.temporaries[-1])

    def stash(self, dtype: DType, *shape: Dim) -> Tensor:
        """Return storage that this step writes, and that lasts for the later steps of the node."""
        return self._slots.tensor(self._write(self._add("stash", Slot(TensorType(dtype, shape)))))

    def reread(self, *stashed: Tensor) -> None:
        """Make what an earlier step of the node stashed an input of this step, which keeps it alive."""
        for tensor in stashed:
            self._read(tensor.base)

    def constant(self, array: np.ndarray, name: str = "") -> Tensor:
        """Return a new constant of the plan's."""
        array = np.require(array, requirements=["C", "A"])
        slot = Slot(TensorType(DType.of(array.dtype), array.shape), array)
        return self._read(self._slots.add(name or f"{self._draft.name}/constant", slot))

    def packed(
        self, value: Value, key: Hashable, pack: Callable[[np.ndarray], Sequence[np.ndarray]]
    ) -> tuple[Tensor, ...]:
        """Return the arrays that `pack` makes of a constant. It is called once for each array and `key`."""
        arrays = self._writer.cache.once(value, key, pack)
        return tuple(self.constant(array, f"{value.name or self._draft.name}/packed") for array in arrays)

    # Work.

    def launch(self, launch: Launch, flops: Dim = 0) -> None:
        """Add a launch to the step."""
        self._writer.on_code(launch.code)
        self._draft.launches.append(launch)
        self._draft.flops += flops

    def describe(self, kernel: str, *notes: str) -> None:
        """Say more exactly what runs than the offer could before the layout was known."""
        self._draft.decision = replace(self._draft.decision, kernel=kernel, notes=notes)

    def note(self, note: str) -> None:
        """Add to the step's description."""
        self.describe(self._draft.decision.kernel, *self._draft.decision.notes, note)

    def update(self, *tensors: Tensor) -> None:
        """Declare that the step writes to these inputs of the plan, which the caller lends for that."""
        self._draft.updates = tuple(x.base for x in tensors)

    def bind(self, symbols: Sequence[Symbol], sizes: Tensor, kernel: str) -> None:
        """End a step whose `kernel` leaves the values of `symbols` in the stashed `sizes`, and begin the next."""
        ended = self._draft
        self._draft = Draft(ended.name, dict(ended.origins), ended.decision, ended.operator, inputs=dict(ended.inputs))
        ended.binds = {symbol: replace(sizes, shape=(), strides=(), offset=i) for i, symbol in enumerate(symbols)}
        ended.decision = replace(ended.decision, kernel=kernel, notes=())
        self._writer.add(ended)

    def guard(self, guards: Iterable[Guard]) -> None:
        """Have the plan check these as soon as their symbols are known."""
        self._writer.guards += guards

    # Steps that are not launches.

    def claim_input(self, port: int) -> str:
        """Make an input of the leader one of the step, and return its slot."""
        return self._writer.claim(self._layout.operand(self._group, port), self._draft)

    def claim_outputs(self) -> tuple[str, ...]:
        """Make all outputs of the group those of the step, and return their slots."""
        return tuple(self._write(self._layout.held[value]) for value in self._group.outputs)

    def nested(self, region: Graph) -> Plan:
        """Return the plan of a region. What it captures become inputs of the step."""
        for name in self._layout.frames[region].captured:
            self._writer.claim(name, self._draft)
        return self._writer.nested(region)

    def failing(self, guard: Guard, outputs: Sequence[np.ndarray]) -> Plan:
        """Return a nested plan whose guard never holds, with constants for the outputs that it never gives."""
        slots = (Slot(TensorType.of(array).with_shape(array.shape), array) for array in outputs)
        names = tuple(self._slots.add("nothing", slot) for slot in slots)
        return Plan(steps=(), outputs=names, slots={name: self._slots[name] for name in names}, guards=(guard,))

    @property
    def claimed(self) -> tuple[str, ...]:
        """The slots that the step reads so far."""
        return tuple(self._draft.inputs)

    def finish(self, make: Callable[..., Step] | None = None, **fields: Any) -> None:
        """End the step: as a native one, or as what `make` builds of these further fields."""
        if make is not None:
            self._writer.steps.append(self._draft.step(make, **fields))
            self._draft.outputs = []
            return
        for name in self._layout.viewed.get(self._group, ()):
            self._writer.claim(name, self._draft)
        if self._group in self._layout.viewed:
            self.claim_outputs()
        self._writer.add(self._draft)

    def _add(self, kind: str, slot: Slot) -> str:
        return self._writer.own(self._slots.add(f"{self._draft.name}/{kind}", slot))

    def _read(self, name: str) -> Tensor:
        return self._slots.tensor(self._writer.claim(name, self._draft))

    def _write(self, name: str) -> str:
        if name not in self._draft.outputs:
            self._draft.outputs.append(self._writer.own(name))
        return name
