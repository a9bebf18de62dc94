"""Decision trees as flat arrays, which all rows descend together, one level at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from glassine.errors import RunError

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
"""The tests, in the order that `TreeEnsemble` numbers them."""
MEMBER, LEAF = MODES.index("BRANCH_MEMBER"), MODES.index("LEAF")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""The ways to combine the trees' votes, in the order that `TreeEnsemble` numbers them."""

_VOTES_AT_ONCE = 1 << 18
"""Rows go through in batches of about this many votes, so that memory does not grow with rows times trees."""


def pairs(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return node + 1j * value, also for an infinite value."""
    return np.stack([nodes, values], -1).astype(np.float64).view(complex)[..., 0]


@dataclass(frozen=True, eq=False)
class Forest:
    """The arrays after `roots` have an entry for each node, leaves included."""

    roots: np.ndarray
    modes: np.ndarray
    features: np.ndarray
    splits: np.ndarray
    children: np.ndarray  # [nodes, 2]: where to go if the test fails, and if it holds
    missing_holds: np.ndarray
    votes: np.ndarray  # [nodes, targets]
    has_vote: np.ndarray  # [nodes, targets]
    members: np.ndarray  # node + 1j * value, for each value in the set of each node that tests membership

    @cached_property
    def tests(self) -> list[int]:
        """The modes that the branches use."""
        return np.unique(self.modes[self.modes != LEAF]).tolist()

    def predict(self, x: np.ndarray, aggregate: str = "SUM") -> np.ndarray:
        """Return the combined votes of the trees: [rows, targets]. Integers are compared as f32."""
        x = np.atleast_2d(x if x.dtype.kind == "f" else x.astype(np.float32))
        step = max(_VOTES_AT_ONCE // max(len(self.roots) * self.votes.shape[1], 1), 1)
        batches = (x[start : start + step] for start in range(0, max(len(x), 1), step))
        return np.concatenate([self._combine(self._descend(batch), aggregate) for batch in batches])

    def _descend(self, x: np.ndarray) -> np.ndarray:
        """Return the leaf that each row reaches in each tree: [trees, rows]."""
        reached = np.repeat(self.roots, len(x))
        starts, flat = np.tile(np.arange(len(x)) * x.shape[1], len(self.roots)), x.ravel()
        moving, nodes = np.arange(len(reached)), reached
        has_missing = np.isnan(flat).any()
        for _ in range(len(self.modes) + 1):
            branching = np.flatnonzero(self.modes[nodes] != LEAF)
            if not branching.size:
                return reached.reshape(len(self.roots), len(x))
            moving, nodes, starts = moving[branching], nodes[branching], starts[branching]
            values = flat[starts + self.features[nodes]]
            holds = self._test(self.tests[0], nodes, values)
            for mode in self.tests[1:]:
                holds = np.where(self.modes[nodes] == mode, self._test(mode, nodes, values), holds)
            if has_missing:
                holds |= np.isnan(values) & self.missing_holds[nodes]
            reached[moving] = nodes = self.children.ravel()[2 * nodes + holds]
        raise RunError("one of its trees has a cycle")

    def _test(self, mode: int, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        if mode == MEMBER:
            return np.isin(pairs(nodes, values), self.members)
        return _COMPARISONS[mode](values, self.splits[nodes])

    def _combine(self, leaves: np.ndarray, aggregate: str) -> np.ndarray:
        votes = self.votes[leaves]
        if aggregate in ("SUM", "AVERAGE"):
            return votes.sum(0) / (max(len(leaves), 1) if aggregate == "AVERAGE" else 1)
        cast = self.has_vote[leaves]
        best = (
            votes.min(0, where=cast, initial=np.inf)
            if aggregate == "MIN"
            else votes.max(0, where=cast, initial=-np.inf)
        )
        return np.where(cast.any(0), best, 0)
