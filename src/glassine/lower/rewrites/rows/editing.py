"""Build nodes in a graph whose sizes are frozen, on behalf of the user's nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim, Shape
from glassine.dtypes import TensorType, i64
from glassine.ir import Constant, Graph, Node, Value, building, order
from glassine.lower.operators import Sizes
from glassine.lower.rewrites.rows.factors import RESHAPES


class Editor:
    """Adds nodes to one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.binders = {found: node for node in graph for found in node.symbols}
        """The node from which each data-dependent size comes."""

    @contextmanager
    def on_behalf_of(self, node: Node) -> Iterator[None]:
        """Give the origins of `node` to the nodes that this block adds."""
        count = len(self.graph)
        with building(self.graph):
            yield
        for added in itertools.islice(reversed(self.graph.nodes), len(self.graph) - count):
            if added.op not in (Constant, Sizes):
                added.origins = added.origins or dict(node.origins)

    def sizes(self, sizes: Dim | Sequence[Dim]) -> Value:
        """Return a size, or several, as a tensor."""
        contents = np.array(sizes, object)
        if not (symbols := dims.symbols_of(*contents.flat)):
            return self.graph.add_constant(contents.astype(np.int64))
        node = self.graph.add(Node(Sizes, (), {"dtype": i64, "contents": contents}))
        node.output.type = TensorType(i64, contents.shape, contents)
        for binder in filter(None, map(self.binders.get, symbols)):
            node.add_control_predecessor(binder)
        return node.output

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Return `x` in another shape."""
        return x if x.shape == tuple(shape) else ops.Reshape(x, self.sizes(shape), allowzero=1)

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Return `x` broadcast to a shape."""
        return x if x.shape == tuple(shape) else ops.Expand(x, self.sizes(shape))

    def repeat(self, node: Node, operands: Mapping[int, Value], shape: Shape) -> tuple[Value, ...]:
        """Do what `node` does with other operands at some ports, which give its first result this shape."""
        with self.on_behalf_of(node):
            if node.op in RESHAPES or node.op is ops.Expand:
                spell = ops.Expand if node.op is ops.Expand else ops.Reshape
                results = spell(operands[0], self.sizes(shape), **({} if spell is ops.Expand else {"allowzero": 1}))
            else:
                results = node.op(*(operands.get(port, x) for port, x in enumerate(node.inputs)), **node.attributes)
        results = results if isinstance(results, tuple) else (results,)
        results[0].producer.name = node.name
        return results

    def sweep(self) -> None:
        """Erase the nodes that are no longer needed."""
        live = set(order(self.graph))
        dead = [node for node in self.graph if node not in live]
        for node in dead:
            node.disconnect()
        for node in dead:
            self.graph.erase(node)
