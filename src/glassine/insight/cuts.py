"""Extract subgraphs of growing size that end in one value."""

from __future__ import annotations

from collections.abc import Iterator

from glassine.ir import Graph, Input, Node, Value, extract, sort


def parts_ending_in(value: Value) -> Iterator[tuple[Graph, list[Value]]]:
    """Yield sub-models that compute `value`, from its node alone to all that it needs, each with what it takes."""
    graph = value.graph
    assert graph is not None
    varying: set[Node] = set()
    for node in sort(graph):
        if node.op is Input or not varying.isdisjoint(node.predecessors):
            varying.add(node)

    inside = {value.producer: None}
    depth = next_shown = 1
    while True:
        read = (x for node in inside for x in node.inputs if x is not None)
        cuts = [x for x in dict.fromkeys(read) if x.producer in varying and x.producer not in inside]
        if nameless := [x.producer for x in cuts if not _name(x) and x.producer.op is not Input]:
            inside |= dict.fromkeys(nameless)
            continue
        further = [x.producer for x in cuts if x.producer.op is not Input]
        if depth >= next_shown or not further:
            part = extract(graph, [_name(x) for x in cuts], [_name(value)])
            part.captures = 0
            yield part, cuts
            next_shown = depth + 1 + depth // 3
        if not further:
            return
        inside |= dict.fromkeys(further)
        depth += 1


def _name(value: Value) -> str:
    return value.name or next(iter(value.origins), "")
