"""The kernel language: Python that is traced into vector code for this CPU. It knows nothing of graphs."""

from glassine.jit.control import Lanes, Variable, accumulator, branch, cases, lanes, loop, parallel, variable, when
from glassine.jit.launch import Kernel, kernel, target
from glassine.jit.math import ceil, erf, exp, floor, log, rint, rsqrt, sigmoid, sqrt, tanh
from glassine.jit.numbers import Number, at_least, at_most, clamp, maximum, minimum, number, select, vector
from glassine.jit.system import fail_if
from glassine.jit.tensor import In, Out, Tensor, scratch

__all__ = [
    "In", "Kernel", "Lanes", "Number", "Out", "Tensor", "Variable", "accumulator", "at_least", "at_most", "branch",
    "cases", "ceil", "clamp", "erf", "exp", "fail_if", "floor", "kernel", "lanes", "log", "loop", "maximum", "minimum",
    "number", "parallel", "rint", "rsqrt", "scratch", "select", "sigmoid", "sqrt", "tanh", "target", "variable",
    "vector", "when",
]  # fmt: skip
