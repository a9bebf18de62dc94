"""The built-in sets of passes, and `optimize`, which runs them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from glassine import ir
from glassine.errors import OptionError, did_you_mean
from glassine.ir import Graph
from glassine.passes import (
    activations,
    algebra,
    cleanup,
    duplicates,
    exactness,
    folding,
    movement,
    normalization,
    sequences,
    sizes,
    weights,
)
from glassine.rewrite import Pass, Report, RuleSet, drive

SIMPLIFY = RuleSet(
    cleanup.remove_dead_code,
    cleanup.remove_identities,
    folding.fold_constants,
    cleanup.inline_constant_branch,
    cleanup.remove_unused_captures,
    cleanup.remove_dropout,
    movement.remove_idle_movement,
    movement.remove_idle_transpose,
    algebra.remove_neutral_operand,
    folding.fold_fills,
    algebra.remove_lone_operand,
    algebra.simplify_cast,
    algebra.simplify_where,
    duplicates.merge_duplicates,
    sizes.share_sizes,
    sizes.fold_reshape_target,
    sizes.fold_expand_target,
    sizes.fold_slice_ends,
    movement.merge_transposes,
    movement.merge_reshapes,
    movement.merge_slices,
    movement.simplify_concat,
    movement.pick_from_concat,
    algebra.cancel_negations,
    algebra.merge_clips,
    sequences.SEQUENCES,
)
"""Passes that remove work and round nothing differently."""

FUSE = RuleSet(
    activations.fuse_activation,
    normalization.fuse_normalization,
    normalization.fold_into_normalization,
    weights.fold_into_weights,
    weights.fold_pad_into_conv,
    weights.fold_input_into_weights,
)
"""Passes that make one operator of several. Results may round differently."""

COMPACT = RuleSet(weights.make_gemm, weights.fold_transpose_into_gemm)
"""Passes that save nodes in a file, and gain nothing in a compiled model."""

DEFAULT = SIMPLIFY + FUSE + COMPACT
"""What `optimize` runs."""


def optimize(
    graph: Graph, passes: Pass | Iterable[Any] | None = None, *, defaults: Iterable[Any] = DEFAULT, **options: Any
) -> Graph:
    """Return a smaller graph that computes the same. `graph` is left as it is.

    `passes` run together with `defaults`, and are tried first on each node. Other keywords go to `rewrite.drive`.
    """
    if not isinstance(graph, Graph):
        raise OptionError(f"optimize takes a graph, not {type(graph).__name__}; read a model with glassine.load")
    result, _ = ir.clone(graph)
    optimize_in_place(result, passes, defaults=defaults, **options)
    return result


def optimize_in_place(
    graph: Graph, passes: Pass | Iterable[Any] | None = None, *, defaults: Iterable[Any] = DEFAULT, **options: Any
) -> Report:
    """Do to `graph` itself what `optimize` does to a copy, and return the report of what each pass did."""
    known = list(inspect.signature(drive).parameters)[2:]
    if unknown := next((name for name in options if name not in known), None):
        raise OptionError(f'optimize has no option "{unknown}"' + did_you_mean(unknown, [*known, "passes", "defaults"]))
    # A rewrite that enables one just downstream of it costs a round, and a chain of them may run the graph's length.
    options.setdefault("max_rounds", 1000 + len(graph))
    rules, report = RuleSet(() if passes is None else passes, defaults), Report()
    while True:
        with exactness.noting_readers() as readers:
            report.extend(drive(graph, rules, **options))
        if not readers or not report.converged or readers <= set(graph.walk()):
            break
    _sort(graph)
    return report


def _sort(graph: Graph) -> None:
    """New nodes were added at the end; put them where they run."""
    graph.nodes = dict.fromkeys(ir.sort(graph))
    for node in graph:
        for region in node.regions:
            _sort(region)
