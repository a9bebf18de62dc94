"""The order in which to read the nodes of a file, which need not list them sorted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from glassine.errors import GraphError
from glassine.onnxio.proto import GraphProto, NodeProto


def schedule(nodes: Sequence[NodeProto]) -> list[int]:
    """Return the indices of `nodes`, producers first and otherwise as listed."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise GraphError(f'"{name}" is produced twice, by {_label(nodes[producers[name]])} and {_label(node)}')
            producers[name] = index

    def waits_for(index: int) -> Iterator[int]:
        return (producers[name] for name in _reads(nodes[index]) if name in producers)

    done: dict[int, None] = {}
    for root in range(len(nodes)):
        path = [] if root in done else [(root, waits_for(root))]
        entered = {root}
        while path:
            before = next((index for index in path[-1][1] if index not in done), None)
            if before is None:
                done[path.pop()[0]] = None
            elif before in entered:
                indices = [index for index, _ in path]
                cycle = [_label(nodes[index]) for index in reversed(indices[indices.index(before) :])]
                raise GraphError(
                    f"the graph has a cycle: {' -> '.join([*cycle[:8], *['...'][: len(cycle) > 8], cycle[0]])}"
                )
            else:
                entered.add(before)
                path.append((before, waits_for(before)))
    return list(done)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the graphs in the attributes of `node`."""
    return [attribute.g for attribute in node.attribute if attribute.g is not None]


def _reads(node: NodeProto) -> Iterator[str]:
    """Yield the names that `node` reads, those that its subgraphs take from outside included."""
    yield from node.input
    for graph in subgraphs(node):
        own = {declared.name for declared in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(sparse.values.name for sparse in graph.sparse_initializer if sparse.values)
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in _reads(inner)), *(out.name for out in graph.output)]
        yield from (name for name in dict.fromkeys(read) if name not in own)


def _label(node: NodeProto) -> str:
    return f'{node.op_type} "{node.name or next(iter(node.output), "")}"'
