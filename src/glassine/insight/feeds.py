"""Seeded inputs that a model accepts: sizes that pass its guards, and values that mean something to it.

The graph decides wherever it can: an index stays inside the table that it reads, and a scalar that is compared with a
constant equals it. Where the graph is silent, the names that exporters give to inputs and axes decide.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glassine import dims, ir
from glassine.dims import Symbol
from glassine.dtypes import MapType, OptionalType, SequenceType, TensorType, Type, boolean, string
from glassine.errors import GlassineError, InputError, MemoryLimitError, OptionError, did_you_mean
from glassine.guards import Guard
from glassine.ir import Graph, Node, Value
from glassine.ir.sizes import Facts
from glassine.runtime.resources import default_memory_limit

Shapes = Mapping[str, int | Sequence[int]]

_TOKENS, _PIXELS, _SAMPLES = 128, 224, 16000
_SEARCHED = 4096  # how far from its usual value a size is sought
_KEEPS_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_WORDS = ("light", "passes", "through", "thin", "paper")


def seeded_feed(
    graph: Graph, given: Mapping[str, Any] | None = None, shapes: Shapes | None = None, *, seed: int = 0
) -> dict[str, Any]:
    """Return `given`, completed with a seeded value for each input that lacks one and has no default.

    A key of `shapes` names an input, as in `{"image": (1, 3, 224, 224)}`, or a size, as in `{"batch": 8}`.
    """
    return _feed(inputs_of(graph), lambda known: _guards(_specialized(graph, known)), given, shapes, seed)


class Input(NamedTuple):
    """What a graph tells about the values that one of its inputs should get."""

    name: str
    type: Type | None
    has_default: bool
    setting: np.ndarray | None
    """Its value, if it is a single integer or boolean that picks a branch."""
    table_size: int | None
    """The length of the shortest axis that it indexes."""


def inputs_of(graph: Graph) -> list[Input]:
    """Describe the inputs of `graph`."""
    return [
        Input(x.name, x.type, _default(x) is not None, _setting(x), min(_table_sizes(x), default=None))
        for x in graph.inputs
    ]


Hints = tuple[list[tuple[Any, ...]], list[Guard]]


def hints_of(graph: Graph) -> Hints:
    """Return what `hinted_feed` needs in place of `graph`, as plain values that a built file can hold."""
    inputs = inputs_of(graph)
    settings = {x.name: x.setting for x in inputs if x.setting is not None and not x.has_default}
    guards = (Guard(x.left, x.relation, x.right, assumed=x.assumed) for x in _guards(_specialized(graph, settings)))
    return [tuple(x) for x in inputs], list(dict.fromkeys(guards))


def hinted_feed(
    hints: Hints, given: Mapping[str, Any] | None = None, shapes: Shapes | None = None, *, seed: int = 0
) -> dict[str, Any]:
    """Do `seeded_feed` without the graph."""
    return _feed([Input(*x) for x in hints[0]], lambda known: hints[1], given, shapes, seed)


def _feed(
    listed: Sequence[Input],
    guards_given: Callable[[Mapping[str, Any]], Iterable[Guard]],
    given: Mapping[str, Any] | None,
    shapes: Shapes | None,
    seed: int,
) -> dict[str, Any]:
    given, shapes = dict(given or {}), shapes or {}
    inputs = {x.name: x for x in listed}
    for name in given:
        if name not in inputs:
            raise InputError(f'the model has no input "{name}"; {_listing(name, list(inputs), "inputs")}')
    wanted = [x for x in listed if x.name not in given and (x.name in shapes or not x.has_default)]
    fixed, types = _fixed_sizes(inputs, given, shapes)
    settings = {x.name: x.setting for x in wanted if x.setting is not None}
    sizes = {symbol: size for x in wanted for symbol, size in _usual_sizes(types[x.name]).items()}
    sizes |= {symbol: size for symbol in sizes for other, size in fixed.items() if other.name == symbol.name} | fixed
    if free := [symbol for symbol in sizes if symbol not in fixed]:
        guards = list(guards_given(given | settings))
        _satisfy(guards, sizes, free)
        _satisfy([guard for guard in guards if not guard.assumed], sizes, free)  # only an assumption may fail
    tensors = [t.substitute(sizes) for t in types.values() if isinstance(t, TensorType) and t.known_shape]
    length = next((t.shape[1] for t in tensors if t.rank > 1 and isinstance(t.shape[1], int)), 1)

    feed = given | settings
    for x in wanted:
        if x.name not in feed:
            random = np.random.default_rng([seed, zlib.crc32(x.name.encode(errors="replace"))])
            feed[x.name] = _draw(x, types[x.name], sizes, length, random)
    return {name: feed[name] for name in inputs if name in feed}


def _default(value: Value) -> np.ndarray | None:
    return value.producer.attributes["default"]


def _listing(name: str, known: list[str], kind: str) -> str:
    return did_you_mean(name, known).removeprefix("; ") or f"its {kind} are {', '.join(known) or 'none'}"


def _fixed_sizes(
    inputs: Mapping[str, Input], given: Mapping[str, Any], shapes: Shapes
) -> tuple[dict[Symbol, int], dict[str, Type | None]]:
    """Return the sizes that the caller's arrays and shapes settle, and each input's type with its rank filled in."""
    types = {name: value.type for name, value in inputs.items()}
    symbols = [symbol for declared in types.values() for symbol in _usual_sizes(declared)]
    fixed: dict[Symbol, int] = {}
    for name, shape in {**shapes, **{n: x.shape for n, x in given.items() if isinstance(x, np.ndarray)}}.items():
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        declared = types.get(name)
        if name in shapes and name in given and np.shape(given[name]) != tuple(np.atleast_1d(shapes[name])):
            raise OptionError(f'"{name}" is given with shape {list(sizes)}, so it cannot be asked for in another')
        if not isinstance(declared, TensorType):
            named = [symbol for symbol in symbols if symbol.name == name]
            if not named and name not in given:
                known = list(dict.fromkeys([*inputs, *(symbol.name for symbol in symbols)]))
                raise OptionError(f'no tensor input or size is named "{name}"; {_listing(name, known, "names")}')
            if named and len(sizes) != 1:
                raise OptionError(f'"{name}" is one size, not a shape')
            fixed |= dict.fromkeys(named, sizes[0])
        elif declared.known_shape is None:
            types[name] = declared.with_shape(sizes)
        elif len(sizes) == declared.rank and all(a == b for a, b in zip(declared.shape, sizes) if isinstance(a, int)):
            fixed |= {symbol: size for dim, size in zip(declared.shape, sizes) if (symbol := dims.as_symbol(dim))}
        elif name not in given:  # running the model explains a given array better
            raise OptionError(f'input "{name}" is {declared}, so it cannot have the shape {list(sizes)}')
    return fixed, types


def _usual_sizes(declared: Type | None) -> dict[Symbol, int]:
    """Return, for each symbolic axis, the size that models of this look are commonly run at."""
    if not isinstance(declared, TensorType):
        return _usual_sizes(declared.element) if declared else {}
    usual = {}
    for axis, dim in enumerate(declared.known_shape or ()):
        for symbol in dims.symbols_of(dim):
            name, is_image = symbol.name.lower(), declared.dtype.is_float and declared.rank == 4
            if "batch" in name or (axis == 0 and not re.search("seq|len", name)):
                usual[symbol] = 1
            elif "channel" in name or (is_image and axis == 1):
                usual[symbol] = 3
            elif is_image and not re.search("seq|len", name):
                usual[symbol] = _PIXELS
            else:
                usual[symbol] = _SAMPLES if "sample" in name else _TOKENS
    return usual


def _readers(value: Value) -> Iterator[tuple[Node, int]]:
    """Yield the uses of `value`, looking through operators that only move its elements, and into regions."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses:
            if node.op.name in _KEEPS_VALUES and index == 0:
                pending.append(node.output)
            else:
                yield node, index
            from_end = len(node.inputs) - index
            pending += [region.inputs[-from_end] for region in node.regions if from_end <= region.captures]


def _setting(value: Value) -> np.ndarray | None:
    """Return the value for a single integer or boolean, which more often picks a branch than carries data."""
    declared = value.type
    if not (isinstance(declared, TensorType) and declared.is_static and declared.size == 1):
        return None
    shape = dims.fixed(declared.shape)
    if declared.dtype is boolean and "mask" not in value.name.lower():
        return np.zeros(shape, bool)
    if declared.dtype.is_integer:
        for node, index in _readers(value):
            other = node.inputs[1 - index] if node.op.name == "Equal" else None
            if other is not None and other.constant is not None and other.constant.size == 1:
                return other.constant.reshape(shape).astype(declared.dtype.numpy)
        if re.search(r"(^|_)sr$|sampl\w*_rate", value.name.lower()):
            return np.array(_SAMPLES).reshape(shape).astype(declared.dtype.numpy)
    return None


def _specialized(graph: Graph, known: Mapping[str, Any]) -> Graph:
    """Return `graph` typed with the compiler's assumptions and its single-element inputs, which pick branches."""
    scalars = {name: x for name, x in known.items() if isinstance(x, np.ndarray) and x.size == 1}
    copy, _ = ir.clone(graph)
    copy.facts = Facts(optimistic=True)
    for value in copy.inputs:
        if value.name in scalars and value.type == TensorType.of(scalars[value.name]):
            value.type = TensorType.of(scalars[value.name])
    try:
        ir.infer(copy)
    except GlassineError:
        return graph  # the run will say what is wrong with these values
    return copy


def _guards(graph: Graph) -> Iterator[Guard]:
    """Yield the conditions on sizes that a run is sure to meet, and the wish that no tensor be empty."""
    yield from graph.guards
    for node in graph:
        yield from node.guards
        shapes = (value.shape for value in node.outputs if value.has_shape)
        formulas = (size for shape in shapes for size in shape if isinstance(size, dims.Expr))
        yield from (Guard(1, "<=", size, assumed=True) for size in formulas)
        if node.op.name == "If" and node.inputs[0] and (condition := node.inputs[0].constant) is not None:
            yield from _guards(node.attributes["then_branch" if condition.any() else "else_branch"])


def _satisfy(guards: list[Guard], sizes: dict[Symbol, int], free: list[Symbol]) -> None:
    """For each guard that fails, move a `free` size to the nearest value that mends it and breaks no other."""
    decidable = [guard for guard in guards if all(symbol in sizes for symbol in guard.symbols)]
    violations = list(dict.fromkeys(guard.violation for guard in decidable))
    # Axes that share a name move together if they can; but names lie, so each may also move alone.
    namesakes = (tuple(other for other in free if other.name == symbol.name) for symbol in reversed(free))
    groups = list(dict.fromkeys([*namesakes, *((symbol,) for symbol in reversed(free))]))
    for violation in violations:
        if not _holds(violation, sizes):
            passing = [other for other in violations if _holds(other, sizes)]
            moves = (
                trial
                for group in groups
                if not set(group).isdisjoint(dims.symbols_of(violation))
                for size in _candidates(sizes[group[0]])
                if _holds(violation, trial := sizes | dict.fromkeys(group, size))
                and all(_holds(other, trial) for other in passing)
            )
            sizes |= next(moves, {})  # if none helps, the run will name the guard, and the user the size


def _candidates(usual: int) -> Iterator[int]:
    for distance in range(1, _SEARCHED):
        yield from (size for size in (usual + distance, usual - distance) if size > 0)


def _holds(violation: dims.Dim, sizes: Mapping[Symbol, int]) -> bool:
    try:
        return dims.substitute(violation, sizes) == 0
    except (ZeroDivisionError, GlassineError):
        return False


def _draw(
    value: Input, declared: Type | None, sizes: Mapping[Symbol, int], length: int, random: np.random.Generator
) -> Any:
    match declared:
        case OptionalType(element):
            return _draw(value, element, sizes, length, random)
        case SequenceType(element):
            return [_draw(value, element, sizes, length, random) for _ in range(2)]
        case MapType(key, element):
            keys = _WORDS if key is string else range(len(_WORDS))
            return {name: _draw(value, element, sizes, length, random) for name in keys}
        case TensorType() if declared.known_shape is not None:
            concrete = declared.substitute(sizes)
            shape = dims.fixed(concrete.shape)
            if (needed := 8 * math.prod(shape)) > default_memory_limit():
                raise MemoryLimitError(f'input "{value.name}", {concrete}, would take {needed / 1e9:,.0f} GB to make')
            elements = _elements(value, concrete, length, random)
            return np.array(np.broadcast_to(elements, shape), concrete.dtype.numpy, order="C")
    raise InputError(f'the model does not say what shape input "{value.name}" has; give the input, or its shape')


def _elements(value: Input, concrete: Any, length: int, random: np.random.Generator) -> Any:
    name, dtype, shape = value.name.lower(), concrete.dtype, concrete.shape
    if dtype is string:
        return random.choice(np.array(_WORDS, object), shape)
    if "mask" in name or (dtype.is_float and re.search(r"scales?$|speed|temperature", name)):
        return 1
    if dtype is boolean:
        return random.integers(0, 2, shape)
    if not dtype.is_integer:
        return random.standard_normal(shape)
    if re.search(r"type_ids?$|segment", name):
        return 0
    if "position" in name and shape:
        return np.arange(shape[-1])
    if re.search(r"len(gth)?s?$", name):
        return length
    limit = (256 if dtype.bits == 8 else 4 if shape else 0) if value.table_size is None else value.table_size
    return random.integers(0, min(limit, 1 << (dtype.bits - (dtype.kind == "int"))), shape) if limit else 1


def _table_sizes(value: Value) -> Iterator[int]:
    """Yield the length of each axis that `value` indexes."""
    for node, index in _readers(value):
        table = node.inputs[0]
        if node.op.name in ("Gather", "GatherElements") and index == 1 and table and table.has_shape:
            size = table.shape[node.attributes["axis"]]
            yield size if isinstance(size, int) else 1
