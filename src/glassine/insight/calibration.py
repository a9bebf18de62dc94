"""A model in int8, as a graph that can be saved: find the range of each layer's input, and quantise over it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from glassine import api, ir, ops
from glassine.api.source import Source
from glassine.errors import InputError
from glassine.ir import Graph, Node, Origin
from glassine.ir.origins import select_nodes
from glassine.passes import FUSE, SIMPLIFY, optimize, optimize_in_place
from glassine.passes.quantize import LAYERS, Ranges, obstacle, quantize_shortcut, quantizer

Feed = Mapping[str, Any]


def quantize(source: Any, calibration: Iterable[Feed] | None = None, *, keep_f32: str | Iterable[str] = ()) -> Graph:
    """Return a model with its matrix products and convolutions in int8, in standard ONNX operators.

    Args:
        source: Whatever `glassine.compile` takes.
        calibration: Feeds like those that the model will see, which fix the range of each layer's input. Without
            them, ranges are measured in every run.
        keep_f32: The names of nodes to leave as they are, or globs of them.
    """
    original = Source(source).graph()
    keep, graph = select_nodes(keep_f32, original), optimize(original, defaults=SIMPLIFY + FUSE)
    return quantized(graph, keep, None if calibration is None else calibrate(graph, calibration))


def quantized(graph: Graph, keep: Iterable[str], ranges: Ranges | None) -> Graph:
    """Return a quantised copy of an optimised graph."""
    result = optimize(graph, defaults=quantizer(frozenset(keep), ranges))
    if ranges:
        optimize_in_place(result, defaults=[quantize_shortcut])
    return result


def calibrate(graph: Graph, feeds: Iterable[Feed]) -> Ranges:
    """Return the range of each layer's input over `feeds`. Layers in branches and loops get none."""
    probe, _ = ir.clone(graph)
    layers = [node for node in ir.order(probe) if node.op in LAYERS and not obstacle(node)]
    for index, layer in enumerate(layers):
        for end, reduce in (("low", ops.ReduceMin), ("high", ops.ReduceMax)):
            probe.set_output(f"calibration/{index}/{end}", reduce(layer.inputs[0], keepdims=0))
    model, count = api.compile(probe), 0
    ranges: dict[tuple[Origin, ...], tuple[float, float]] = {}
    for count, feed in enumerate([feeds] if isinstance(feeds, Mapping) else feeds, 1):
        found = model.run(feed)
        for index, layer in enumerate(layers):
            low, high = (float(found[f"calibration/{index}/{end}"]) for end in ("low", "high"))
            _widen(ranges, layer, low, high, count)
    if not count:
        raise InputError("there are no calibration inputs; give some, or none at all for dynamic quantisation")
    return ranges


def _widen(ranges: dict[Any, tuple[float, float]], layer: Node, low: float, high: float, sample: int) -> None:
    if low > high:  # the tensor is empty
        return
    if not math.isfinite(high - low):
        raise InputError(f"calibration input {sample} gives {layer} values that are not finite")
    known = ranges.get(tuple(layer.origins), (low, high))
    ranges[tuple(layer.origins)] = min(low, known[0]), max(high, known[1])
