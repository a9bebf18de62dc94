"""Edits that keep both kinds of edge right. One that is rejected leaves the graph unchanged."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from glassine import dims
from glassine.errors import GraphError
from glassine.ir import Graph, Input, Node, Origin, Value
from glassine.ir.order import has_side_effects


def isolate(node: Node, io_map: Sequence[int], *, allow_dangling: bool = False) -> None:
    """Disconnect `node`, handing the consumers of output `i` to input `io_map[i]`.

    An entry of -1, or none, drops that output. Control edges keep whatever order the node imposed on its neighbours.
    """
    graph = node.graph
    if graph is None:
        raise GraphError(f"{node} is in no graph")
    sources = _sources(node, io_map, allow_dangling)
    before, after = node.predecessors, node.successors
    joined = {(new.producer, user) for old, new in zip(node.outputs, sources) if new for user, _ in old.uses}
    if any(value.is_used for value in node.outputs):
        graph.guards += node.guards
    node.disconnect()
    for old, new in zip(node.outputs, sources):
        for user, index in list(old.uses):
            user.set_input(index, new)
        for name in list(old.exports):
            graph.set_output(name, new)
        if new is not None:
            graph.replace_uses(old, new)  # only the names are left to move
    for first in before:
        for second in after:
            if (first, second) not in joined and first is not second and node not in (first, second):
                second.add_control_predecessor(first)


def remove(node: Node, io_map: Sequence[int], *, allow_dangling: bool = False) -> None:
    """`isolate` a node and take it out of its graph. In a pass, call `Visit.remove`, which revisits the neighbours."""
    isolate(node, io_map, allow_dangling=allow_dangling)
    assert node.graph is not None
    node.graph.erase(node)


def replace(old: Node, new: Node) -> None:
    """Move the consumers, graph outputs and control successors of `old` to `new`, which also waits for what `old` did.

    `old` stays where it is. If it is in a graph and `new` is not, `new` joins it. The check for a cycle takes time
    linear in what `new` depends on; rules need no such check.
    """
    if old is new:
        return
    if len(old.outputs) != len(new.outputs):
        raise GraphError(f"{old} has {len(old.outputs)} outputs, so {new} with {len(new.outputs)} cannot replace it")
    if old.graph is not None and new.graph not in (None, old.graph):
        raise GraphError(f"{new} cannot replace {old}, which is in another graph")
    if _would_close_cycle(old, new):
        raise GraphError(f"replacing {old} with {new} would make a cycle")
    if old.graph is not None and new.graph is None:
        old.graph.add(new)
    if old.graph is not None and any(value.is_used for value in old.outputs):
        old.graph.guards += old.guards
        restate_guards(old.graph, zip(old.outputs, new.outputs), old.symbols)
    for before, after in zip(old.outputs, new.outputs):
        if old.graph is not None:
            old.graph.replace_uses(before, after)
        for user, index in list(before.uses):
            if user is not new:
                user.set_input(index, after)
    for successor in list(old.control_successors):
        successor.remove_control_predecessor(old)
        wait_for(successor, [new])
    wait_for(new, old.control_predecessors)
    new.origins |= old.origins


def restate_guards(graph: Graph, pairs: Iterable[tuple[Value, Value]], lost: Collection[dims.Symbol]) -> None:
    """Make the guards on `lost` data-dependent sizes speak of the same axes of the new value in each (old, new)."""
    renamed = {
        symbol: size
        for old, new in pairs
        if lost and old.has_shape and new.has_shape
        for symbol, size in zip(map(dims.as_symbol, old.shape), new.shape)
        if symbol in lost
    }
    if renamed:
        for each in (graph, *(region for node in graph.walk() for region in node.regions)):
            each.guards = [guard.substitute(renamed) for guard in each.guards]


def wait_for(node: Node, others: Iterable[Node]) -> None:
    """Make `node` wait for each of `others` but itself."""
    for other in others:
        if other is not node:
            node.add_control_predecessor(other)


def is_needed(node: Node) -> bool:
    """Say whether anything reads or awaits `node`, or it must stay regardless."""
    for value in node.outputs:
        if value.uses or value.exports:
            return True
    return bool(node.control_successors) or node.op is Input or has_side_effects(node)


def origins_within(node: Node) -> list[Origin]:
    """List the origins of the nodes in the regions of `node`."""
    return [origin for region in node.regions for inner in region.walk() for origin in inner.origins]


def erase(node: Node) -> None:
    """Remove an unused node from its graph. The origins of a Transpose's result move to its input."""
    assert node.graph is not None
    if node.op.name == "Transpose" and not node.op.domain and node.inputs and (source := node.inputs[0]):
        perm: Sequence[int] | None = node.attributes.get("perm")
        if perm is None and source.has_shape:
            perm = range(source.rank)[::-1]
        if perm is not None:
            for name, restore in node.output.origins.items():
                composed = tuple(perm if restore is None else (perm[axis] for axis in restore))
                source.origins.setdefault(name, None if composed == tuple(range(len(composed))) else composed)
    node.graph.erase(node)


def _sources(node: Node, io_map: Sequence[int], allow_dangling: bool) -> list[Value | None]:
    if len(io_map) > len(node.outputs):
        raise GraphError(f"{node} has {len(node.outputs)} outputs, but the map {list(io_map)} is longer")
    sources: list[Value | None] = []
    for value in node.outputs:
        index = io_map[value.index] if value.index < len(io_map) else -1
        if index == -1 and value.is_used and not allow_dangling:
            raise GraphError(f"output {value.index} of {node} is still in use, so it cannot be dropped")
        if index != -1 and not (0 <= index < len(node.inputs) and node.inputs[index] is not None):
            raise GraphError(f"{node} has no connected input {index}")
        sources.append(None if index == -1 else node.inputs[index])
    return sources


def _would_close_cycle(old: Node, new: Node) -> bool:
    """Look for a node that would follow `new` among those that would come before it."""
    if new.op.has("back_edge"):
        return False
    followers = {new, *old.successors}
    pending = [node for node in (*new.predecessors, *old.control_predecessors) if node is not new]
    if old in new.control_predecessors and all(value is None or value.producer is not old for value in new.inputs):
        pending.remove(old)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.op.has("back_edge"):
            continue
        if node in followers:
            return True
        found = [before for before in node.predecessors if before not in seen]
        seen.update(found)
        pending += found
    return False
