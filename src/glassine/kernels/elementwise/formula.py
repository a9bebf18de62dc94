"""Fused elementwise arithmetic, as a kernel's output.

A kernel stores its results in a `Destination` as it would in a tensor. The destination passes each one through a
formula on its way to memory, so bias, activation and residual cost no pass of their own and no kernel knows of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassine.dims import Shape
from glassine.dtypes import DType
from glassine.jit import Number, Tensor, number
from glassine.jit.numbers import rounded
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise.functions import CYCLES, FUNCTIONS


@dataclass(frozen=True)
class Stored:
    """A term: what the kernel stored."""


@dataclass(frozen=True)
class Load:
    """A term: the matching element of an operand."""

    operand: int


@dataclass(frozen=True)
class Literal:
    """A term: a number."""

    value: float
    dtype: DType


@dataclass(frozen=True)
class Call:
    """A term: one of the `FUNCTIONS` of earlier terms."""

    function: str
    arguments: tuple[int | None, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    contracts: bool = False
    """It is a product of floats that a sum or a difference may take in unrounded. Every other term is rounded."""


Term = Stored | Load | Literal | Call


@dataclass(frozen=True)
class Destination:
    """A tensor `y` that receives the last of `terms`. The operands have its shape and follow it through views."""

    y: Tensor
    operands: tuple[Tensor, ...] = ()
    terms: tuple[Term, ...] = (Stored(),)

    @property
    def shape(self) -> Shape:
        """The shape of `y`."""
        return self.y.shape

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """`y`, then the operands."""
        return self.y, *self.operands

    @property
    def is_plain(self) -> bool:
        """Whether values reach `y` unchanged."""
        return self.terms == (Stored(),)

    @property
    def cycles(self) -> int:
        """The rough cost of one vector."""
        return 1 + sum(CYCLES.get(term.function, 1) if isinstance(term, Call) else 0 for term in self.terms)

    def over(self, tensors: Sequence[Tensor]) -> Destination:
        """Return the same formula over other views of `tensors`."""
        return Destination(tensors[0], tuple(tensors[1:]), self.terms)

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Destination:
        """Take one view of `y` and of every operand."""
        return self.over([view(tensor) for tensor in self.tensors])

    def transposed(self, *axes: int) -> Destination:
        """Reorder the axes."""
        return self.viewed(lambda tensor: tensor.transposed(*axes))

    def sliced(self, axis: int, start: Any, count: Any) -> Destination:
        """Take `count` positions along `axis`."""
        return self.viewed(lambda tensor: tensor.sliced(axis, start, count))

    def unsqueezed(self, axis: int) -> Destination:
        """Insert an axis of size 1."""
        return self.viewed(lambda tensor: tensor.unsqueezed(axis))

    def coalesced(self, keep: int = 0) -> Destination:
        """Merge the axes before the last `keep` as far as all the tensors allow."""
        return self.over(coalesce(self.tensors, keep))

    def after(self, function: str, operand: Tensor) -> Destination:
        """Return the destination that first combines what is stored with `operand`, as a bias is added."""
        first: list[Term] = [Stored(), Load(len(self.operands)), Call(function, (0, 1), (), function == "Mul")]
        places: list[int] = []
        for term in self.terms:
            if isinstance(term, Call):
                moved = tuple(None if index is None else places[index] for index in term.arguments)
                term = replace(term, arguments=moved)
            places.append(2 if isinstance(term, Stored) else len(first))
            first += [] if isinstance(term, Stored) else [term]
        return Destination(self.y, (*self.operands, operand.expanded(self.shape)), tuple(first))

    def __getitem__(self, index: Any) -> Destination:
        return self.viewed(lambda tensor: tensor[index])

    def __setitem__(self, index: Any, stored: Number | None) -> None:
        values: list[Any] = []
        factors: dict[int | None, list[Any]] = {}
        for term in self.terms:
            match term:
                case Stored():
                    values.append(stored if stored is None or self.is_plain else rounded(stored))
                case Load(operand):
                    values.append(self.operands[operand][index])
                case Literal(value, dtype):
                    values.append(number(value, dtype))
                case Call(function, arguments, attributes, contracts):
                    given = [None if argument is None else values[argument] for argument in arguments]
                    if contracts:
                        factors[len(values)] = given
                    if function in ("Add", "Sub") and not factors.keys().isdisjoint(arguments):
                        values.append(_multiply_add(function, given, [factors.get(each) for each in arguments]))
                    else:
                        values.append(rounded(FUNCTIONS[function](*given, **dict(attributes))))
        self.y[index] = values[-1]


def _multiply_add(function: str, terms: list[Any], factors: list[Any]) -> Number:
    """Add or subtract two terms, of which one has factors. LLVM would choose by the place, and a tail might differ."""
    if factors[0]:
        (a, b), c = factors[0], terms[1] if function == "Add" else -terms[1]
    else:
        (a, b), c = factors[1], terms[0]
        a = a if function == "Add" else -a
    return a.intrinsic("fmuladd", b, c)
