"""Type inference over whole graphs and regions."""

from __future__ import annotations

from collections.abc import Sequence

from glassine.dtypes import Type
from glassine.errors import GraphError
from glassine.ir.graph import Graph
from glassine.ir.order import order
from glassine.ir.sizes import scope


def infer(graph: Graph) -> None:
    """Check every live node against its schema and recompute every type from the types of the inputs."""
    for node in order(graph):
        graph.infer(node)


def infer_region(region: Graph, inputs: Sequence[Type | None]) -> list[Type | None]:
    """For a type rule: give `region` these input types and return the types of its outputs.

    Guards stay on the region's nodes, since they hold only if the region runs. So do data-dependent sizes: the rule
    must not let those into its own result.
    """
    if len(inputs) != len(region.inputs):
        raise GraphError(f"its region takes {len(region.inputs) - region.captures} inputs, "
                         f"but is given {len(inputs) - region.captures}")  # fmt: skip
    region.facts = scope.get().facts
    for value, given in zip(region.inputs, inputs):
        value.type = given
    infer(region)
    return [value.type for value in region.outputs.values()]
