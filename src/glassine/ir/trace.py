"""Build graphs, and operators, from Python functions over values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, Type
from glassine.errors import GraphError
from glassine.ir.graph import Graph, Value
from glassine.ir.interpret import run_region
from glassine.ir.op import Op, building, register, schema_of
from glassine.ir.sizes import fresh, scope


def trace(function: Callable[..., Any], /, **inputs: Type) -> Graph:
    """Return the graph that `function` builds when called with inputs of these names and types.

    It may return a value (named "y"), a sequence of them ("y0", "y1", ...) or a dict by name.
    """
    graph = Graph(getattr(function, "__name__", "").strip("<>"))
    with building(graph):
        results = function(**{name: graph.add_input(name, given) for name, given in inputs.items()})
    if not isinstance(results, Value | Iterable):
        raise GraphError(f"a traced function must return a value, or a sequence or dict of them, not {results!r}")
    if not isinstance(results, Mapping):
        results = {"y": results} if isinstance(results, Value) else {f"y{i}": y for i, y in enumerate(results)}
    for name, value in results.items():
        graph.set_output(name, value)
    return graph


def composite(*, name: str = "", domain: str = "", **fields: Any) -> Callable[[Callable[..., Any]], Op]:
    """Register an operator defined by its decomposition, from which its type rule and its reference follow."""

    def define(body: Callable[..., Any]) -> Op:
        def expand(graph: Graph, types: Sequence[Type | None], attributes: dict[str, Any]) -> Graph:
            with building(graph):
                results = body(*(t and graph.add_input("", t) for t in types), **attributes)
            for index, value in enumerate(results if isinstance(results, tuple) else (results,)):
                graph.set_output(str(index), value)
            return graph

        def rule(*types: Type | None, **attributes: Any) -> tuple[Type | None, ...]:
            outer, graph = scope.get(), Graph()
            graph.facts = outer.facts
            expand(graph, types, attributes)
            inner = {found for node in graph for found in node.symbols}
            outer.guards += [guard for node in graph for guard in node.guards if inner.isdisjoint(guard.symbols)]
            return tuple(hide_symbols(value.type, inner) for value in graph.outputs.values())

        def reference(*arrays: np.ndarray | None, **attributes: Any) -> tuple[Any, ...]:
            graph = expand(Graph(), [None if x is None else TensorType.of(x) for x in arrays], attributes)
            return tuple(run_region(graph, [x for x in arrays if x is not None]))

        defined = register(name or body.__name__, schema_of(body, infer=rule, **fields), domain=domain)
        defined.__doc__ = body.__doc__
        defined.decomposition(body)
        defined.reference(reference)
        return defined

    return define


def hide_symbols(given: Type | None, hidden: set[dims.Symbol]) -> Type | None:
    """For a type rule: return `given` with a fresh size for each that mentions a symbol in `hidden`."""
    if not isinstance(given, TensorType) or given.known_shape is None or not hidden or given.constant is not None:
        return given
    return given.with_shape(tuple(dim if hidden.isdisjoint(dims.symbols_of(dim)) else fresh() for dim in given.shape))
