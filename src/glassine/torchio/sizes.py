"""PyTorch's symbolic sizes, which are SymPy expressions, as values of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch

from glassine import dims, ops
from glassine.dtypes import f64, i64
from glassine.errors import UnsupportedError
from glassine.ir import Graph, Value
from glassine.torchio.aten.elementwise import floor_divide
from glassine.torchio.aten.table import cast

_FOLDS: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.Add,
    "Mul": ops.Mul,
    "Max": ops.Max,
    "Min": ops.Min,
    "Mod": ops.Mod,
    "PythonMod": ops.Mod,
    "FloorDiv": floor_divide,
    "CleanDiv": ops.Div,
}
_IN_DOUBLES: dict[str, Callable[..., Value]] = {
    "ToFloat": lambda x: x,
    "IntTrueDiv": ops.Div,
    "FloatTrueDiv": ops.Div,
    "FloatPow": ops.Pow,
    "Pow": ops.Pow,
    "OpaqueUnaryFn_sqrt": ops.Sqrt,
    "TruncToInt": lambda x: cast(x, i64),
    "FloorToInt": lambda x: cast(ops.Floor(x), i64),
    "CeilToInt": lambda x: cast(ops.Ceil(x), i64),
}


def expression(size: int | torch.SymInt) -> sympy.Expr:
    """Return a size as a formula, without making PyTorch specialise on it."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else sympy.Integer(size)


class Sizes:
    """The sizes that a graph can work out. `missing` supplies a symbol that is the size of no known axis."""

    def __init__(self, graph: Graph, missing: Callable[[sympy.Symbol], Value]) -> None:
        self._graph, self._missing = graph, missing
        self._axes: dict[sympy.Expr, tuple[Value, int]] = {}
        self._values: dict[sympy.Expr, Value] = {}

    def declare(self, size: int | torch.SymInt, name: str) -> dims.Dim:
        """Return the size for an axis of an input. One that is new becomes the symbol `name`."""
        formula = expression(size)
        if formula.is_Integer:
            return int(formula)
        if formula in self._axes:
            value, axis = self._axes[formula]
            if dims.as_symbol(value.shape[axis]) and value.producer.op.name == "Input":
                return value.shape[axis]
        return dims.symbol(name)

    def learn(self, value: Value, example: torch.Tensor) -> None:
        """Note that `value` has the shape of `example`."""
        for axis, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt):
                self._axes.setdefault(expression(size), (value, axis))

    def evaluate(self, size: int | torch.SymInt) -> Any:
        """Return a size as an `int`, or as a value of rank 0: int64, or float64 for a ratio of sizes or the like."""
        formula = expression(size)
        return int(formula) if formula.is_Integer else self._value(formula)

    def _value(self, formula: sympy.Expr) -> Value:
        if formula not in self._values:
            self._values[formula] = self._build(formula)
        return self._values[formula]

    def _build(self, formula: sympy.Expr) -> Value:
        if formula.is_Number:
            return self._graph.add_constant(np.int64(int(formula)) if formula.is_Integer else np.float64(formula))
        if formula in self._axes:
            value, axis = self._axes[formula]
            return ops.Gather(ops.Shape(value), axis)
        if formula.is_Symbol:
            return self._missing(formula)
        kind = type(formula).__name__
        if kind in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
            return functools.reduce(ops.Mul, [self._value(formula.args[0])] * int(formula.args[1]))
        if kind not in _FOLDS and kind not in _IN_DOUBLES:
            raise UnsupportedError(f"it needs the size {formula}")
        operands = list(map(self._value, formula.args))
        if kind in _IN_DOUBLES or any(operand.dtype is f64 for operand in operands):
            operands = [cast(operand, f64) for operand in operands]
        return _IN_DOUBLES[kind](*operands) if kind in _IN_DOUBLES else functools.reduce(_FOLDS[kind], operands)
