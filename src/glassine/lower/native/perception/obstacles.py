"""Reasons that the candidates of this package share."""

from __future__ import annotations

from glassine.dtypes import f32, f64
from glassine.ir import Node
from glassine.lower.obstacles import Obstacle, not_computable


def not_floats(*ports: int) -> Obstacle:
    """Return the obstacle that those of these inputs which are given are not all f32 or all f64."""

    def obstacle(node: Node) -> str | None:
        dtypes = {x.dtype for x in map(node.optional_input, ports) if x is not None}
        return not_computable(node) or (
            None if dtypes in ({f32}, {f64}) else "its kernel is for f32 alone or f64 alone"
        )

    return obstacle
