"""Conditions on symbolic sizes that must be checked before a run relies on them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import TensorType, Type


@dataclass(frozen=True)
class Guard:
    """The condition `left == right`, or `left <= right`, and what to say if it fails.

    A guard that is only `assumed` is the compiler's assumption, such as that two symbols which broadcast are equal.
    Its failure is no error: the run moves to a plan that assumes nothing.
    """

    left: Dim
    relation: str  # "==" or "<="
    right: Dim
    problem: str = ""  # with a {} for each of `shown`
    shown: Shape = ()
    assumed: bool = False
    where: str = ""
    operands: tuple[tuple[str, Type | None], ...] = ()

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}" + (f" at {self.where}" if self.where else "")

    @property
    def violation(self) -> Dim:
        """A size that is zero exactly when the condition holds."""
        excess = self.left - self.right
        return excess if self.relation == "==" else dims.maximum(excess, 0)

    @property
    def always_holds(self) -> bool:
        """Whether the condition is known to hold for every input, so that no run need check it."""
        return self.left == self.right if self.relation == "==" else dims.is_at_most(self.left, self.right)

    @property
    def symbols(self) -> tuple[dims.Symbol, ...]:
        """The symbols that the condition depends on."""
        return dims.symbols_of(self.left, self.right)

    def substitute(self, known: Mapping[Any, Dim]) -> Guard:
        """Return this guard with each atom in `known` replaced."""
        left, right, *shown = (dims.substitute(size, known) for size in (self.left, self.right, *self.shown))
        return replace(self, left=left, right=right, shown=tuple(shown))

    def explain(self, known: Mapping[Any, Dim]) -> str:
        """Describe the failure, given the values of the symbols."""
        problem = self.problem.format(*(dims.substitute(dim, known) for dim in self.shown))
        operands = [(name, t.substitute(known) if isinstance(t, TensorType) else t) for name, t in self.operands]
        return describe_problem(self.where, problem, operands)


def describe_problem(where: str, problem: str, operands: list[tuple[str, Type | None]]) -> str:
    """Lay out a node's problem above a table of its operands."""
    shown = operands[:12]
    width = max((len(name) for name, _ in shown), default=0)
    return "\n".join([f"{where}: {problem}", *(f"  {name:{width}}  {found}" for name, found in shown)])
