"""Which operators have native code. A lowering turns one node into launches; the first that accepts a node gets it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from glassine.dims import MAX_SIZE
from glassine.dtypes import f32
from glassine.ir import Node, Op, Value
from glassine.jit.numbers import is_native
from glassine.kernels.elementwise import is_movable

if TYPE_CHECKING:
    from glassine.lower.builder import Builder

Obstacle: TypeAlias = Callable[[Node], "str | None"]
"""Says why a lowering cannot take a node, or `None` if it can."""

F = TypeVar("F", bound=Callable[[Node, "Builder"], None])


@dataclass(frozen=True)
class Lowering:
    """One way to run an operator natively."""

    emit: Callable[[Node, Builder], None]
    obstacles: tuple[Obstacle, ...]
    fuses: bool
    """It writes its one output through `Builder.destination`, so the elementwise nodes after it can join its step."""
    backends: tuple[str, ...]
    gaps: bool = False
    """It can write a view with gaps, such as its part of a concatenation."""


_table: dict[Op | type, list[Lowering]] = {}


def lowering(
    *ops: Op | type,
    unless: tuple[Obstacle, ...] = (),
    fuses: bool = False,
    backends: tuple[str, ...] = (),
    gaps: bool = False,
) -> Callable[[F], F]:
    """Register a lowering, for all backends unless some are named. It is asked only about tensors of known rank.

    A class stands for every operator whose CPU kernel is of that class.
    """

    def register(emit: F) -> F:
        for op in ops:
            _table.setdefault(op, []).append(Lowering(emit, unless, fuses, backends, gaps))
        return emit

    return register


def has_lowering(op: Op) -> bool:
    """Say whether any node of `op` can run natively."""
    return op in _table


def choose(node: Node, backend: str) -> Lowering | str:
    """Return the lowering for `node`, or the reason why it has none."""
    reason = f"{node.op} has no native kernel"
    if not all(value.has_shape for value in operands(node)):
        return "an operand is not a tensor of known rank"
    if any(math.prod(n for n in value.shape if isinstance(n, int) and n) > MAX_SIZE for value in operands(node)):
        return "an operand has more elements than kernels count"
    candidates = _table.get(node.op) or _table.get(type(node.op.kernels.get("cpu")), [])
    for candidate in sorted(candidates, key=lambda candidate: candidate.backends != (backend,)):
        if not candidate.backends or backend in candidate.backends:
            found = next(filter(None, (obstacle(node) for obstacle in candidate.obstacles)), None)
            if found is None:
                return candidate
            reason = found
    return reason


def operands(node: Node) -> list[Value]:
    """Return the inputs and outputs of `node`."""
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def not_f32(node: Node) -> str | None:
    """An obstacle: the first input is not float32."""
    return None if node.inputs[0].dtype is f32 else f"its kernel is for f32, not {node.inputs[0].dtype}"  # type: ignore[union-attr]


def not_computable(node: Node) -> str | None:
    """An obstacle: kernels cannot compute with an operand's dtype."""
    return next((f"kernels do not compute in {x.dtype}" for x in operands(node) if not is_native(x.dtype)), None)


def not_movable(node: Node) -> str | None:
    """An obstacle: kernels cannot even copy an operand's dtype."""
    return next((f"kernels do not handle {x.dtype}" for x in operands(node) if not is_movable(x.dtype)), None)


def data_dependent(node: Node) -> str | None:
    """An obstacle: the size of an output depends on data."""
    return "the size of its result depends on data" if node.symbols else None


def extra_outputs(node: Node) -> str | None:
    """An obstacle: an output other than the first is used."""
    return "its further outputs are used" if any(value.is_used for value in node.outputs[1:]) else None
