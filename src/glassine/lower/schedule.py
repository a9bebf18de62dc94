"""From a prepared graph to a plan: native steps where a lowering accepts the node, NumPy steps elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from glassine import dims
from glassine.dims import Symbol
from glassine.dtypes import TensorType, Type, string
from glassine.guards import Guard
from glassine.ir import Constant, Graph, Input, Node, order
from glassine.jit import Tensor
from glassine.lower import fusion
from glassine.lower.builder import Builder, Draft, Shared
from glassine.lower.sizes import Sizes
from glassine.lower.table import Lowering, choose
from glassine.runtime.calls import OperatorCall
from glassine.runtime.plan import Plan, PythonStep, Slot, Step


def schedule(graph: Graph, shared: Shared, declared: Sequence[Type | None]) -> Plan:
    """Return the plan for a model's graph, whose inputs were `declared` with these types."""
    known = [found for given in declared for found in symbols_in(given)]
    builder = Builder(shared, *live_guards(graph, known))
    names = [
        builder.add_slot(x.name, Slot(plain(given), origins=x.origins)) for x, given in zip(graph.inputs, declared)
    ]
    for value, name, given in zip(graph.inputs, names, declared):
        builder.held[value] = name
        # Guards may have shown its sizes to be simpler ones. Strings have no bytes to view, and only NumPy reads them.
        if value.type != given and value.dtype is not string:
            view = Tensor.dense(name, value.dtype, value.shape)
            builder.held[value] = builder.add_slot(name, Slot(plain(value.type), view=view, origins=value.origins))
    emit(graph, builder)
    return close(builder, names, [builder.slot_of(value) for value in graph.outputs.values()])


def emit(graph: Graph, builder: Builder) -> None:
    """Add the steps of `graph`, whose inputs already have their slots."""
    nodes = order(graph)
    stepless = {node: None for node in nodes if node.op in (Input, Constant, Sizes)}
    backend = builder.shared.backend
    chosen = {
        n: "the reference backend" if backend == "reference" else choose(n, backend) for n in nodes if n not in stepless
    }
    done: dict[Node, Iterable[Step]] = {}
    groups = fusion.group(nodes, chosen)
    builder.parts = fusion.concatenated(groups, chosen) if backend != "onednn" else {}
    for group in groups:
        node = group.head or group.nodes[0]
        waits = [step for member in group.nodes for other in member.control_predecessors for step in done[other]]
        first = len(builder.steps)
        if node not in stepless:
            builder.begin([node, *group.nodes], waits)
            builder.draft.fusion = functools.partial(fusion.destination, group, builder)
            if isinstance(how := chosen[node], Lowering):
                how.emit(node, builder)
                builder.finish()
            else:
                _python_step(node, builder, how)
        inherited = (step for other in node.predecessors for step in done.get(other, ()))
        done |= dict.fromkeys(group.nodes, builder.steps[first:][-1:] or dict.fromkeys(inherited))


def close(builder: Builder, inputs: Sequence[str], outputs: Sequence[str]) -> Plan:
    """Return the finished plan. Views that only the caller reads count as the work of its last step."""
    builder.draft = Draft("", {})
    for name in outputs if builder.steps else ():
        builder.claim(name)
    if builder.draft.origins:
        last = builder.steps[-1]
        builder.steps[-1] = replace(last, origins=tuple(dict.fromkeys((*last.origins, *builder.draft.origins))))
    return Plan(
        steps=tuple(builder.steps),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        slots=builder.slots,
        guards=builder.guards,
        views=builder.unclaimed(),
    )


def live_guards(graph: Graph, outer: Iterable[Symbol]) -> tuple[list[Guard], set[Symbol]]:
    """Return the symbols that a run comes to know, after the guards on them. Bets lead: the others may rest on them."""
    known = {*outer, *(found for node in order(graph) for found in node.symbols)}
    guards = [guard for guard in graph.guards if known.issuperset(guard.symbols + dims.symbols_of(*guard.shown))]
    return sorted(guards, key=lambda guard: not guard.assumed), known


def symbols_in(given: Type | None) -> tuple[Symbol, ...]:
    """Return the symbols in a tensor type's shape and contents."""
    if not isinstance(given, TensorType):
        return ()
    contents = given.contents.ravel().tolist() if given.contents is not None and given.constant is None else ()
    return dims.symbols_of(*(given.known_shape or ()), *contents)


def plain(given: Type | None) -> Type | None:
    """Return a type without its contents."""
    return given.with_shape(given.known_shape) if isinstance(given, TensorType) else given


def give_slots(node: Node, builder: Builder) -> tuple[str, ...]:
    """Give each output of `node` a slot that the runtime fills."""
    for value in node.outputs:
        slot = Slot(plain(value.type), origins=value.origins)
        builder.held[value] = builder.add_slot(value.name or builder.draft.name, slot)
    return tuple(builder.held[value] for value in node.outputs)


def _python_step(node: Node, builder: Builder, reason: str) -> None:
    inputs = tuple(value and builder.claim(builder.slot_of(value)) for value in node.inputs)
    builder.draft.detail = f"NumPy, because {reason}" if builder.shared.backend != "reference" else "NumPy"
    builder.finish(PythonStep, inputs=inputs, outputs=give_slots(node, builder), function=OperatorCall.of(node))
