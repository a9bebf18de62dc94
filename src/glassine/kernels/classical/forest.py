"""Tree ensembles, run from tables, so that the code does not grow with the forest.

A task turns a block of rows into keys, and sends them through one tree after another. Nothing branches on the data but
the end of a descent. Whichever way a row takes to its leaves, its votes are combined in f64 and in the order of the
trees, so its result depends on nothing else.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from glassine import dims
from glassine.dtypes import f32, f64, i32, i64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    at_most,
    branch,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
)
from glassine.jit.control import forever
from glassine.jit.numbers import Index
from glassine.jit.tensor import CACHE_LINE, memory
from glassine.kernels.classical.keys import key_of

BIAS, LIMIT, COLUMN, YES, NO = range(5)
"""The fields of a node, which leads to YES if `key + BIAS <= LIMIT`. A leaf leads to itself."""
ROOT, FIRST, END, TARGET = range(4)
"""The fields of a tree: its branches are [FIRST, END), parents first, and its leaves vote from TARGET on."""

CHAINS = 8
"""How many descents are interleaved, to hide the latency of their loads. x86 has registers for no more."""
SWEPT_VECTORS = 4
"""How many vectors of rows share the loads of one branch in a sweep."""
FEW_ROWS = 12
"""Fewer rows go one by one, each through several trees at once (`benchmarks tables`)."""
PADDING = 16
"""Keys after each column, so that the columns fall in different sets of the cache."""


@dataclass(frozen=True)
class Ensemble:
    """The tables of a forest, with each COLUMN multiplied by `block + PADDING`, and how to run them."""

    nodes: Tensor
    trees: Tensor
    votes: Tensor
    features: Tensor
    aggregate: str
    block: int
    """The rows of a task."""
    most_swept: int
    """A tree with more branches than this is descended."""
    cycles: int
    """Roughly what one row costs."""

    def node(self, index: Index, field: Index) -> Number:
        """Load a field of a node. Leaves lie before branch 0."""
        return memory(self.nodes.address(index + self.votes.shape[0]), self.nodes.dtype)[field]

    def vote(self, leaf: Number, j: Index) -> Number:
        """Load a leaf's vote for the `j`th target of its tree."""
        return memory(self.votes.address(self.votes.shape[0], j), f64)[leaf.to(i64) * self.votes.shape[1]]


def _combine(total: Number, vote: Number, aggregate: str) -> Number:
    """For MIN and MAX, NaN stands for no vote."""
    if aggregate in ("SUM", "AVERAGE"):
        return total + vote
    return select((vote < total if aggregate == "MIN" else vote > total) | (total != total), vote, total)


def _descend(forest: Ensemble, keys: Tensor, roots: Sequence[Number], rows: Sequence[Index]) -> Sequence[Number]:
    """Return the leaf that each of `rows` reaches from its root."""
    chains = [variable(root) for root in roots]
    with forever() as leave:
        for _ in range(2):
            for at, row in zip(chains, rows):
                key = keys[forest.node(at, COLUMN).to(i64) + row]
                fails = key + forest.node(at, BIAS) > forest.node(at, LIMIT)
                at.set(forest.node(at, YES + fails.to(i64)))
        leave(functools.reduce(operator.and_, chains) < 0)
    return chains


def _descend_rows(forest: Ensemble, tree: Index, keys: Tensor, count: Number, reached: Tensor) -> None:
    """Find the leaves of a block of rows in a large tree, and fetch the next tree's branches meanwhile."""
    ahead = variable(forest.trees[tree, END] + forest.votes.shape[0])
    per_line = CACHE_LINE // (5 * forest.nodes.dtype.itemsize)
    for row in loop(0, count, CHAINS):
        for _ in range(CHAINS):
            forest.nodes.prefetch(ahead, level=2)
            ahead += per_line
        leaves = _descend(
            forest, memory(keys.address(row), keys.dtype), [forest.trees[tree, ROOT]] * CHAINS, range(CHAINS)
        )
        for i, leaf in enumerate(leaves):
            reached[row + i] = leaf


def _sweep_rows(forest: Ensemble, tree: Index, keys: Tensor, count: Number, reached: Tensor) -> None:
    """Find the leaves of a block of rows in a small tree: test every branch, and move on the rows that are at it."""
    width = target().lanes * 4 // keys.dtype.itemsize
    for row in loop(0, count, SWEPT_VECTORS * width):
        vectors = [Lanes(row + i * width, width) for i in range(SWEPT_VECTORS)]
        places = [variable(forest.trees[tree, ROOT].to(keys.dtype).splat(width)) for _ in vectors]
        for node in loop(forest.trees[tree, FIRST], forest.trees[tree, END]):
            bias, limit, column, yes, no = (forest.node(node, field) for field in (BIAS, LIMIT, COLUMN, YES, NO))
            for rows, at in zip(vectors, places):
                following = select(keys[rows + column.to(i64)] + bias > limit, no, yes)
                at.set(select(at == number(node, keys.dtype), following, at))
        for rows, at in zip(vectors, places):
            reached[rows] = at


def _vote_by_trees(forest: Ensemble, keys: Tensor, count: Number, totals: Tensor) -> None:
    reached, width = scratch(i32, forest.block), target().lanes // 2
    group = SWEPT_VECTORS * target().lanes
    count = (count + (group - 1)) & -group  # whatever the further rows hold, it leads to some leaf
    for tree in loop(forest.trees.shape[0]):
        for is_small in branch(forest.trees[tree, END] - forest.trees[tree, FIRST] <= forest.most_swept):
            (_sweep_rows if is_small else _descend_rows)(forest, tree, keys, count, reached)
        for j in loop(forest.votes.shape[1]):
            total = totals[forest.trees[tree, TARGET] + j]
            for row in loop(0, count, width):
                rows = Lanes(row, width)
                total[rows] = _combine(total[rows], forest.vote(reached[rows], j), forest.aggregate)


def _vote_by_rows(forest: Ensemble, keys: Tensor, count: Number, totals: Tensor) -> None:
    trees = forest.trees.shape[0]
    reached = scratch(i64, trees + CHAINS)
    for row in loop(count):
        for first in loop(0, trees, CHAINS):
            roots = [forest.trees[at_most(first + i, trees - 1), ROOT] for i in range(CHAINS)]
            for i, leaf in enumerate(_descend(forest, memory(keys.address(row), keys.dtype), roots, [0] * CHAINS)):
                reached[first + i] = leaf
        for tree in loop(trees):
            for j in loop(forest.votes.shape[1]):
                at = forest.trees[tree, TARGET] + j, row
                totals[at] = _combine(totals[at], forest.vote(reached[tree], j), forest.aggregate)


@kernel
def vote(x: In, forest: Ensemble, base: In, y: Out) -> None:
    """y[row, target] = base[target] + the combined votes of the leaves that the row reaches."""
    (rows, targets), block, columns = y.shape, forest.block, forest.features.shape[0]
    is_sum = forest.aggregate in ("SUM", "AVERAGE")
    for task in parallel(dims.ceildiv(rows, block), cost=dims.minimum(rows, block) * forest.cycles):
        start = number(task * block)
        count = at_most(rows - start, block)
        keys = scratch(forest.nodes.dtype, max(columns, 1) * (block + PADDING))
        totals = scratch(f64, targets, block + PADDING // 2)
        for j in loop(targets):
            for i in lanes(count):
                totals[j, i] = 0.0 if is_sum else float("nan")
        for is_few in branch(count < FEW_ROWS):
            for column in loop(columns):
                feature = forest.features[column]
                for row in loop(count) if is_few else lanes(count):
                    value = x[row + start, feature]
                    keys[row + column * (block + PADDING)] = key_of(value if x.dtype is f64 else value.to(f32))
            (_vote_by_rows if is_few else _vote_by_trees)(forest, keys, count, totals)
        for j in loop(targets):
            for i in lanes(count):
                total = totals[j, i] if is_sum else select(totals[j, i] != totals[j, i], 0.0, totals[j, i])
                y[i + start, j] = (total / forest.trees.shape[0] if forest.aggregate == "AVERAGE" else total) + base[j]
