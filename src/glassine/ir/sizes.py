"""The functions with which a type rule states conditions on sizes.

A rule demands (`agree`, `require_at_most`) or assumes (`assume_equal`). What can be decided now is; the rest
becomes a guard on the node, which the runtime checks before native code relies on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from glassine import dims
from glassine.dims import Atom, Dim, Shape, Symbol
from glassine.dtypes import DType, TensorType
from glassine.errors import ShapeError
from glassine.guards import Guard

if TYPE_CHECKING:
    from glassine.ir.graph import Node


@dataclass
class Facts:
    """What inference may take for granted in a graph and its regions."""

    optimistic: bool = False
    """Whether rules may assume the common case. Only a compiled plan, which checks its assumptions, may."""
    equal: dict[Atom, Dim] = field(default_factory=dict)
    """Atoms that guards have shown to equal simpler sizes."""
    answers: dict[Hashable, tuple[list[Any], list[Guard]]] = field(default_factory=dict, repr=False, compare=False)
    """The types and guards that rules have given, by question: a model repeats its layers, and inference its rounds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Facts, (self.optimistic, self.equal)


@dataclass
class Scope:
    """The inference of one node, while its type rule runs."""

    node: Node
    facts: Facts
    guards: list[Guard] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)
    saw_node: bool = False
    """Whether the rule asked for the node, so that its answer may not hold for another with the same inputs."""


scope: ContextVar[Scope] = ContextVar("scope")
_serial = itertools.count()


def current_node() -> Node:
    """Return the node whose type rule is running."""
    active = scope.get()
    active.saw_node = True
    return active.node


def fresh() -> Dim:
    """Return a size that depends on data. It must be a whole axis of an output, from which the runtime reads it.

    Inferring a node again gives it the same symbols, so that the types downstream stay true.
    """
    active = scope.get()
    earlier = active.node.symbols[len(active.symbols) :]
    active.symbols.append(earlier[0] if earlier else Symbol("?", f"{next(_serial):09}"))
    return active.symbols[-1].dim


def require_equal(a: Dim, b: Dim, problem: str, *shown: Dim) -> None:
    """Demand `a == b`. `problem` has a {} for each of `shown`, by default `a` and `b`."""
    if a != b:
        _require(Guard(a, "==", b, problem, shown or (a, b)))


def require_at_most(a: Dim, b: Dim, problem: str, *shown: Dim) -> None:
    """Demand `a <= b`. `problem` has a {} for each of `shown`, by default `a` and `b`."""
    if not dims.is_at_most(a, b):
        _require(Guard(a, "<=", b, problem, shown or (a, b)))


def assume_equal(a: Dim, b: Dim) -> bool:
    """Assume `a == b`, and say whether the rule may rely on it. If not, it must cover the other case as well."""
    return a == b or _assume(Guard(a, "==", b, assumed=True))


def assume_at_most(a: Dim, b: Dim) -> bool:
    """Assume `a <= b`, and say whether the rule may rely on it."""
    return dims.is_at_most(a, b) or _assume(Guard(a, "<=", b, assumed=True))


def agree(sizes: Iterable[Dim], what: str = "sizes") -> Dim:
    """Demand that `sizes` be equal, and return the simplest of them."""
    first, *others = sizes
    for other in others:
        require_equal(first, other, f"{what} differ ({{}} and {{}})")
    return min(first, *others, key=complexity) if others else first


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    """Return the shape that `shapes` broadcast to, as in NumPy."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_pair(result[axis], size, axis)
    return tuple(result)


def broadcast_to(shape: Sequence[Dim], target: Sequence[Dim], what: str = "an input") -> None:
    """Demand that `shape` broadcasts to `target` without enlarging it."""
    if len(shape) > len(target):
        raise ShapeError(f"{what} has {len(shape)} axes, more than the {len(target)} that it must broadcast to")
    for size, wanted in zip(reversed(shape), reversed(target)):
        if size != 1 and (_is_usually_one(size) or not assume_equal(size, wanted)):
            problem = f"{what} has size {{}} where 1 or {{}} is needed"
            require_equal(dims.if_zero(size - 1, 0, size - wanted), 0, problem, size, wanted)


def normalize_axis(axis: Any, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Iterable[Any], rank: int) -> tuple[int, ...]:
    """Return `axes` counted from the front; none may repeat."""
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ShapeError(f"axes {list(result)} name one axis twice")
    return result


def common_dtype(types: Iterable[TensorType | None]) -> DType:
    """Return the one dtype of `types`, passing over those left out."""
    found = list(dict.fromkeys(t.dtype for t in types if t is not None))
    if len(found) != 1:
        raise ShapeError(f"its inputs must have one element type, not {' and '.join(map(str, found)) or 'none'}")
    return found[0]


def common_rank(types: Iterable[TensorType]) -> int:
    """Return the one rank of `types`."""
    found = list(dict.fromkeys(t.rank for t in types))
    if len(found) != 1:
        raise ShapeError(f"its inputs must have one rank, not {' and '.join(map(str, found)) or 'none'}")
    return found[0]


def complexity(dim: Dim) -> int:
    """Rank equal sizes by how much the compiler can do with them: numbers first, then symbols."""
    if not isinstance(dim, dims.Expr):
        return 0
    atoms = [atom for product, _ in dim.terms for atom in product]
    return len(dim.terms) + sum(2 * len(atom.symbols) + 3 * isinstance(atom, dims.Apply) for atom in atoms)


def _broadcast_pair(a: Dim, b: Dim, axis: int) -> Dim:
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if _is_usually_one(a) == _is_usually_one(b) and assume_equal(a, b):
        return min(a, b, key=complexity)
    clash = dims.if_zero(a - 1, 0, dims.if_zero(b - 1, 0, a - b))
    require_equal(clash, 0, f"sizes {{}} and {{}} do not broadcast on axis {axis}", a, b)
    return dims.stretch(a, b)


def _is_usually_one(size: Dim) -> bool:
    """Say whether `size` stays 1 as the inputs grow, like `min(1, n)`: it is there to be stretched."""
    return dims.estimate(size, 1 << 16) == dims.estimate(size, 1 << 20) == 1


def _is_hopeless(guard: Guard) -> bool:
    low, high = dims.bounds(guard.violation)
    return low > 0 or high < 0


def _require(guard: Guard) -> None:
    if _is_hopeless(guard):
        raise ShapeError(guard.problem.format(*guard.shown))
    scope.get().guards.append(guard)


def _assume(guard: Guard) -> bool:
    active = scope.get()
    if not active.facts.optimistic or _is_hopeless(guard):
        return False
    active.guards.append(guard)
    return True
