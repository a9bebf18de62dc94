"""Pack a forest into the tables that its kernel reads.

Every branch becomes the same test, whether a key lies in a range. Ranges wrap around, and the key of NaN lies between
those of the two infinities, so "at most t, or missing" is one range too. A set of values becomes a chain of branches.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from glassine.kernels.classical.forest import BIAS, COLUMN, LIMIT, TARGET, YES
from glassine.kernels.classical.keys import keys_of
from glassine.ops.tail._forest import LEAF, MEMBER, Forest

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ = range(6)


class Tables(NamedTuple):
    """A packed forest. Branches have the numbers from 0 up, and leaves the negative ones."""

    nodes: np.ndarray  # [leaves + branches, 5]
    trees: np.ndarray  # [trees, 4]
    votes: np.ndarray  # [leaves, the most targets that one tree spans]
    features: np.ndarray  # the feature in each column
    depth: int
    is_shared: bool
    """Whether some node belongs to two trees, so that FIRST and END mean nothing."""


class _Nodes(NamedTuple):
    """The nodes of the forest, and after them the further links of the chains."""

    low: np.ndarray
    high: np.ndarray
    features: np.ndarray
    children: np.ndarray  # [nodes, 2]: YES and NO
    is_leaf: np.ndarray


def pack(forest: Forest, dtype: np.dtype, abstention: float) -> Tables | None:
    """Return the tables for inputs of `dtype`, or `None` if a tree has a cycle. `abstention` stands for no vote."""
    nodes, count = _ranges(forest, dtype), len(forest.roots)
    if (found := _levels(nodes, forest.roots)) is None:
        return None
    levels, owners, last_owners = found
    is_reached = owners < count
    is_shared = bool((owners != last_owners)[is_reached].any())
    listed = np.flatnonzero(is_reached)
    listed = listed[np.lexsort((levels[listed], owners[listed], ~nodes.is_leaf[listed]))]
    leaves, branches = np.split(listed, [np.count_nonzero(nodes.is_leaf[listed])])
    numbers = np.zeros(len(owners), np.int64)
    numbers[listed] = np.arange(-len(leaves), len(branches))

    features, columns = np.unique(nodes.features[branches], return_inverse=True)
    table = np.zeros((len(listed), 5), nodes.low.dtype)
    least, tests = np.iinfo(table.dtype).min, table[len(leaves) :]
    tests[:, BIAS], tests[:, LIMIT] = least - nodes.low[branches], (nodes.high - nodes.low)[branches] + least
    tests[:, COLUMN], tests[:, YES:] = columns, numbers[nodes.children[branches]]
    table[: len(leaves), YES:] = numbers[leaves, None]

    targets, votes = _votes(forest, leaves, np.zeros_like(leaves) if is_shared else owners[leaves], abstention)
    bounds = np.searchsorted(owners[branches], np.arange(count + 1))
    trees = np.stack([numbers[forest.roots], bounds[:-1], bounds[1:], targets], 1)
    if is_shared:
        trees[:, TARGET] = targets[0]
    return Tables(table, trees, votes, features.astype(np.int64), int(levels[listed].max()), is_shared)


def _bracket(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of the nearest numbers of `dtype` that are at most, and at least, `values`."""
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype)
    keys = keys_of(nearest)
    return keys - (nearest > values), keys + (nearest < values)


def _ranges(forest: Forest, dtype: np.dtype) -> _Nodes:
    """Give each branch the range of keys for which its test holds."""
    modes, missing, is_void = forest.modes, forest.missing_holds, np.isnan(forest.splits)
    below, above = _bracket(forest.splits, dtype)
    never, nan = (below.dtype.type(limit) for limit in (np.iinfo(below.dtype).min, np.iinfo(below.dtype).max))
    is_less = modes <= _LT
    least = np.where(is_void, nan - 1, np.where(modes == _GTE, above, below + 1))
    most = np.where(is_void, never, np.where(modes == _LEQ, below, above - 1))
    low = np.where(is_less, np.where(missing, nan, never), least)
    high = np.where(is_less, most, np.where(missing, nan, nan - 1))
    children = np.where((modes == _NEQ)[:, None], forest.children, forest.children[:, ::-1])

    # The tests of equality: each has a list of keys.
    sets = np.flatnonzero((modes >= _EQ) & (modes <= MEMBER))
    single, with_nan = sets[(modes[sets] != MEMBER) & ~is_void[sets]], sets[missing[sets] & (modes[sets] != _NEQ)]
    below, above = _bracket(np.concatenate([forest.splits[single], forest.members.imag]), dtype)
    is_exact = below == above
    heads = np.concatenate([np.concatenate([single, forest.members.real.astype(np.intp)])[is_exact], with_nan])
    keys = np.concatenate([below[is_exact], np.full(len(with_nan), nan)])[by_head := np.argsort(heads, kind="stable")]
    heads = heads[by_head]
    is_link = np.diff(heads, prepend=-1) == 0
    places = np.where(is_link, len(modes) + np.cumsum(is_link) - 1, heads)
    low[sets] = high[sets] = never
    copied = np.concatenate([np.arange(len(modes)), heads[is_link]])
    nodes = _Nodes(*(field[copied] for field in (low, high, forest.features, children, modes == LEAF)))
    nodes.low[places] = nodes.high[places] = keys
    nodes.children[places[:-1][is_link[1:]], 1] = places[is_link]
    return nodes


def _levels(nodes: _Nodes, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the longest path to each node and the first and the last tree that reach it, unless there is a cycle."""
    size = len(nodes.is_leaf)
    levels, first, last = np.zeros(size, np.intp), np.full(size, len(roots)), np.full(size, -1)
    np.minimum.at(first, roots, np.arange(len(roots)))
    np.maximum.at(last, roots, np.arange(len(roots)))
    waiting = np.bincount(nodes.children[~nodes.is_leaf].ravel(), minlength=size)
    ready, level = np.flatnonzero(waiting == 0), 0
    while (parents := ready[~nodes.is_leaf[ready]]).size:
        children, level = nodes.children[parents].ravel(), level + 1
        np.minimum.at(first, children, first[parents].repeat(2))
        np.maximum.at(last, children, last[parents].repeat(2))
        np.subtract.at(waiting, children, 1)
        ready = np.sort(children[waiting[children] == 0])
        ready = ready[np.diff(ready, prepend=-1) != 0]
        levels[ready] = level
    return None if waiting.any() else (levels, first, last)


def _votes(forest: Forest, leaves: np.ndarray, owners: np.ndarray, abstention: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each tree's first target, and each leaf's votes from there on. A boosted tree has only one target."""
    count, targets = len(forest.roots), forest.votes.shape[1]
    voters, voted = np.nonzero(forest.has_vote[leaves])
    first, last = np.full(count, targets - 1), np.zeros(count, np.intp)
    np.minimum.at(first, owners[voters], voted)
    np.maximum.at(last, owners[voters], voted)
    width = max(int((last - first).max()), 0) + 1
    first = np.minimum(first, targets - width)
    votes = np.full((len(leaves), width), abstention)
    votes[voters, voted - first[owners[voters]]] = forest.votes[leaves[voters], voted]
    return first, votes
