"""The `ai.onnx.ml` tree ensembles. The classifier and the regressor are deprecated, but are what converters write."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import TensorType, f32
from glassine.errors import SchemaError
from glassine.ir import current_node, op
from glassine.ir.sizes import require_at_most, require_equal
from glassine.ops.common import require_choice
from glassine.ops.tail._common import ML, prepared
from glassine.ops.tail._forest import AGGREGATES, LEAF, MEMBER, MODES, Forest, pairs
from glassine.ops.tail._scores import TRANSFORMS, classified, label, paired, table

Floats = tuple[float, ...]
Ints = tuple[int, ...]


def _indices(values: Any, limit: float, what: str) -> np.ndarray:
    found = np.array(values, np.intp)
    if (strays := found[(found < 0) | (found >= limit)]).size:
        raise SchemaError(f"there is no {what} {strays[0]}")
    return found


def _ballots(nodes: int, targets: int, leaves: np.ndarray, ids: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's vote for each target, and whether it casts one."""
    votes, has_vote = np.zeros((nodes, targets)), np.zeros((nodes, targets), bool)
    places = leaves, _indices(ids, targets, "target")
    np.add.at(votes, places, weights)
    has_vote[places] = True
    return votes, has_vote


def _numbers(a: Mapping[str, Any], name: str) -> np.ndarray:
    """Return an attribute that is either a list of floats or, for more precision, a tensor."""
    tensor = a[f"{name}_as_tensor"]
    return np.array(a[name] if tensor is None else tensor, np.float64).ravel()


def _rows(x: TensorType, forest: Forest) -> Dim:
    rows, features = table(x)
    needed = int(forest.features.max(initial=-1, where=forest.modes != LEAF)) + 1
    require_at_most(needed, features, "its trees read {} features, but its input has {}")
    return rows


@prepared
def _forest(**a: Any) -> Forest:
    """Build the forest of a `TreeEnsemble`, with the leaves after the branches."""
    branches, leaves = len(a["nodes_featureids"]), len(a["leaf_targetids"])
    modes = _indices(a["nodes_modes"], LEAF, "mode")

    def children(side: str) -> np.ndarray:
        ids = np.add(a[f"nodes_{side}nodeids"], np.multiply(a[f"nodes_{side}leafs"], branches))
        return _indices(ids, branches + leaves, "node")

    def with_leaves(values: np.ndarray, filler: int = 0) -> np.ndarray:
        require_equal(len(values), branches, "its lists describe {} and {} nodes")
        return np.pad(values, (0, leaves), constant_values=filler)

    # Each set ends with a NaN.
    listed = np.array(() if a["membership_values"] is None else a["membership_values"], np.float64)
    ends = np.isnan(listed)
    members = pairs(np.flatnonzero(modes == MEMBER)[ends.cumsum()[~ends]], listed[~ends])
    targets = a["n_targets"] or max(a["leaf_targetids"]) + 1
    return Forest(
        _indices(a["tree_roots"], branches, "node"),
        with_leaves(modes, LEAF),
        with_leaves(_indices(a["nodes_featureids"], np.inf, "feature")),
        with_leaves(a["nodes_splits"].astype(np.float64)),
        np.stack([with_leaves(children("false")), with_leaves(children("true"))], 1),
        with_leaves(np.array(a["nodes_missing_value_tracks_true"] or [0] * branches, bool)),
        *_ballots(branches + leaves, targets, branches + np.arange(leaves), a["leaf_targetids"], a["leaf_weights"]),
        members,
    )


@op(domain=ML)
def TreeEnsemble(
    x: TensorType,
    *,
    leaf_targetids: Ints,
    leaf_weights: np.ndarray,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    n_targets: int = 0,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> TensorType:
    """For each row and target, the combined weights of the leaves that the row reaches."""
    forest = _forest(**current_node().attributes)
    require_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    require_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    return x.with_shape((_rows(x, forest), forest.votes.shape[1]))


@TreeEnsemble.reference
def _(x: np.ndarray, **a: Any) -> np.ndarray:
    transform = list(TRANSFORMS.values())[a["post_transform"]]
    return transform(_forest(**a).predict(x, AGGREGATES[a["aggregate_function"]]))


@prepared
def _listed_forest(**a: Any) -> Forest:
    """Build the forest of a classifier or a regressor, which name each node by its tree and its number in that."""
    kind = "class" if "class_ids" in a else "target"
    trees, numbers = np.array(a["nodes_treeids"], np.int64), np.array(a["nodes_nodeids"], np.int64)
    for name in ("nodeids", "modes", "featureids", "truenodeids", "falsenodeids"):
        require_equal(len(trees), len(a[f"nodes_{name}"]), "its lists describe {} and {} nodes")
    for listed in (splits := _numbers(a, "nodes_values"), a["nodes_missing_value_tracks_true"] or trees):
        require_equal(len(trees), len(listed), "its lists describe {} and {} nodes")
    if not len(trees):
        raise SchemaError("it has no trees")
    for mode in dict.fromkeys(a["nodes_modes"]):
        require_choice("a node's mode", mode, (*MODES[:MEMBER], "LEAF"))
    codes = {mode: code for code, mode in enumerate(MODES)}
    modes = np.fromiter(map(codes.__getitem__, a["nodes_modes"]), np.uint8, len(trees))
    by_name = np.argsort(names := pairs(trees, numbers), kind="stable")
    names = names[by_name]

    def find(tree_ids: Any, node_ids: Ints) -> np.ndarray:
        require_equal(len(tree_ids), len(node_ids), "it lists {} trees for {} nodes")
        wanted = pairs(np.asarray(tree_ids, np.int64), np.array(node_ids, np.int64))
        at = np.searchsorted(names, wanted, "right") - 1
        return np.where(names[at] == wanted, by_name[at], -1)

    children = np.stack([find(trees, a["nodes_falsenodeids"]), find(trees, a["nodes_truenodeids"])], 1)
    leaves = find(a[f"{kind}_treeids"], a[f"{kind}_nodeids"])
    if (children[modes != LEAF] < 0).any() or (leaves < 0).any():
        raise SchemaError("a branch or a weight names a node that is not in its tree")
    labels = a.get("classlabels_strings") or a.get("classlabels_int64s") or ()
    targets = len(labels) or a.get("n_targets") or max(a[f"{kind}_ids"]) + 1
    return Forest(
        np.unique(trees, return_index=True)[1],
        modes,
        _indices(np.where(modes == LEAF, 0, a["nodes_featureids"]), np.inf, "feature"),
        splits,
        children,
        np.array(a["nodes_missing_value_tracks_true"] or [0] * len(trees), bool),
        *_ballots(len(trees), targets, leaves, a[f"{kind}_ids"], _numbers(a, f"{kind}_weights")),
        np.zeros(0, complex),
    )


def _listed_type(x: TensorType) -> tuple[Dim, int]:
    """Check a classifier or a regressor, and return the numbers of rows and targets."""
    a = current_node().attributes
    forest = _listed_forest(**a)
    targets, bases = forest.votes.shape[1], len(_numbers(a, "base_values"))
    require_choice("post_transform", a["post_transform"], TRANSFORMS)
    if bases > 1:
        require_equal(bases, targets, "it has {} base values for {} targets")
    return _rows(x, forest), targets


def forest_of(attributes: Mapping[str, Any]) -> Forest:
    """Return the forest of any of the three operators."""
    return (_forest if "tree_roots" in attributes else _listed_forest)(**attributes)


def base_values(a: Mapping[str, Any]) -> np.ndarray:
    """Return the base value of each target of a classifier or a regressor."""
    values = _numbers(a, "base_values")
    return np.zeros(forest_of(a).votes.shape[1]) + (values if values.size else 0)


class TwoClasses(NamedTuple):
    """How to read the scores of two classes, if the trees vote for only one of them."""

    base: np.ndarray
    """The base value of each raw score. If there is a `pair`, there is only one."""
    pair: str
    transform: str
    column: int
    cut: float
    """The label is the second where the raw score in `column` is above this."""


def two_classes(a: Mapping[str, Any]) -> TwoClasses | None:
    """Return what ONNX Runtime makes of such a classifier, which ONNX leaves open, or `None` for any other."""
    forest, transform, given = forest_of(a), a["post_transform"], _numbers(a, "base_values")
    if forest.votes.shape[1] != 2 or forest.has_vote.any(0).all():
        return None
    is_probability = bool((forest.votes >= 0).all())
    cut = 0.5 * is_probability
    if forest.has_vote[:, 1].any():
        return TwoClasses(given if len(given) == 2 else np.zeros(2), "", transform, 1, cut)
    if len(given) == 2:
        return TwoClasses(np.array([given[0], 0.0]), "", transform, 0, cut)
    pair = "probability" if is_probability and transform != "LOGISTIC" else "margin"
    return TwoClasses(base_values(a)[:1], pair, "NONE" if "SOFTMAX" in transform else transform, 0, cut)


@op(domain=ML)
def TreeEnsembleRegressor(
    x: TensorType,
    *,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: tuple[str, ...],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: np.ndarray | None = None,
    n_targets: int = 0,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: np.ndarray | None = None,
    post_transform: str = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: np.ndarray | None = None,
) -> TensorType:
    """For each row and target, a base value plus the combined weights of the leaves that the row reaches."""
    require_choice("aggregate_function", aggregate_function, AGGREGATES)
    return f32[_listed_type(x)]


@TreeEnsembleRegressor.reference
def _(x: np.ndarray, **a: Any) -> np.ndarray:
    return TRANSFORMS[a["post_transform"]](_listed_forest(**a).predict(x, a["aggregate_function"]) + base_values(a))


@op(domain=ML)
def TreeEnsembleClassifier(
    x: TensorType,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: tuple[str, ...],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    base_values: Floats = (),
    base_values_as_tensor: np.ndarray | None = None,
    class_weights: Floats = (),
    class_weights_as_tensor: np.ndarray | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: tuple[str, ...] = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: np.ndarray | None = None,
    post_transform: str = "NONE",
) -> tuple[TensorType, TensorType]:
    """The best class and the scores of all, each the sum of the weights of the leaves that the row reaches.

    If two classes share one score, it speaks for the second: as its probability, or as a margin if it may be negative.
    """
    rows, classes = _listed_type(x)
    return classified(rows, classlabels_strings or classlabels_int64s, classes)


@TreeEnsembleClassifier.reference
def _(x: np.ndarray, **a: Any) -> tuple[np.ndarray, np.ndarray]:
    forest, labels = _listed_forest(**a), a["classlabels_strings"] or a["classlabels_int64s"]
    scores = forest.predict(x)
    if (two := two_classes(a)) is not None:
        scores = scores[:, : len(two.base)] + two.base
        is_second = scores[:, two.column].astype(np.float32) > two.cut
        return label(labels, is_second), TRANSFORMS[two.transform](paired(scores, two.pair))
    scores = scores + base_values(a)
    # Ties are common in a forest, and must not hang on digits that the scores do not show.
    return label(labels, scores.astype(np.float32).argmax(1)), TRANSFORMS[a["post_transform"]](scores)
