"""A plan: steps that read and write named slots. It is plain data; an executor runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import Type
from glassine.guards import Guard
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.origin import Origin
from glassine.runtime.decision import Decision

if TYPE_CHECKING:
    from glassine.ir import Op

ROOM = Symbol("room", "of caches")
"""For how many positions the buffers of a plan's key-value caches have room. It is 0, so that they are dense, unless
the caller lends roomier ones."""


def with_room(length: Dim) -> Dim:
    """Return how many positions the buffer of a cache of this length has."""
    return dims.maximum(ROOM.dim, length)


@dataclass(frozen=True, eq=False)
class Slot:
    """A place for one value.

    A slot is a `constant`, a `view` of another slot's bytes, or storage of its own. Storage that native steps write is
    dense, lies in an arena, and is reused once no later step reads it or a view of it. Storage that the caller or a
    Python step fills holds whatever object they gave.
    """

    type: Type | None = None
    constant: np.ndarray | None = None
    view: Tensor | None = None
    """Its `base` names a slot that is not itself a view."""
    origins: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The values of the user's model that it holds, each with the transposition that restores it, if any."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One unit of work, as observers see it. An input or output that is `None` is left out."""

    name: str
    inputs: tuple[str | None, ...] = ()
    outputs: tuple[str | None, ...] = ()
    origins: tuple[Origin, ...] = ()
    """The nodes of the user's model whose work it does."""
    after: tuple[Step, ...] = ()
    """Earlier steps of the same plan that it waits for although no value flows."""
    operator: str = ""
    """The operator whose kernel it runs, after all rewrites. Elementwise ones may be fused into it."""
    detail: str = ""
    """Which kernel it got, in words."""
    decision: Decision | None = None
    """The same as data, with the candidates that lost. A step that was written by hand has none."""
    flops: Dim = 0
    """Its arithmetic, as a size."""

    @property
    def kind(self) -> str:
        """What runs it: "jit", "onednn", "numpy", "if" or "loop"."""
        raise NotImplementedError

    @property
    def regions(self) -> tuple[Plan, ...]:
        """The plans nested in it."""
        return ()

    def __str__(self) -> str:
        """Name the step in the user's terms, as errors do."""
        return str(self.origins[0]) if self.origins else f'step "{self.name}"'


@dataclass(frozen=True, eq=False, kw_only=True)
class NativeStep(Step):
    """Launches, one after another. They touch only the storage behind `inputs`, `outputs` and `temporaries`.

    Several steps may each write a view of one storage slot, which lives from the first of them.
    """

    launches: tuple[Launch, ...]
    temporaries: tuple[str, ...] = ()
    in_place: tuple[tuple[str, str], ...] = ()
    """Pairs of an input's and an output's storage, equal in bytes, that may be one if the input dies here.

    A cache that is an input of the plan is paired with the output that extends it. The caller may make those one.
    """
    binds: Mapping[Symbol, Tensor] = field(default_factory=dict)
    """Sizes that the launches work out, each left in an i64 scalar."""
    updates: tuple[str, ...] = ()
    """Inputs of the plan that it writes in place, as a cache that the caller lends for that."""
    engine: str = "jit"

    @property
    def kind(self) -> str:
        return self.engine


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonStep(Step):
    """A function from a list of inputs to a list of outputs.

    A size of an output's type that is a symbol not yet known is read off the result; every other size is checked.
    """

    function: Callable[[list[Any]], list[Any]]

    @property
    def kind(self) -> str:
        return "numpy"


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorStep(Step):
    """A registered operator, run by its CPU kernel. Its schema is checked when an executor is built."""

    op: Op | str
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "numpy"

    def __str__(self) -> str:
        return f'{self.op} "{self.name}"'


@dataclass(frozen=True, eq=False, kw_only=True)
class IfStep(Step):
    """Run one of two plans, by the boolean in `inputs[0]`, and assign its outputs to this step's.

    Nested plans read outer slots directly; those are listed in `inputs` too. To *assign* is to copy a dense tensor of
    known rank, binding each size of the destination that is a symbol not otherwise known.
    """

    then: Plan
    otherwise: Plan

    @property
    def kind(self) -> str:
        return "if"

    @property
    def regions(self) -> tuple[Plan, ...]:
        return self.then, self.otherwise


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopStep(Step):
    """ONNX's Loop over dense tensors of known rank.

    `inputs` are the trip count and the condition (each may be `None`), the `carried` values, then the outer slots that
    the body reads. The body's inputs are the iteration, the condition and the carried values; its outputs are the
    condition, the carried values and the values to stack. `outputs` are the last carried values, then the stacks.
    """

    body: Plan
    carried: int

    @property
    def kind(self) -> str:
        return "loop"

    @property
    def regions(self) -> tuple[Plan, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Steps in an order that is right when run one by one.

    Slot names are unique across a plan and those nested in it. A name that no `slots` lists is a slot of unknown type.
    """

    steps: tuple[Step, ...]
    inputs: tuple[str, ...] = ()
    """Slots that the caller fills. A size that is a symbol is read off the first input that has it."""
    outputs: tuple[str, ...] = ()
    slots: Mapping[str, Slot] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    """Each is checked as soon as its symbols are known, before any size that may rest on it is used."""
    executor: str = "serial"
    views: tuple[Origin, ...] = ()
    """The nodes of the user's model that only change how memory is read, and that no step has among its origins."""

    def walk(self) -> Iterator[Step]:
        """Yield every step, those of nested plans included."""
        for step in self.steps:
            yield step
            for region in step.regions:
                yield from region.walk()
