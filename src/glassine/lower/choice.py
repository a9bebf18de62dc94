"""The second stage: choose an algorithm and a number format for each node. The winner never changes later."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from glassine.ir import Constant, Graph, Input, Node, Op, order
from glassine.lower.auction import Choice, Context
from glassine.lower.candidate import Candidate
from glassine.lower.native import (
    blockwise,
    classical,
    custom,
    elementwise,
    generate,
    matmul,
    measure,
    perception,
    quantization,
    recurrent,
    regions,
)
from glassine.lower.native.attention import decoding, fused, packed
from glassine.lower.native.convolution import algorithms, transposed
from glassine.lower.native.movement import blocks, indexing, resize, views
from glassine.lower.native.reduction import groups, pooling, products, reduce, search
from glassine.lower.obstacles import typed_regions
from glassine.lower.onednn import primitives
from glassine.lower.operators import Sizes, Widened
from glassine.lower.promise import Rounding, raw_values
from glassine.lower.reference import in_numpy
from glassine.lower.settings import Settings

CANDIDATES: tuple[Candidate, ...] = (
    *views.CANDIDATES,
    elementwise.formula,
    *blocks.CANDIDATES,
    *indexing.CANDIDATES,
    resize.resize,
    *generate.CANDIDATES,
    *reduce.CANDIDATES,
    groups.groups,
    *search.CANDIDATES,
    pooling.pooling,
    *matmul.CANDIDATES,
    products.product,
    *blockwise.CANDIDATES,
    *algorithms.CANDIDATES,
    transposed.by_phases,
    *fused.CANDIDATES,
    packed.spans,
    *decoding.CANDIDATES,
    recurrent.recurrent,
    *quantization.CANDIDATES,
    *classical.CANDIDATES,
    *perception.CANDIDATES,
    *regions.CANDIDATES,
    custom.own_kernel,
    measure.measured,
    *primitives.CANDIDATES,
)
"""Every way to run a node natively. Of two that cost the same, the earlier wins."""

STEPLESS = (Input, Constant, Sizes, Widened)
"""The operators whose results are simply there."""


def choose(graph: Graph, settings: Settings, rounding: Rounding) -> dict[Node, Choice]:
    """Return the choice for each node that does any work, those of natively run regions included."""
    context = Context(by_operator(CANDIDATES), settings, rounding, raw_values(graph), most_rows=matmul.most_rows(graph))
    return dict(_choices(graph, context))


def _choices(graph: Graph, context: Context) -> Iterator[tuple[Node, Choice]]:
    for node in order(graph):
        if node.op not in STEPLESS:
            found = "" if context.settings.backend == "reference" else context.choose(node)
            choice = in_numpy(found) if isinstance(found, str) else found
            yield node, choice
            for region in typed_regions(node) if choice.offer.runs_regions else ():
                yield from _choices(region, context)


def context_for(settings: Settings) -> Context:
    """Return a context in which rewrites can ask whether a node has a native kernel."""
    return Context(by_operator(CANDIDATES), settings)


@functools.cache
def by_operator(candidates: tuple[Candidate, ...]) -> dict[Op | type, list[Candidate]]:
    """Index `candidates` by what they run."""
    table: dict[Op | type, list[Candidate]] = {}
    for each in candidates:
        for key in each.ops:
            table.setdefault(key, []).append(each)
    return table
