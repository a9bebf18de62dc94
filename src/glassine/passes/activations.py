"""Recognise Gelu and HardSwish, however an exporter grouped their products and sums.

Each is `x * (a + b * gate(p(x)))` for a polynomial `p`. Multiplying out what surrounds the gate, and what feeds it,
gives one form for all the spellings.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from glassine.ir import Node, Value
from glassine.ops import Add, Clip, Div, Erf, Gelu, HardSigmoid, HardSwish, Mul, Pow, Sub, Tanh
from glassine.passes.exactness import sensitive_reader
from glassine.passes.movement import same_shape
from glassine.rewrite import rule

_Polynomial: TypeAlias = dict[tuple[int, int], float]
"""The coefficient of each `x**i * gate**j`, by `(i, j)`."""

_ARITHMETIC = (Add, Sub, Mul, Div, Pow)
_GATES = (Erf, Tanh, Clip, HardSigmoid)
_DEPTH = 6
_TOLERANCE = {64: 1e-7, 32: 2e-5, 16: 8e-3}  # exporters write these constants with five digits or more
_TANH_SLOPE = math.sqrt(2 / math.pi)


@rule(Mul, Div, Add, reach=2 * _DEPTH)
def fuse_activation(node: Node) -> Value | str | None:
    """x·Φ(x) is Gelu, with Φ spelled by erf or by tanh, and x·clip(x + 3, 0, 6) / 6 is HardSwish."""
    leaves = _leaves(node, 3)
    gate = next((leaf for leaf in leaves if leaf.producer.op in _GATES and leaf.has_one_use), None)
    if len(leaves) != 2 or gate is None or (argument := gate.producer.inputs[0]) is None:
        return None
    x = leaves[leaves[0] is gate]
    if not same_shape(x, node.output) or not x.dtype.is_float or x.dtype.bits not in _TOLERANCE:
        return None
    outer, inner = _expand(node.output, x, gate, _DEPTH), _expand(argument, x, gate, _DEPTH)
    if outer is None or inner is None:
        return None
    if reader := sensitive_reader(node.output, poles=False):
        return f"one operator would round differently on the way to {reader}"

    def equals(found: _Polynomial, wanted: _Polynomial) -> bool:
        tolerance = _TOLERANCE[x.dtype.bits]
        return found.keys() == wanted.keys() and all(
            math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in found
        )

    kind = gate.producer.op
    if kind in (Erf, Tanh):
        wanted = {(1, 0): math.sqrt(0.5)} if kind is Erf else {(1, 0): _TANH_SLOPE, (3, 0): 0.044715 * _TANH_SLOPE}
        if equals(outer, {(1, 0): 0.5, (1, 1): 0.5}) and equals(inner, wanted):
            return Gelu(x, approximate="none" if kind is Erf else "tanh")
        return "its constants are not those of Gelu"
    if kind is HardSigmoid:
        alpha, beta = (gate.producer.attributes[name] for name in ("alpha", "beta"))
        low, high, inner = 0.0, 1.0, _add(_multiply(inner, {(0, 0): alpha}), {(0, 0): beta})
    else:
        low, high = (_number(bound) for bound in (*gate.producer.inputs[1:], None, None)[:2])  # type: ignore[assignment]
    if low == 0 and high and high > 0 and equals(outer, {(1, 1): 1 / high}):
        return HardSwish(x) if equals(inner, {(1, 0): high / 6, (0, 0): high / 2}) else None
    return "its constants are not those of HardSwish"


def _number(value: Value | None) -> float | None:
    array = value and value.constant
    return float(array.item()) if array is not None and array.size == 1 else None


def _is_inner(value: Value) -> bool:
    """Say whether `value` is arithmetic that only one node reads, and so dies with that node."""
    is_private = len(value.uses) <= 2 and not value.exports and len(value.consumers) == 1
    return value.producer.op in _ARITHMETIC and is_private


def _leaves(node: Node, depth: int) -> list[Value]:
    """List the values, scalars aside, that the arithmetic ending in `node` starts from."""
    found: list[Value] = []
    for value in filter(None, node.inputs):
        if depth and value.producer.op in _ARITHMETIC and _is_inner(value):
            found += _leaves(value.producer, depth - 1)
        elif (array := value.constant) is None or array.size != 1:
            found.append(value)
    return list(dict.fromkeys(found))


def _expand(value: Value | None, x: Value, gate: Value, depth: int) -> _Polynomial | None:
    if value is x or value is gate:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := _number(value)) is not None:
        return {(0, 0): number}
    if value is None or not depth or value.producer.op not in _ARITHMETIC:
        return None
    op, (left, right) = value.producer.op, value.producer.inputs
    a, b, number = _expand(left, x, gate, depth - 1), _expand(right, x, gate, depth - 1), _number(right)
    if a is None or b is None:
        return None
    if op is Pow:
        return _multiply(a, a) if number == 2 else _multiply(a, _multiply(a, a)) if number == 3 else None
    if op is Div:
        return _multiply(a, {(0, 0): 1 / number}) if number else None
    return _multiply(a, b) if op is Mul else _add(a, b if op is Add else _multiply(b, {(0, 0): -1.0}))


def _add(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return {powers: a.get(powers, 0.0) + b.get(powers, 0.0) for powers in a | b}


def _multiply(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    result: _Polynomial = {}
    for (i, j), factor in a.items():
        result = _add(result, {(i + k, j + m): factor * other for (k, m), other in b.items()})
    return result
