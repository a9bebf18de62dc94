"""The sizes for which a program was exported. For others its graph may be wrong, so they become guards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from glassine import dims, ops
from glassine.errors import UnsupportedError
from glassine.guards import Guard
from glassine.ir import Value
from glassine.torchio.sizes import expression


class Ranges:
    """The symbols of a program's inputs. The size of an axis is `factor * symbol + offset`."""

    def __init__(self, constraints: Mapping[sympy.Expr, Any]) -> None:
        self._constraints = constraints
        self._first: dict[sympy.Symbol, tuple[Value, int, int, int]] = {}

    def guards(self, declared: Value, example: torch.Tensor) -> Iterator[Guard]:
        """Yield the conditions on the shape of an input."""
        for axis, (size, formula) in enumerate(zip(declared.shape, map(expression, example.shape))):
            conditions: list[tuple[dims.Dim, str, dims.Dim, str]] = []
            if (allowed := self._constraints.get(formula)) is not None:
                if allowed.lower > 2:  # tracing takes every size to be 2 or more, and lets 0 and 1 pass
                    conditions.append((int(allowed.lower), "<=", size, f"at least {allowed.lower}"))
                if allowed.upper.is_Integer:
                    conditions.append((size, "<=", int(allowed.upper), f"at most {allowed.upper}"))
            if (line := _line(formula)) is not None:
                symbol, factor, offset = line
                value, its_axis, its_factor, its_offset = self._first.setdefault(
                    symbol, (declared, axis, factor, offset)
                )
                wanted = (value.shape[its_axis] - its_offset) // its_factor * factor + offset
                conditions.append((size, "==", wanted, "{}"))
            for left, relation, right, text in conditions:
                problem = f"axis {axis} has the size {{}}, where the program was exported for {text}"
                guard = Guard(left, relation, right, problem, (size, right), where=f'input "{declared.name}"')
                if not guard.always_holds:
                    yield guard

    def value_of(self, symbol: sympy.Symbol) -> Value:
        """Return a symbol that no axis has as its size, from one that has a multiple of it."""
        if symbol not in self._first:
            raise UnsupportedError(f"it needs the number {symbol}, which is not the size of an axis")
        value, axis, factor, offset = self._first[symbol]
        return (ops.Gather(ops.Shape(value), axis) - offset) / factor


def _line(formula: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """Return the symbol, the factor and the offset, if `formula` has that form."""
    offset, term = formula.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    return (symbol, int(factor), int(offset)) if symbol.is_Symbol else None
