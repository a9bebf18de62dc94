"""The first stage: simplify the graph, and spell it in the operators that have kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from glassine.dtypes import Type
from glassine.errors import GraphError, UnsupportedError
from glassine.ir import Graph, Input, Node, clone, order
from glassine.ir.foreign import FrameworkOp, effective_type
from glassine.ir.order import has_side_effects
from glassine.jit.launch import compiling_for
from glassine.lower.auction import Context
from glassine.lower.choice import context_for
from glassine.lower.native import classical
from glassine.lower.native.rounded import stored_in_bfloat16
from glassine.lower.obstacles import not_computable, ports
from glassine.lower.promise import Rounding
from glassine.lower.rewrites.constants import convert_constants, view_constants, widen_constants
from glassine.lower.rewrites.convolutions import convolutions
from glassine.lower.rewrites.dequantize import quantized_patterns
from glassine.lower.rewrites.integer import integer_products
from glassine.lower.rewrites.layers import layers
from glassine.lower.rewrites.merged_heads import MERGED_HEADS
from glassine.lower.rewrites.narrow import in_float32
from glassine.lower.rewrites.projections import merged_projections
from glassine.lower.rewrites.requantize import requantization
from glassine.lower.rewrites.row_bytes import ROW_QUANTIZATION
from glassine.lower.rewrites.rows.narrowing import compute_picked_rows
from glassine.lower.rewrites.rows.padding import skip_padding
from glassine.lower.rewrites.scan import scan_as_loop
from glassine.lower.rewrites.sizes import count_as_range, freeze, infer_and_guard, keep_guards, regions, unify
from glassine.lower.settings import Settings
from glassine.onednn.library import library
from glassine.passes import FUSE, SIMPLIFY, optimize_in_place
from glassine.passes.attention import fuse_attention, transpose_batched_matrices
from glassine.passes.exactness import sensitive_origins
from glassine.passes.folding import precompute_constants
from glassine.passes.quantize import quantizer
from glassine.passes.upsampling import convolve_before_upsampling
from glassine.passes.weights import fold_pad_into_conv
from glassine.rewrite import Report, RuleSet, drive, rule
from glassine.rewrite.rules import Rule

_REASSOCIATIONS = RuleSet(
    precompute_constants, transpose_batched_matrices, MERGED_HEADS, fuse_attention, convolve_before_upsampling
)
"""The rules that run once sizes are settled, unless the compile is strict."""


@dataclass(frozen=True)
class Rewritten:
    """A graph as kernels are chosen for it."""

    graph: Graph
    settings: Settings
    declared: tuple[Type | None, ...]
    """The types that the model gives the inputs which are left."""
    rounding: Rounding
    reports: list[Report]
    """What each round of rules did."""
    padding: tuple[str, ...] = ()
    """For each mask, a sentence on whether its padding is skipped, and why not."""


def cpu_rules(context: Context, rounding: Rounding) -> RuleSet:
    """Return the rules that only pay on this back end, in the order in which they are tried on a node."""
    return RuleSet(
        view_constants,
        widen_constants,
        SIMPLIFY,
        convert_constants,
        scan_as_loop,
        integer_products(),
        quantized_patterns(rounding),
        in_float32(context, rounding),
        requantization(rounding),
        ROW_QUANTIZATION,
        layers(rounding),
        convolutions(context),
        classical.RULES,
        _decomposition(context),
    )


def rewrite(source: Graph, settings: Settings) -> Rewritten:
    """Return a rewritten copy of `source`, which is left as it is."""
    if settings.backend == "onednn":
        library()  # or it says what to install
    own, context = RuleSet(settings.passes), context_for(settings)
    if not len(own):
        _refuse_unsupported(source)

    def is_native(node: Node) -> bool:
        return not isinstance(context.choose(node), str)

    with compiling_for(settings.target):
        if settings.backend == "reference":
            return _as_it_is(source, settings, own)
        # A failed assumption starts the run again, which side effects would not forgive. NumPy's regions check none.
        assumes = not settings.general and not any(map(has_side_effects, source))
        result = _simplified(source, context, own, assumes)
        if assumes and any(node.regions and not is_native(node) for each in regions(result.graph) for node in each):
            result = _simplified(source, context, own, False)
        result.reports.append(Report(journal=freeze(result.graph, is_native)))
    if not settings.strict:
        result.reports.append(drive(result.graph, _REASSOCIATIONS, reinfer=False))
    with compiling_for(settings.target):
        result = _without_unread_rows(result, is_native)
    if settings.backend != "onednn":  # it wants its operands dense
        result.reports.append(drive(result.graph, merged_projections(context), reinfer=False))
    if settings.precision == "bf16" and settings.target.has_tiles:
        with compiling_for(settings.target):
            result.reports.append(drive(result.graph, stored_in_bfloat16(context, result.rounding), reinfer=False))
    for each in regions(result.graph):
        keep_guards(each)
    return result


def _without_unread_rows(result: Rewritten, is_native: Callable[[Node], bool]) -> Rewritten:
    for each in regions(result.graph):
        keep_guards(each)
    narrowed = compute_picked_rows(result.graph, is_native)
    packed, verdicts = skip_padding(result.graph, result.settings)
    return replace(result, reports=[*result.reports, Report(journal=narrowed + packed)], padding=tuple(verdicts))


def _simplified(source: Graph, context: Context, own: RuleSet, assumes: bool) -> Rewritten:
    settings = context.settings
    graph, declared = _copy(source, settings, assumes)
    unify(graph)
    portable = view_constants + count_as_range + SIMPLIFY + (fold_pad_into_conv if settings.strict else FUSE)
    reports = [optimize_in_place(graph, own, defaults=portable)]
    _refuse_unsupported(graph)
    rounding = Rounding(settings.strict, sensitive_origins(graph))
    if settings.precision == "int8":
        reports.append(optimize_in_place(graph, defaults=quantizer(settings.keep_f32)))
    reports.append(optimize_in_place(graph, defaults=cpu_rules(context, rounding)))
    unify(graph)
    return Rewritten(graph, settings, declared, rounding, reports)


def _as_it_is(source: Graph, settings: Settings, own: RuleSet) -> Rewritten:
    graph, declared = _copy(source, settings, False)
    reports = [drive(graph, own)] if len(own) else []
    _refuse_unsupported(graph)
    infer_and_guard(graph)
    return Rewritten(graph, settings, declared, Rounding(), reports)


def _copy(source: Graph, settings: Settings, assumes: bool) -> tuple[Graph, tuple[Type | None, ...]]:
    """Return a copy and the types of its inputs. Unless it is to be general, inputs with a default become constants."""
    graph = clone(source)[0]
    graph.facts.optimistic = assumes
    for value in () if settings.general else list(graph.inputs):
        if (default := value.producer.attributes["default"]) is not None:
            graph.replace_uses(value, graph.add_constant(default))
            graph.erase(value.producer)
    return graph, tuple(value.type for value in graph.inputs)


def _decomposition(context: Context) -> Rule:
    @rule(reach=0)
    def decompose(node: Node) -> Any:
        """Spell an operator with no kernel in ones that have."""
        if node.op.decompose is None or not isinstance(context.choose(node), str):
            return None
        if "cpu" in node.op.kernels and (not all(x.has_shape for x in ports(node)) or not_computable(node)):
            return None  # its parts would be NumPy steps as well
        if "cpu" in node.op.kernels and node.symbols:
            return None  # its parts would name its sizes anew, and the guards on them would be lost
        return node.op.decompose(*node.inputs, **node.attributes)

    return decompose


def _refuse_unsupported(graph: Graph) -> None:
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
        hints = "".join(f"\nhint: {hint}" for hint in dict.fromkeys(map(_advice, missing)))
        raise UnsupportedError(f"the model uses operators that glassine cannot run: {listed}{hints}")


def _advice(operator: str) -> str:
    """Say what to do about an operator that cannot run, given its name with its domain."""
    domain, _, name = operator.rpartition(".")
    if domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc"):
        return (
            f"ONNX Runtime writes the domain {domain} when it saves a model optimised for one machine; "
            "use the original model, or save it with ORT_ENABLE_EXTENDED in place of ORT_ENABLE_ALL"
        )
    if domain == "com.microsoft" and name in ("BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling"):
        return (
            f"{name} wraps a whole generation loop around a decoder; export the decoder, and any encoder, "
            "as models of their own, and choose each token in Python"
        )
    if domain == "com.microsoft" and name in ("MoE", "QMoE"):
        return f"{name} is a fused mixture of experts; export its router and experts in standard operators"
    return "register them with glassine.ir.op, or rewrite them with a pass"
