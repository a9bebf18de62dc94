"""Reasons, common to many candidates, why a kernel cannot take a node."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from glassine import dims
from glassine.dtypes import f32
from glassine.ir import Graph, Node, Value
from glassine.jit.numbers import is_native
from glassine.kernels.movement.copy import is_movable

Obstacle: TypeAlias = Callable[[Node], "str | None"]
"""Says why a candidate cannot take a node, or `None` if it can."""


def first_obstacle(node: Node, *obstacles: Obstacle) -> str | None:
    """Return the first reason that one of `obstacles` gives."""
    return next(filter(None, (obstacle(node) for obstacle in obstacles)), None)


def ports(node: Node) -> list[Value]:
    """Return the inputs and outputs of `node`."""
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def typed_regions(node: Node) -> list[Graph]:
    """Return the regions of `node`, but for a branch whose types do not work out, and which therefore never runs."""
    return [region for region in node.regions if "error" not in region.info]


def is_empty(value: Value) -> bool:
    """Say whether `value` is known to have no elements."""
    return dims.prod(value.shape) == 0


def not_tensors(node: Node) -> str | None:
    """An operand is something that no kernel takes."""
    if not all(value.has_shape for value in ports(node)):
        return "an operand is not a tensor of known rank"
    if any(math.prod(n for n in value.shape if isinstance(n, int) and n) > dims.MAX_SIZE for value in ports(node)):
        return "an operand has more elements than kernels count"
    return None


def not_f32(node: Node) -> str | None:
    """The first input is not float32."""
    return None if node.input(0).dtype is f32 else f"its kernel is for f32, not {node.input(0).dtype}"


def not_computable(node: Node) -> str | None:
    """Kernels cannot compute with an operand's dtype."""
    return next((f"kernels do not compute in {x.dtype}" for x in ports(node) if not is_native(x.dtype)), None)


def not_movable(node: Node) -> str | None:
    """Kernels cannot even copy an operand's dtype."""
    return next((f"kernels do not handle {x.dtype}" for x in ports(node) if not is_movable(x.dtype)), None)


def data_dependent(node: Node) -> str | None:
    """The size of an output depends on data."""
    return "the size of its result depends on data" if node.symbols else None


def extra_outputs(node: Node) -> str | None:
    """An output other than the first is used."""
    return "its further outputs are used" if any(value.is_used for value in node.outputs[1:]) else None
