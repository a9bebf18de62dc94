"""Pin and rename the symbolic sizes of a graph's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import TensorType
from glassine.errors import OptionError, ShapeError, did_you_mean
from glassine.ir.clone import clone
from glassine.ir.graph import Graph, Value
from glassine.ir.infer import infer


def pin(graph: Graph, sizes: Mapping[str, int | Sequence[int | str | None]]) -> Graph:
    """Return a copy of `graph` with some sizes fixed, and every type inferred again.

    A key is the name of a size, as in `{"batch": 1}`, or of an input, as in `{"image": (1, 3, 224, 224)}`. In a whole
    shape, `None` leaves an axis as it is and a string names it.
    """
    graph, _ = clone(graph)
    inputs = {value.name: value for value in graph.inputs}
    known: dict[Symbol, Dim] = {}
    shapes = {name: size for name, size in sizes.items() if _is_shape(size)}
    for name, size in sizes.items():
        if name not in shapes:
            known |= dict.fromkeys(_symbols_named(graph, name), _size(name, size))
    for name, shape in shapes.items():
        if name not in inputs:
            raise OptionError(f'the graph has no input "{name}"' + did_you_mean(name, inputs))
        _pin_shape(inputs[name], shape, known)
    return _substitute(graph, known)


def rename(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Return a copy of `graph` in which sizes have new names. Sizes that were distinct stay distinct."""
    graph, _ = clone(graph)
    known = {
        symbol: dims.symbol(new, symbol.key) for old, new in names.items() for symbol in _symbols_named(graph, old)
    }
    return _substitute(graph, known)


def _is_shape(given: Any) -> bool:
    return (isinstance(given, Sequence) and not isinstance(given, str)) or getattr(given, "ndim", 0) > 0


def _size(name: str, size: Any) -> int:
    if not isinstance(size, Integral) or isinstance(size, bool) or not 0 <= int(size) <= dims.MAX_SIZE:
        raise OptionError(f'"{name}" cannot have the size {size!r}: a size is a whole number, zero or more')
    return int(size)


def _symbols_named(graph: Graph, name: str) -> list[Symbol]:
    symbols = dims.symbols_of(*(size for value in graph.inputs if value.has_shape for size in value.shape))
    if found := [symbol for symbol in symbols if symbol.name == name]:
        return found
    if any(value.name == name for value in graph.inputs):
        raise OptionError(f'"{name}" is an input, not a size: give its whole shape')
    listed = ", ".join(dict.fromkeys(f'"{symbol.name}"' for symbol in symbols)) or "none"
    raise OptionError(f'no input has a size called "{name}"; the symbolic sizes are: {listed}')


def _pin_shape(value: Value, shape: Any, known: dict[Symbol, Dim]) -> None:
    if not isinstance(value.type, TensorType):
        raise OptionError(f'input "{value.name}" is {value.type or "of unknown type"}, which has no shape')
    if not value.has_shape:
        value.type = value.type.with_shape(tuple(dims.symbol("?", f"{value.name}.{i}") for i in range(len(shape))))
    misfit = ShapeError(f'input "{value.name}" is {value.type.substitute(known)}, so it cannot be {list(shape)}')
    if len(shape) != value.rank:
        raise misfit
    for size, wanted in zip(value.shape, shape):
        symbol = dims.as_symbol(size)
        if wanted is None:
            continue
        if isinstance(wanted, str):
            if symbol is not None:
                known.setdefault(symbol, dims.symbol(wanted, symbol.key))
        elif (known.setdefault(symbol, _size(value.name, wanted)) if symbol else size) != wanted:
            raise misfit


def _substitute(graph: Graph, known: Mapping[Symbol, Dim]) -> Graph:
    for value in graph.inputs:
        if isinstance(value.type, TensorType):
            value.type = value.type.substitute(known)
    graph.facts.equal.clear()  # they were derived for the old symbols
    graph.guards = [guard.substitute(known) for guard in graph.guards]
    for guard in graph.guards:
        if isinstance(guard.violation, int) and guard.violation and not guard.assumed:
            raise ShapeError(guard.explain(known))
    graph.guards = [guard for guard in graph.guards if guard.violation != 0]
    for region in (region for node in graph.walk() for region in node.regions):
        region.guards = [guard.substitute(known) for guard in region.guards]
    infer(graph)
    return graph
