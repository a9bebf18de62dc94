"""Rewrites that make convolutions cheaper on a CPU."""

from __future__ import annotations

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32, i8, i32
from glassine.ir import Node, Value
from glassine.kernels.elementwise.formula import Call, Literal, Stored, Term
from glassine.lower.auction import Context
from glassine.lower.obstacles import ports
from glassine.lower.operators import ByteConv, ExpandedConv
from glassine.ops.nn.spelling import constant
from glassine.ops.nn.window import sliding_window
from glassine.rewrite import RuleSet, rule

_ACTIVATIONS = (
    ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Relu, ops.LeakyRelu, ops.Clip, ops.Sigmoid, ops.HardSigmoid, ops.HardSwish,
    ops.Tanh, ops.Erf, ops.Gelu, ops.Softplus, ops.Mish,
)  # fmt: skip
_MOST_TERMS = 16

# Where computing the wide image row by row pays, measured on MobileNetV2 and EfficientNet-B0.
_LEAST_WIDTH = 14
_MOST_CHANNELS = 128
_MOST_EXTENT = 5


@rule(ops.Cast, reach=2)
def narrow_depthwise_weights(node: Node) -> Value | None:
    """Weights that turn out to fit in a byte can use a dot product instruction, which gives integers at once."""
    sums = node.input(0).producer
    if sums.op is not ByteConv or node.attributes["to"] is not i32 or not sums.output.has_one_use:
        return None
    x, w, fill = (sums.input(port) for port in range(3))
    if w.dtype is not f32 or w.constant is None or w.array.min() < -128 or w.array.max() > 127:
        return None
    return ByteConv(x, constant(w.array, w, i8), fill, **sums.attributes)


@rule(ops.Concat, reach=1)
def rejoin_split(node: Node) -> Value | None:
    """All the parts of a Split, in order, are its input, which can then be written straight into the concatenation."""
    parts = list(node.inputs)
    for at, part in enumerate(parts):
        if part is None or part.producer.op is not ops.Split or not part.has_shape:
            continue
        split, count = part.producer, len(part.producer.outputs)
        is_same_axis = (split.attributes["axis"] - node.attributes["axis"]) % part.rank == 0
        if is_same_axis and tuple(parts[at : at + count]) == tuple(split.outputs):
            return ops.Concat(*parts[:at], split.input(0), *parts[at + count :], **node.attributes)
    return None


def _is_plain(node: Node) -> bool:
    """Say whether `node` is a convolution of f32 with constant weights."""
    if node.op is not ops.Conv or not all(x.has_shape and x.dtype is f32 for x in ports(node)):
        return False
    return all(x is None or (x.constant is not None and x.array.size > 0) for x in node.inputs[1:])


def _is_expansion(node: Node) -> bool:
    """Say whether `node` is a pointwise convolution to more channels."""
    if not _is_plain(node) or node.attributes["group"] != 1:
        return False
    filters, channels, *taps = dims.fixed(node.input(1).shape)
    window = sliding_window(node.input(0).shape[2:], taps, **node.attributes)
    is_pointwise = {*taps, *window.strides} == {1} and {*window.begins, *window.ends} == {0}
    return is_pointwise and channels <= min(filters, _MOST_CHANNELS)


def _activation(reader: Node) -> tuple[Node, tuple[Term, ...]] | None:
    """Return the node and the formula that give the image of `reader`, if nothing else needs their values."""
    places: dict[Value, int] = {}
    terms: list[Term] = []

    def place(value: Value, depth: int) -> int:
        if value not in places:
            node = value.producer
            term: Term = Stored()
            if value.constant is not None and value.array.size == 1 and value.dtype is f32:
                term = Literal(value.array.item(), f32)
            elif node.op in _ACTIVATIONS and depth < _MOST_TERMS:
                arguments = tuple(x and place(x, depth + 1) for x in node.inputs)
                term = Call(node.op.name, arguments, tuple(node.attributes.items()))
            places[value] = len(terms)
            terms.append(term)
        return places[value]

    place(reader.input(0), 0)
    sources = [value for value, term in zip(places, terms) if isinstance(term, Stored)]
    inner = [value for value, term in zip(places, terms) if not isinstance(term, Literal)]
    nodes = {reader, *(value.producer for value in inner)}
    if len(sources) != 1 or len(terms) > _MOST_TERMS or sources[0].type != reader.input(0).type:
        return None
    if any(value.exports or not nodes.issuperset(value.consumers) for value in inner):
        return None
    return sources[0].producer, tuple(terms)


def convolutions(context: Context) -> RuleSet:
    """Return the rules for convolutions."""

    @rule(ops.Conv, reach=4)
    def expand_row_by_row(node: Node) -> Value | str | None:
        """The wide image between a pointwise and a depthwise convolution need never be in memory."""
        if not _is_plain(node) or node.input(0).rank != 4:
            return None
        (filters, channels, *taps), geometry = dims.fixed(node.input(1).shape), dict(node.attributes)
        if channels != 1 or geometry.pop("group") != filters or not (found := _activation(node)):
            return None
        expansion, activation = found
        if not _is_expansion(expansion) or context.precision(expansion) == "bf16":
            return None
        window = sliding_window(node.input(0).shape[2:], taps, **geometry)
        if dims.estimate(node.input(0).shape[-1]) < _LEAST_WIDTH or max(dims.fixed(window.extents)) > _MOST_EXTENT:
            return "its image is too small, or its window too large, to compute the convolution before it row by row"
        del geometry["kernel_shape"]
        bias, offsets = (x.optional_input(2) or constant(np.zeros(filters), x.output) for x in (node, expansion))
        operands = expansion.input(0), node.input(1), bias, expansion.input(1), offsets
        return ExpandedConv(*operands, activation=activation, group=filters, **geometry)

    fusions = [] if context.settings.backend == "onednn" else [expand_row_by_row]
    return RuleSet(narrow_depthwise_weights, rejoin_split, fusions)
