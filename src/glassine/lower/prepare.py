"""Get a graph ready for scheduling: place the bets, simplify, and spell out what has no kernel of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from glassine.errors import GraphError, UnsupportedError
from glassine.ir import Graph, Input, Node, clone, order
from glassine.ir.foreign import FrameworkOp, effective_type
from glassine.ir.order import has_side_effects
from glassine.lower.arithmetic import Rounding
from glassine.lower.sizes import freeze, infer_and_guard, keep_guards, regions, unify
from glassine.lower.table import choose, not_computable, operands
from glassine.passes import FUSE, SIMPLIFY, optimize_in_place
from glassine.passes.attention import ATTENTION
from glassine.passes.exactness import sensitive_origins
from glassine.passes.quantize import quantizer
from glassine.passes.weights import fold_pad_into_conv
from glassine.rewrite import Report, RuleSet, drive, rule

CPU_RULES: list[Any] = []
"""Rewrites that only pay on this backend. The modules that hold lowerings add theirs."""


def refuse_unsupported(graph: Graph) -> None:
    """Raise one error that lists every operator that cannot run."""
    missing: Counter[str] = Counter()
    for node in (node for each in regions(graph) for node in order(each)):
        if node.op.has("back_edge"):
            raise GraphError(f"{node} closes a cycle, and a graph with back edges cannot be compiled; use Loop")
        if node.op is not Input and "cpu" not in node.op.kernels and node.op.decompose is None:
            domain = node.attributes["domain"] if node.op is FrameworkOp else node.op.domain
            missing[".".join(filter(None, (domain, effective_type(node))))] += 1
    if missing:
        listed = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in missing.items())
        raise UnsupportedError(
            f"the model uses operators that glassine cannot run: {listed}\n"
            "hint: register them with glassine.ir.op, or rewrite them with a pass"
        )


def fold_defaults(graph: Graph) -> None:
    """Bet that no input with a default is overridden."""
    for value in list(graph.inputs):
        if (default := value.producer.attributes["default"]) is not None:
            graph.replace_uses(value, graph.add_constant(default))
            graph.erase(value.producer)


def prepare(
    source: Graph,
    backend: str,
    user_passes: Iterable[Any],
    general: bool,
    precision: str = "f32",
    keep_f32: Collection[str] = (),
    strict: bool = False,
) -> Graph:
    """Return a rewritten copy of `source`."""
    own = RuleSet(user_passes)
    if not len(own):
        refuse_unsupported(source)

    def is_native(node: Node) -> bool:
        return not isinstance(choose(node, backend), str)

    @rule(reach=0)
    def decompose(node: Node) -> Any:
        """Spell an operator with no kernel in ones that have."""
        if node.op.decompose is None or is_native(node):
            return None
        if "cpu" in node.op.kernels and (not all(x.has_shape for x in operands(node)) or not_computable(node)):
            return None  # its parts would be NumPy steps as well
        if "cpu" in node.op.kernels and node.symbols:
            return None  # its parts would name its sizes anew, and the guards on them would be lost
        return node.op.decompose(*node.inputs, **node.attributes)

    def simplified(optimistic: bool) -> Graph:
        graph = clone(source)[0]
        graph.facts.optimistic = optimistic
        if not general:
            fold_defaults(graph)
        if backend == "reference":
            graph.info["reports"] = [drive(graph, own)] if len(own) else []
            refuse_unsupported(graph)
            infer_and_guard(graph)
            return graph
        unify(graph)
        portable = SIMPLIFY + (fold_pad_into_conv if strict else FUSE)
        graph.info["reports"] = [optimize_in_place(graph, own, defaults=portable)]
        refuse_unsupported(graph)
        graph.info["rounding"] = Rounding(strict, sensitive_origins(graph))
        if precision == "int8":
            graph.info["reports"].append(optimize_in_place(graph, defaults=quantizer(keep_f32)))
        graph.info["reports"].append(optimize_in_place(graph, defaults=SIMPLIFY + CPU_RULES + decompose))
        unify(graph)
        return graph

    # A lost bet starts the run again, which side effects would not forgive; and NumPy's regions check no bets.
    graph = simplified(backend != "reference" and not general and not any(map(has_side_effects, source)))
    interpreted = (node for each in regions(graph) for node in each if node.regions and not is_native(node))
    if graph.facts.optimistic and any(interpreted):
        graph = simplified(False)
    if backend != "reference":
        graph.info["reports"].append(Report(journal=freeze(graph, is_native)))
        if not strict:
            graph.info["reports"].append(drive(graph, ATTENTION, reinfer=False))
        for each in regions(graph):
            keep_guards(each)
    return graph
