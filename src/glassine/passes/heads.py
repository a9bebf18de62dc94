"""Recognise grouped heads: keys and values that a model repeats, so that several query heads can share each."""

from __future__ import annotations

from dataclasses import dataclass

from glassine.ir import Node, Value
from glassine.ops import Div, Expand, Mul, Reshape, Squeeze, Tile, Transpose, Unsqueeze
from glassine.ops.nn.spelling import size
from glassine.ops.shapes import permutation
from glassine.ops.spelling import reshape, vector


@dataclass(frozen=True)
class RepeatedHeads:
    """A value `[..., head, row, column]` in which each run of `times` heads is the same."""

    source: Value
    """The heads before they were repeated, as `[..., head, 1, row, column]`."""
    times: int
    steps: tuple[tuple[Node, Value], ...]
    """The scalings and transpositions since then, each with the operand that holds the heads."""

    @staticmethod
    def behind(value: Value) -> RepeatedHeads | None:
        """Return how `value` comes from fewer heads, if it does."""
        steps: list[tuple[Node, Value]] = []
        x = value
        while x.has_shape and x.rank >= 3 and (inner := _same_matrices(x)) is not None:
            steps[:0] = [] if x.producer.op is Reshape else [(x.producer, inner)]
            x = inner
        if x.producer.op not in (Expand, Tile) or not x.has_shape or x.rank < 4 or x is value:
            return None
        source, (*batch, heads, times, rows, columns) = x.producer.input(0), x.shape
        if not isinstance(heads, int) or not isinstance(times, int) or heads < 1 or times < 2 or not source.has_shape:
            return None
        is_repeat = source.shape == (*batch, heads, 1, rows, columns) and value.shape[:-2] == (*batch, heads * times)
        return RepeatedHeads(source, times, tuple(steps)) if is_repeat else None

    def once(self) -> Value:
        """Build the value with each head only once."""
        x = Squeeze(self.source, [-3])
        for node, heads in self.steps:
            if node.op is Transpose:
                x = Transpose(x, perm=swap_last(x.rank))
            else:
                x = node.op(*(x if each is heads else _scalar(each) for each in filter(None, node.inputs)))
        return x


def repeat_heads(x: Value, times: int) -> Value:
    """Return `x[..., head, row, column]` with each head so many times in a row. The count of heads must be fixed."""
    *batch, heads, rows, columns = (size(x, axis) for axis in range(x.rank))
    assert isinstance(heads, int)
    return reshape(Expand(Unsqueeze(x, [-3]), vector(times, 1, 1)), *batch, heads * times, rows, columns)


def swap_last(rank: int) -> tuple[int, ...]:
    """Return the permutation that transposes each matrix."""
    return (*range(rank - 2), rank - 1, rank - 2)


def _scalar(x: Value) -> Value:
    return reshape(x) if x.rank else x


def _same_matrices(value: Value) -> Value | None:
    """Return x if `value` is its matrices in the same order, each at most scaled or transposed."""
    node = value.producer
    if node.op not in (Reshape, Transpose, Mul, Div) or not all(x and x.has_shape for x in node.inputs):
        return None
    x = node.input(0)
    if node.op is Reshape:
        return x if x.shape[-2:] == value.shape[-2:] else None
    if node.op is Transpose:
        return x if tuple(permutation(node.attributes["perm"], x.rank)) == swap_last(x.rank) else None
    pairs = (x, node.input(1)), (node.input(1), x)
    return next((x for x, factor in pairs if factor.tensor.size == 1 and x.shape == value.shape), None)
