"""Pack the real tokens of a padded batch end to end, and run the layers on those alone.

Which tokens are real is read in each run from what attention adds to its scores, so it does not matter how a model
spells its mask. Each sample keeps one span of positions: from the first to the last that a query can see or an exit
reads. If a query in that span sees no key, the model may give it a mean of all values, and the sample is kept whole.

A packed value has the axes of the original, with one sample whose positions are those of all the spans.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim, Shape
from glassine.dtypes import boolean
from glassine.ir import Graph, Node, Value
from glassine.lower.native.attention.packed import FindSpans, PackedAttention
from glassine.lower.rewrites.rows.demand import Provenance, Region, Tokens, find_region, indexed_axes, selector_of
from glassine.lower.rewrites.rows.editing import Editor
from glassine.lower.rewrites.rows.narrowing import picked_by
from glassine.lower.settings import Settings
from glassine.ops.common import replaced
from glassine.passes.attention import FusedAttention
from glassine.passes.duplicates import merge_duplicates
from glassine.rewrite import Rewrite, drive

_VISIBLE = np.float32(-1000)
"""A query sees a key whose bias is at least this."""

_HIDDEN, _HIDDEN_AT_ANY_SCORE = np.float32(-9000), np.float32(-1e30)
"""A bias this low hides a key. Older models add -10000, which is enough for scores that follow a normalisation."""


def skip_padding(graph: Graph, settings: Settings) -> tuple[list[Rewrite], list[str]]:
    """Rewrite `graph` to skip padding. Return the journal, and a sentence for each mask on what became of it."""
    journal: list[Rewrite] = []
    verdicts: list[str] = []
    zeroes_outputs = settings.padding == "skip"
    if not any(node.op is FusedAttention and node.optional_input(3) for node in graph):
        why = "strict=True fuses no attention" if settings.strict else "there is no fused attention with a mask"
        return [], [f"No padding is skipped: {why}."] * zeroes_outputs
    journal += drive(graph, merge_duplicates, reinfer=False).journal  # fusion made a bias for each layer
    provenance = Provenance(graph)
    for sequences in dict.fromkeys(filter(None, map(provenance.keys_of, provenance.nodes))):
        region = find_region(provenance, sequences, zeroes_outputs=zeroes_outputs)
        names = " and ".join(f'"{x.name}"' for x in graph.inputs if x in sequences.masks)
        if not region.tokens:
            verdicts.append(f"The padding that {names} marks is computed: {region.obstacle}.")
            continue
        layers = sum(node.op is FusedAttention for node in region.ports)
        rest = f", but not in the others: {region.obstacle}" if region.obstacle else ""
        verdicts.append(f"The padding that {names} marks is skipped in {layers} layer{'s' * (layers > 1)}{rest}.")
        journal += (Rewrite("skip_padding", tuple(node.origins), erased=1, added=1) for node in region.ports)
        _Packer(graph, provenance, region, zeroes_outputs).rewrite()
        journal += drive(graph, merge_duplicates, reinfer=False).journal  # each layer packed its own tables
        provenance = Provenance(graph)
    return journal, verdicts or ["No padding is skipped: no input masks the keys of attention."] * zeroes_outputs


class _Packer(Editor):
    """Rewrites one region."""

    def __init__(self, graph: Graph, provenance: Provenance, region: Region, zeroes_outputs: bool) -> None:
        super().__init__(graph)
        self.nodes, self.region = provenance.nodes, region
        self.grid = region.sequences.batch, region.sequences.length
        layers = [node for node in self.nodes if node in region.ports and node.op is FusedAttention]
        layers = [node for node in layers if 1 in region.ports[node]]
        unbounded = any(node.input(port).producer in provenance.unbounded for node in layers for port in (0, 1))
        hidden = _HIDDEN_AT_ANY_SCORE if unbounded and not zeroes_outputs else _HIDDEN
        self.layers = set(layers)
        with self.on_behalf_of(layers[0].input(3).producer):
            masks = {node: (node.input(3), node.output.rank) for node in layers}
            by_mask = {mask: self._blind(*mask) for mask in dict.fromkeys(masks.values())}
            blind = {node: by_mask[mask] for node, mask in masks.items()}
            self.real = _any_of([self._seen(*mask, hidden) for mask in by_mask])
            # Queries that stay as they are lie in no span, so one that is blind makes the whole sample needed.
            needed = [_greatest(found, [1]) for node, found in blind.items() if node not in region.tokens]
            needed += (self._read_by(*use, tokens) for use, tokens in region.exits.items())
            kept = self.expand(_any_of([self.real, *needed]), self.grid)
            packed_blind = self.expand(_any_of([blind[node] for node in layers if node in region.tokens]), self.grid)
            self.places, self.spans, self.rows = FindSpans(kept, packed_blind)
        self.binders |= dict.fromkeys(self.places.producer.symbols, self.places.producer)
        self.count = self.places.shape[1]
        self.packed: dict[tuple[Value, Tokens], Value] = {}

    def rewrite(self) -> None:
        region = self.region
        for node in (node for node in self.nodes if node in region.ports):
            operands = {port: self._operand(node, port, tokens) for port, tokens in region.ports[node].items()}
            tokens = region.tokens.get(node)
            if node in self.layers:
                results: tuple[Value, ...] = (self._attend(node, operands),)
            else:
                results = self.repeat(node, operands, self._packed_shape(node.output.shape, region.tokens[node]))
            for old, new in zip(node.outputs, results):
                if tokens is None:
                    self.graph.replace_uses(old, new)
                else:
                    self.packed[old, tokens] = new
                    self._leave(old, tokens)
        self.sweep()

    def _attend(self, node: Node, operands: dict[int, Value]) -> Value:
        inputs = (operands.get(port, node.optional_input(port)) for port in range(5))
        with self.on_behalf_of(node):
            result: Value = PackedAttention(*inputs, self.spans, packed_queries=0 in operands, **node.attributes)
        result.producer.name = node.name
        return result

    # Which tokens are needed. Each of these gives booleans that broadcast to [sample, position].

    def _seen(self, bias: Value, rank: int, hidden: np.float32) -> Value:
        """Find the keys that some query can see."""
        bias = self.reshape(bias, (*[1] * (rank - bias.rank), *bias.shape))
        highest = _greatest(bias, range(1, rank - 1))
        return ops.Not(ops.LessOrEqual(self.reshape(highest, (bias.shape[0], bias.shape[-1])), hidden))

    def _blind(self, bias: Value, rank: int) -> Value:
        """Find the queries that see no key, in some head."""
        bias = self.reshape(bias, (*[1] * (rank - bias.rank), *bias.shape))
        blind = ops.Not(ops.GreaterOrEqual(_greatest(bias, [rank - 1]), _VISIBLE))
        return self.reshape(_greatest(blind, range(1, rank - 2)), (bias.shape[0], bias.shape[-2]))

    def _read_by(self, user: Node, port: int, tokens: Tokens) -> Value:
        """Find the tokens that an exit reads."""
        if (selector := selector_of(user, port)) is not None:
            chosen = self.reshape(selector if selector.dtype is boolean else ops.Cast(selector, to=boolean), self.grid)
            return ops.Not(chosen) if port == 2 else chosen
        # Let the exit choose from the numbers of the tokens, and mark those that it chose.
        x, picked = user.input(0), picked_by(user)
        grid = (1, self.grid[1]) if picked else self.grid
        numbers = ops.Range(np.int64(0), self.sizes(dims.prod(grid)), np.int64(1))
        if picked:
            chosen = picked.pick.take(numbers, 0)
        else:
            axes = {*indexed_axes(user), *(factor.axis for factor in tokens if factor)}
            numbers = self.reshape(numbers, [size if axis in axes else 1 for axis, size in enumerate(x.shape)])
            chosen = user.op(numbers, user.input(1), **user.attributes)
        chosen = self.reshape(chosen, [chosen.tensor.size])
        no, yes = (self.graph.add_constant(np.array(flag)) for flag in (False, True))
        marked = ops.ScatterElements(self.expand(no, [dims.prod(grid)]), chosen, self.expand(yes, chosen.shape))
        return self.reshape(marked, grid)

    # Into the region, and out of it.

    def _operand(self, node: Node, port: int, tokens: Tokens | None) -> Value:
        x = node.input(port)
        key = x, tokens or self.region.tokens[node]
        with self.on_behalf_of(x.producer):
            if tokens is None:
                shape, axes = node.output.shape, [factor.axis for factor in key[1] if factor]
                own = (*[1] * (len(shape) - x.rank), *x.shape)
                return self._pack(self.expand(x, [shape[i] if i in axes else n for i, n in enumerate(own)]), key[1])
            if key not in self.packed:
                self.packed[key] = self._pack(*key)
        return self.packed[key]

    def _pack(self, x: Value, tokens: Tokens) -> Value:
        shape, perm = _apart(x.shape, tokens)
        rows = ops.GatherND(_transposed(self.reshape(x, shape), perm), self.places)
        return self.reshape(_transposed(rows, np.argsort(perm).tolist()), self._packed_shape(x.shape, tokens))

    def _leave(self, old: Value, tokens: Tokens) -> None:
        """Unpack a value for its readers outside the region. It no longer stands for the user's value."""
        whole: Value | None = None
        for user, port in [use for use in old.uses if use in self.region.exits]:
            with self.on_behalf_of(user):
                if port == 0 and (picked := picked_by(user)):
                    rows = self._unpack(old, tokens, picked.pick.take(self.rows, 1))
                    self.graph.replace_uses(user.output, self.reshape(rows, user.output.shape))
                    continue
                whole = whole or self.reshape(self._unpack(old, tokens, self.rows), old.shape)
                user.set_input(port, whole)
        if old.exports:
            with self.on_behalf_of(old.producer):
                zeroed = self.reshape(self._unpack(old, tokens, self.rows, self.real), old.shape)
            for name in list(old.exports):
                self.graph.set_output(name, zeroed)

    def _unpack(self, old: Value, tokens: Tokens, rows: Value, real: Value | None = None) -> Value:
        """Give `rows[sample, position]` of a packed value, with its factors apart, and zeros where not `real`."""
        shape, perm = _apart(old.shape, tokens)
        rest = [shape[axis] for axis in perm[2:]]
        packed_shape = replaced(replaced(shape, perm[0], 1), perm[1], self.count)
        packed = _transposed(self.reshape(self.packed[old, tokens], packed_shape), perm)
        result = ops.Gather(self.reshape(packed, [self.count, *rest]), rows, axis=0)
        if real is not None:
            result = ops.Where(
                self.reshape(real, [*real.shape, *[1] * len(rest)]), result, np.zeros((), old.dtype.numpy)
            )
        return _transposed(result, np.argsort(perm).tolist())

    def _packed_shape(self, shape: Shape, tokens: Tokens) -> Shape:
        sizes = list(shape)
        for factor in filter(None, tokens):
            sizes[factor.axis] = dims.floordiv(sizes[factor.axis], factor.size)
        sizes[tokens.position.axis] *= self.count
        return tuple(sizes)


def _apart(shape: Shape, tokens: Tokens) -> tuple[Shape, list[int]]:
    """Give the samples and the positions axes of their own. Return that shape, and the order that puts those first."""
    sizes: list[Dim] = [] if tokens.batch else [1]
    places = [0, 0]
    for axis, size in enumerate(shape):
        done: Dim = 1
        here = [(which, factor) for which, factor in enumerate(tokens) if factor and factor.axis == axis]
        for which, factor in sorted(here, key=lambda pair: dims.estimate(pair[1].outer)):
            sizes += [] if factor.outer == done else [dims.floordiv(factor.outer, done)]
            places[which], done = len(sizes), factor.outer * factor.size
            sizes.append(factor.size)
        sizes += [] if here and size == done else [dims.floordiv(size, done)]
    return tuple(sizes), [*places, *(axis for axis in range(len(sizes)) if axis not in places)]


def _transposed(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else ops.Transpose(x, perm=tuple(perm))


def _greatest(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis for axis in axes if x.shape[axis] != 1]
    return ops.ReduceMax(x, axes, keepdims=1) if axes else x


def _any_of(flags: Sequence[Value]) -> Value:
    return functools.reduce(ops.Or, dict.fromkeys(flags))
