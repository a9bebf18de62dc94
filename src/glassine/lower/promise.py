"""Decide where fast arithmetic is allowed. `docs/numbers.md` states the promise that this keeps."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import boolean
from glassine.ir import Graph, Input, Node, Origin, Value, order
from glassine.lower.operators import ByteConv, ByteMatMul, ExpandedConv
from glassine.passes.exactness import PRODUCTS, are_whole
from glassine.rewrite.rules import Rule

_STRAY_ZEROS = 2
"""So many zero weights on one input, or on one output, are taken for chance."""


@dataclass(frozen=True)
class Rounding:
    """Which nodes must round exactly as the model spells it."""

    strict: bool = False
    sensitive: Mapping[Origin, str] = field(default_factory=dict)
    """The nodes of the user's model whose results reach a step or a pole, each with its description."""

    def matters(self, node: Node) -> str | None:
        """Say why `node` may neither skip a rounding nor use a transformed sum, if so."""
        if self.strict:
            return "the model is compiled with strict=True"
        reader = next((self.sensitive[origin] for origin in node.origins if origin in self.sensitive), None)
        return reader and f"its result reaches {reader}"

    def guard(self, rule: Rule) -> Rule:
        """Return a rule that moves roundings, made to decline wherever they matter."""

        @functools.wraps(rule.function)
        def guarded(node: Node) -> Any:
            result = rule.function(node)
            return self.matters(node) or result if isinstance(result, Value) else result

        return Rule(guarded, rule.roots, rule.reach)


def weights_need_plain_sums(filters: np.ndarray, *, skips_dead_inputs: bool = False) -> str | None:
    """Say why a sum over `filters[output, input]` must take its terms as they are, if so.

    An algorithm that `skips_dead_inputs` keeps an input out of its sums if all of its weights are zero.
    """
    if are_whole(filters):
        return "its weights are whole numbers, whose sums must stay exact"
    zeros = filters == 0
    if zeros.any():
        zeros = zeros[~zeros.all(1)]
        zeros = zeros[:, ~zeros.all(0)] if skips_dead_inputs else zeros
        if max(zeros.sum(axis).max(initial=0) for axis in (0, 1)) > _STRAY_ZEROS:
            return "its zero weights must keep their inputs out"
    return None


class _Source(enum.IntEnum):
    """What a value is made of. An operator's result has the last of its operands' sources."""

    CONSTANT = enum.auto()
    MASK = enum.auto()
    """Booleans or single numbers. They can select and scale what a product gave, but put no marker into it."""
    PRODUCT = enum.auto()
    INPUT = enum.auto()


def raw_values(graph: Graph) -> set[Value]:
    """Return the values that come from the model's inputs with no product in between."""
    sources: dict[Value, _Source] = {}
    _trace_sources(graph, sources)
    return {value for value, source in sources.items() if source in (_Source.MASK, _Source.INPUT)}


def _trace_sources(graph: Graph, sources: dict[Value, _Source]) -> None:
    for node in order(graph):
        given = [sources.get(value, _Source.INPUT) for value in node.inputs if value is not None]
        for region in node.regions:
            sources |= zip(reversed(region.inputs[len(region.inputs) - region.captures :]), reversed(given))
            _trace_sources(region, sources)
        if node.op is Input:
            source = sources.get(node.output, _Source.INPUT)
        elif node.op.name in PRODUCTS or node.op in (ByteMatMul, ByteConv, ExpandedConv):
            source = _Source.PRODUCT
        elif node.op is ops.Gather and given[0] is _Source.CONSTANT:
            source = _Source.PRODUCT  # an embedding is a product with a one-hot row
        else:
            source = max(given, default=_Source.CONSTANT)
        for value in node.outputs:
            is_mask = value.has_shape and (value.dtype is boolean or value.tensor.size == 1)
            sources[value] = min(source, _Source.MASK) if is_mask else source
