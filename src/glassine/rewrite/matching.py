"""Compare a pattern with a node. A pattern is a node of any graph, whose inputs are wildcards."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from glassine.errors import PassError
from glassine.ir import Constant, Input, Node, Op, Value, building

Bindings: TypeAlias = dict[Any, Any]
"""For each pattern node the node it matched, and for each wildcard its value, or the attribute that it captured."""

Number = Op("Number")
"""In a pattern: a constant with one element, close to the attribute `value`."""

# Exporters round constants such as sqrt(2/pi) to about five digits; narrow floats round them further.
_TOLERANCE = {64: 1e-5, 32: 1e-5, 16: 4e-3}

_Goals: TypeAlias = "tuple[Any, Any, Node | None, _Goals] | None"  # pattern, subject, the subject's reader, the rest


def match(pattern: Node | Value, node: Node | Value, *, match_control: bool = False) -> Bindings | None:
    """Return the bindings under which `pattern` matches `node`, or `None`. A value stands for its producer."""
    first, second = (end.producer if isinstance(end, Value) else end for end in (pattern, node))
    return next(matches(first, second, match_control=match_control), None)


def matches(
    pattern: Node,
    node: Node,
    *,
    match_control: bool = False,
    optional: Collection[Value] = (),
    failures: list[tuple[int, str]] | None = None,
) -> Iterator[Bindings]:
    """Yield the bindings for each way that `pattern` matches `node`. Nothing recurses.

    An `optional` wildcard also matches an input that is left out. `failures` collects, for each attempt that fails,
    how many nodes had matched and what stopped it.
    """
    choices: list[tuple[Iterator[_Goals], Bindings]] = [(iter([(pattern, node, None, None)]), {})]
    while choices:
        goals = next(choices[-1][0], None)
        if goals is None:
            choices.pop()
            continue
        bound = dict(choices[-1][1])
        while goals is not None:
            wanted, found, reader, goals = goals
            if isinstance(wanted, Value) and wanted.producer.op not in (Input, Number) and found is not None:
                if wanted.index == found.index:
                    goals = (wanted.producer, found.producer, reader, goals)
                    continue
                fits = False
            elif not isinstance(wanted, Node):
                fits = _match_leaf(wanted, found, reader, bound, optional)
            elif wanted in bound:
                fits = bound[wanted] is found
            elif wanted.op is Input:
                fits = bool(found.outputs) and _match_leaf(wanted.output, found.output, reader, bound, optional)
            elif fits := wanted.op is found.op and _match_node(wanted, found, bound, match_control):
                choices.append((_orders(wanted, found, goals, match_control), bound))
                break
            if not fits:
                if failures is not None:
                    failures.append((sum(isinstance(key, Node) for key in bound), _describe(wanted, found, reader)))
                break
        else:
            yield bound


def is_close(value: Value, number: float) -> bool:
    """Say whether `value` is a constant with one element that is `number`, up to the rounding of its dtype.

    Whole numbers must be exact: 1.000001 is no neutral element.
    """
    array = value.constant
    if array is None or array.size != 1 or value.dtype.kind in ("string", "complex"):
        return False
    if not value.dtype.is_float or float(number).is_integer():
        return bool(array.item() == number)
    return math.isclose(float(array.item()), number, rel_tol=_TOLERANCE.get(value.dtype.bits, 0.0))


def same_attribute(a: Any, b: Any) -> bool:
    """Say whether two attributes are equal. Regions are equal only if they are the same object."""
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        a, b = np.asarray(a), np.asarray(b)
        same_kind = a.dtype == b.dtype and a.shape == b.shape
        return same_kind and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_attribute, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return a == b or a == float(np.float32(b)) or b == float(np.float32(a))  # files hold 32 bits
    return bool(a == b)


class _PatternBuilder:
    """Records operator calls as nodes that are in no graph and have only the attributes stated."""

    def call(self, op: Op, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        count = attributes.get("outputs")
        count = count if isinstance(count, int) else max(op.schema.outputs[0] if op.schema else 1, 1)
        node = Node(op, map(self._operand, inputs), outputs=count)
        node.attributes = attributes
        return node.output if count == 1 else node.outputs

    def _operand(self, given: Any) -> Value | None:
        if isinstance(given, Value | None):
            return given
        if isinstance(given, int | float):
            return Node(Number, (), {"value": given}).output
        return Node(Constant, (), {"value": np.asarray(given)}).output


def trace_pattern(function: Callable[..., Any]) -> tuple[Value, dict[str, Value]]:
    """Call `function` on one wildcard for each parameter; return the pattern it builds and the wildcards by name."""
    wildcards = {name: Node(Input, name=name).output for name in inspect.signature(function).parameters}
    with building(_PatternBuilder()):
        result = function(*wildcards.values())
    result = result[0] if isinstance(result, tuple) else result
    if not isinstance(result, Value) or result.producer.op is Input:
        raise PassError(f"a pattern must return the result of an operator, not {result!r}")
    return result, wildcards


def _match_leaf(
    wanted: Value | None, found: Value | None, reader: Node | None, bound: Bindings, optional: Collection[Value]
) -> bool:
    if wanted is None or (found is None and wanted not in optional):
        return wanted is found
    if wanted.producer.op is not Number:
        return bound.setdefault(wanted, found) is found
    assert found is not None and reader is not None
    if not is_close(found, wanted.producer.attributes["value"]):
        return False
    # One element in more axes than the other operands have is no scalar: it would add axes to the result.
    others = (value for value in reader.inputs if value is not None and value is not found)
    return not found.rank or any(value.has_shape and value.rank >= found.rank for value in others)


def _match_node(wanted: Node, found: Node, bound: Bindings, match_control: bool) -> bool:
    if any(value is not None for value in found.inputs[len(wanted.inputs) :]):
        return False
    if match_control and len(wanted.control_predecessors) != len(found.control_predecessors):
        return False
    for name, stated in wanted.attributes.items():
        actual = found.attributes.get(name)
        if not same_attribute(bound.setdefault(stated, actual) if isinstance(stated, Value) else stated, actual):
            return False
    bound[wanted] = found
    return True


def _orders(wanted: Node, found: Node, rest: _Goals, match_control: bool) -> Iterator[_Goals]:
    """Yield the goals for each pairing of the operands, and of the control predecessors, of two nodes."""
    count = len(wanted.inputs)
    operands = (*found.inputs, *[None] * count)[:count]
    swappable = wanted.op.has("commutative") and count > 1 and operands.count(operands[0]) < count
    for ordered in itertools.permutations(operands) if swappable else [operands]:
        for awaited in itertools.permutations(found.control_predecessors) if match_control else [()]:
            goals: _Goals = (None, None, None, rest)  # holds trivially, so that the goals are never empty
            for part, subject in [*zip(wanted.inputs, ordered), *zip(wanted.control_predecessors, awaited)][::-1]:
                goals = (part, subject, found, goals)
            yield goals


def _describe(wanted: Node | Value | None, found: Node | Value | None, reader: Node | None) -> str:
    where = f"{reader} reads" if reader else "it is"
    actual = found.producer if isinstance(found, Value) else found
    expected = wanted.producer if isinstance(wanted, Value) else wanted
    if expected is None or actual is None:
        return f"{where} {actual or 'nothing'} where the pattern has {expected or 'nothing'}"
    if expected.op is Number:
        assert isinstance(found, Value)
        shown = found.constant.item() if found.constant is not None and found.constant.size == 1 else actual
        return f"{where} {shown} where the pattern has the scalar {expected.attributes['value']:g}"
    if expected.op is Input:
        return f'{where} {actual} where the pattern has "{expected.name}", which stands for another value'
    if expected.op is not actual.op:
        return f"{where} {actual} where the pattern has {expected.op}"
    for name, stated in expected.attributes.items():
        if not isinstance(stated, Value) and not same_attribute(stated, actual.attributes.get(name)):
            return f"{actual} has {name}={actual.attributes.get(name)} where the pattern has {stated}"
    return f"{actual} differs from the pattern's {expected.op} in its ports, or is not the one matched before"
