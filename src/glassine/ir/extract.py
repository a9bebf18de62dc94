"""Cut out the part of a graph between named values."""

from __future__ import annotations

from collections.abc import Sequence

from glassine import dims
from glassine.dtypes import TensorType, Type
from glassine.errors import GraphError, did_you_mean
from glassine.ir.clone import clone
from glassine.ir.graph import Graph, Input, Node, Value
from glassine.ir.infer import infer


def extract(graph: Graph, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """Return a new graph that computes the values named `outputs` from those named `inputs`.

    `outputs` defaults to the graph's own, and `inputs` to those of the graph's inputs that the outputs need. A control
    edge is kept if the node that it comes from can be computed from `inputs` too.
    """
    part, _ = clone(graph)
    named = _values_by_name(part)
    results = {name: _find(name, named) for name in _as_names(part.outputs if outputs is None else outputs)}
    if not results:
        raise GraphError("the part needs at least one output")
    cuts = {name: _find(name, named) for name in _as_names(inputs or ())}
    if len(set(cuts.values())) < len(cuts):
        raise GraphError(f"two of the inputs {list(cuts)} name the same value")
    for name in list(part.outputs):
        part.set_output(name, None)
    for name, value in results.items():
        part.set_output(name, value)
    declared = [_cut(name, value, part) for name, value in cuts.items()]
    if inputs is not None:
        _drop_control_from(part, [value for value in part.inputs if value not in declared and not _has_default(value)])
    kept = _reach([value.producer for value in (*declared, *part.outputs.values())])
    undeclared = [value for value in part.inputs if value.producer in kept and value not in declared]
    if inputs is not None and (missing := [value.name for value in undeclared if not _has_default(value)]):
        raise GraphError(f"the outputs also depend on {', '.join(map(repr, missing))}; add that to the inputs")
    dropped = [node for node in part if node not in kept]
    for node in dropped:
        node.disconnect()
    for node in dropped:
        part.erase(node)
    part.inputs = [*declared, *undeclared]
    measured = {dims.as_symbol(size) for value in part.inputs if value.has_shape for size in value.shape}
    part.guards = [guard for guard in part.guards if measured.issuperset(guard.symbols)]
    part.facts.equal.clear()
    if all(node.op.schema for node in part.walk()):
        infer(part)
    return part


def _as_names(names: Sequence[str] | dict[str, Value]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _values_by_name(graph: Graph) -> dict[str, Value]:
    """Values answer to their names in the user's model, to their own, and to those that they are output under."""
    values = [value for node in graph for value in node.outputs]
    former = {name: value for value in values for name, perm in value.origins.items() if perm is None}
    return former | {value.name: value for value in values if value.name} | graph.outputs


def _find(name: str, named: dict[str, Value]) -> Value:
    if name not in named:
        raise GraphError(f'the graph has no value "{name}"' + did_you_mean(name, named))
    return named[name]


def _cut(name: str, value: Value, graph: Graph) -> Value:
    if value.producer.op is Input:
        value.name = name
        return value
    fed = graph.add_input(name, _as_declared(name, value.type))
    graph.replace_uses(value, fed)
    return fed


def _as_declared(name: str, found: Type | None) -> Type | None:
    """Return a type that an input can have: each size is a number or a symbol, and there are no contents."""
    if not isinstance(found, TensorType):
        return found
    if found.known_shape is None:
        return found.with_shape(None)
    names = ((size, symbol.name if (symbol := dims.as_symbol(size)) else "?") for size in found.shape)
    shape = (
        size if isinstance(size, int) else dims.symbol(f"{name}_{axis}" if label == "?" else label, f"{name}.{axis}")
        for axis, (size, label) in enumerate(names)
    )
    return found.with_shape(tuple(shape))


def _has_default(value: Value) -> bool:
    return value.producer.attributes["default"] is not None


def _drop_control_from(graph: Graph, absent: list[Value]) -> None:
    """Stop waiting for the nodes that cannot run without the `absent` inputs."""
    pending = [value.producer for value in absent]
    stranded = set(pending)
    while pending:
        node = pending.pop()
        for successor in list(node.control_successors):
            successor.remove_control_predecessor(node)
        pending += (readers := [reader for reader in node.successors if reader not in stranded])
        stranded.update(readers)


def _reach(pending: list[Node]) -> set[Node]:
    reached = set(pending)
    while pending:
        pending += (found := [before for before in pending.pop().predecessors if before not in reached])
        reached.update(found)
    return reached
