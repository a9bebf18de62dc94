"""Find the part of a graph that can run on packed tokens, because its padded positions reach no output.

Tokens meet only in attention, whose mask keeps padding out. So a value may lose its padded rows if each reader treats
rows separately and may lose them too, or is masked attention, or shows which rows it reads: an *exit*.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Graph, Input, Node, Value, order
from glassine.lower.rewrites.rows.factors import NORMALIZATIONS, WORTH_SKIPPING, Factor, in_operands, in_result
from glassine.lower.rewrites.rows.narrowing import picked_by
from glassine.passes.attention import FusedAttention


class Tokens(NamedTuple):
    """Where a value has its samples and its positions. A batch that is fixed at one sample has no factor."""

    batch: Factor | None
    position: Factor


Ports: TypeAlias = dict[int, Tokens | None]
"""The inputs that vary from token to token. `None` marks one that does so only by sample, or only by position."""


class Sequences(NamedTuple):
    """A batch of sequences, and the inputs of the model from which their mask comes."""

    batch: Dim
    length: Dim
    masks: frozenset[Value]

    def at(self, axis: int) -> Tokens:
        """Return the tokens of a value that has its samples first, and its positions on `axis`."""
        return Tokens(None if self.batch == 1 else Factor(0, self.batch), Factor(axis, self.length))


@dataclass
class Region:
    """The nodes that can run on packed tokens."""

    sequences: Sequences
    tokens: dict[Node, Tokens] = field(default_factory=dict)
    """For each node that gives packed results, where they have their tokens."""
    ports: dict[Node, Ports] = field(default_factory=dict)
    """The same nodes, and attention that takes packed keys but keeps its queries as they are."""
    exits: dict[tuple[Node, int], Tokens] = field(default_factory=dict)
    """The other readers of packed results, by port."""
    obstacle: str = ""
    """What needs the padded positions of an attention, if anything."""


class Provenance:
    """What each value of a graph is computed from."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = order(graph)
        self.inputs: dict[Node, frozenset[Value]] = {}
        self.attended: set[Node] = set()
        """Attention and all that follows it. Which rows to pack must be known without these."""
        self.unbounded: set[Node] = set()
        """What follows from an input of floats with no normalisation in between."""
        for node in self.nodes:
            before = node.predecessors
            sources = (self.inputs[x.producer] for x in node.inputs if x is not None)
            self.inputs[node] = frozenset(node.outputs if node.op is Input else ()).union(*sources)
            if node.op is FusedAttention or not self.attended.isdisjoint(before):
                self.attended.add(node)
            is_float_input = node.op is Input and node.output.has_shape and node.output.dtype.is_float
            if is_float_input or (node.op not in NORMALIZATIONS and not self.unbounded.isdisjoint(before)):
                self.unbounded.add(node)

    def keys_of(self, node: Node) -> Sequences | None:
        """Return the sequences that a node attends to, if it is attention whose mask the caller gives."""
        if node.op is not FusedAttention or (bias := node.optional_input(3)) is None:
            return None
        (*batch, _, _), length, masks = node.output.shape, node.input(2).shape[-2], self.inputs[bias.producer]
        if not batch or not masks or bias.producer in self.attended or bias.shape[-1:] != (length,) or length in (0, 1):
            return None
        operands = [node.input(port) for port in range(3)]
        if any(x.rank != node.output.rank or x.shape[0] != batch[0] for x in operands) or batch[0] == 0:
            return None
        fits = operands[0].shape[:-1] == node.output.shape[:-1] and operands[1].shape[-1] == length
        return Sequences(batch[0], length, masks) if fits else None

    def is_self_attention(self, node: Node) -> bool:
        """Say whether the queries of an attention are the same tokens as its keys."""
        q, k = node.input(0), node.input(1)
        return (
            q.shape[-2] == k.shape[-1] == node.output.shape[-2] and self.inputs[q.producer] == self.inputs[k.producer]
        )


def find_region(provenance: Provenance, sequences: Sequences, *, zeroes_outputs: bool) -> Region:
    """Return what can run on the packed tokens of `sequences`. With `zeroes_outputs`, outputs need no padding."""
    layers = [node for node in provenance.nodes if provenance.keys_of(node) == sequences]
    tokens, ports = _follow(provenance, sequences, layers)
    region, needs = Region(sequences), dict[Node, str]()
    keyed = {node: _keys_and_values(node, sequences) for node in layers}

    def need_of(user: Node, port: int, found: Tokens) -> str | None:
        if (region.ports.get(user) or keyed.get(user, {})).get(port) == found:
            return None
        if _is_exit(provenance, sequences, user, port, found):
            return None
        return needs[user] if ports.get(user, {}).get(port) == found else f"{user} reads the padded positions"

    for node, found in reversed(tokens.items()):
        names = [name for value in node.outputs for name in value.exports if not zeroes_outputs]
        reasons = [
            f'the padded positions are in the output "{name}"; padding="skip" gives zeros there' for name in names
        ]
        reasons += filter(None, (need_of(*use, found) for value in node.outputs for use in value.uses))
        if reasons:
            needs[node] = reasons[0]
        else:
            region.tokens[node], region.ports[node] = found, ports[node]
    region.obstacle = next((needs[node] for node in reversed(layers) if node in needs), "")
    if not any(node in region.tokens for node in layers):
        return Region(sequences, obstacle=region.obstacle or "its attention has other queries than keys")
    for node, found in region.tokens.items():
        for user, port in (use for value in node.outputs for use in value.uses):
            if user not in region.tokens and keyed.get(user, {}).get(port) == found:
                region.ports[user] = keyed[user]
            elif region.ports.get(user, {}).get(port) != found:
                region.exits[user, port] = found
    _extend_backward(provenance, region)
    return region


def selector_of(node: Node, port: int) -> Value | None:
    """Return the operand of a Mul or a Where that can keep input `port` out, from before it was broadcast."""
    if node.op not in (ops.Mul, ops.Where) or (node.op is ops.Where and port == 0):
        return None
    selector = node.input(0 if node.op is ops.Where else 1 - port)
    while selector.producer.op is ops.Expand or (selector.producer.op is ops.Cast and node.op is ops.Mul):
        selector = selector.producer.input(0)
    return selector if selector.has_shape else None


def indexed_axes(node: Node) -> range:
    """Return the axes of its data that a gather's indices choose from, or that it walks along with them."""
    if node.op is ops.Gather:
        return range(axis := node.attributes["axis"] % node.input(0).rank, axis + 1)
    width = node.input(1).shape[-1] if node.op is ops.GatherND else None
    return range(node.attributes["batch_dims"] + width) if isinstance(width, int) else range(0)


def _is_exit(provenance: Provenance, sequences: Sequences, user: Node, port: int, tokens: Tokens) -> bool:
    """Say whether a reader shows which tokens it depends on, before any attention has run."""
    x, (batch, position) = user.input(port), tokens
    if not user.outputs or not user.output.has_shape or (batch and batch.axis > position.axis):
        return False
    token_axes = {factor.axis for factor in tokens if factor}
    if dims.prod(x.shape[axis] for axis in token_axes) != sequences.batch * sequences.length:
        return False
    if batch and batch.axis == position.axis and batch.outer != 1:
        return False
    if port == 0 and (picked := picked_by(user)):
        return picked.factor == position
    if port == 0 and user.op in (ops.Gather, ops.GatherND):
        axes = indexed_axes(user)
        chooses_tokens = position.axis in axes and all(axis in token_axes or x.shape[axis] == 1 for axis in axes)
        return chooses_tokens and user.input(1).producer not in provenance.attended
    selector = selector_of(user, port)
    if selector is None or selector.producer in provenance.attended or user.output.shape != x.shape:
        return False
    by_token = tuple(size if axis in token_axes else 1 for axis, size in enumerate(x.shape))
    fits = (*[1] * (x.rank - selector.rank), *selector.shape) == by_token
    return fits and bool(provenance.inputs[selector.producer])


def _keys_and_values(node: Node, sequences: Sequences) -> Ports:
    return {1: sequences.at(node.output.rank - 1), 2: sequences.at(node.output.rank - 2)}


def _follow(
    provenance: Provenance, sequences: Sequences, layers: list[Node]
) -> tuple[dict[Node, Tokens], dict[Node, Ports]]:
    """Follow the tokens forward from each self-attention, through the nodes that treat them separately."""
    tokens: dict[Node, Tokens] = {}
    ports: dict[Node, Ports] = {}
    for node in provenance.nodes:
        if node in layers:
            if provenance.is_self_attention(node) and not node.control_predecessors and not node.control_successors:
                tokens[node] = sequences.at(node.output.rank - 2)
                ports[node] = {0: tokens[node], **_keys_and_values(node, sequences)}
            continue
        given = [(port, tokens[x.producer]) for port, x in enumerate(node.inputs) if x and x.producer in tokens]
        for port, (batch, position) in given[:1]:
            samples, positions = batch and in_result(node, port, batch), in_result(node, port, position)
            if positions and bool(samples) == bool(batch) and (found := _ports(node, Tokens(samples, positions))):
                tokens[node], ports[node] = Tokens(samples, positions), found
    return tokens, ports


def _ports(node: Node, tokens: Tokens) -> Ports | None:
    """Find the tokens of the results in the inputs. `None` if `node` mixes them."""
    positions = in_operands(node, tokens.position)
    samples: Mapping[int, Factor] | None = in_operands(node, tokens.batch) if tokens.batch else {}
    if positions is None or samples is None:
        return None
    whole = [port for port in positions if port in samples or not tokens.batch]
    ports: Ports = dict.fromkeys([*positions, *samples])
    ports |= {port: Tokens(samples.get(port), positions[port]) for port in whole}
    return ports if len(whole) == len(ports) or node.op.has("elementwise") else None


def _extend_backward(provenance: Provenance, region: Region) -> None:
    """Add the products that only the region reads, such as those that give the first queries, keys and values."""
    tokens: dict[Node, Tokens] = {}
    ports = dict(region.ports)
    for node in reversed(provenance.nodes):
        if node not in ports and not any(value.exports for value in node.outputs):
            wishes = {ports.get(user, {}).get(port) for value in node.outputs for user, port in value.uses}
            if len(wishes) == 1 and (wish := wishes.pop()) and (found := _ports(node, wish)):
                tokens[node], ports[node] = wish, found
    for node, wish in reversed(tokens.items()):
        if node.op in WORTH_SKIPPING or any(before in region.tokens for before in node.predecessors):
            region.tokens[node], region.ports[node] = wish, ports[node]
