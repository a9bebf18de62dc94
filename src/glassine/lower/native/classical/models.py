"""Spell trees, linear models and support vector machines in operators that have kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import DType, f32, f64, i64
from glassine.ir import Node, Value
from glassine.lower.native.classical.operators import Couple, Scores, SquaredDistances, Votes
from glassine.lower.native.classical.tables import pack
from glassine.ops.tail._forest import AGGREGATES, Forest
from glassine.ops.tail._scores import TRANSFORMS
from glassine.ops.tail.lookups import Words
from glassine.ops.tail.trees import base_values, forest_of, two_classes
from glassine.rewrite import RuleSet, rule

_UNKNOWN_RANK = "the rank of its input is unknown"


def cast(x: Value, dtype: DType) -> Value:
    """Return `x` in `dtype`."""
    return x if x.dtype is dtype else ops.Cast(x, to=dtype)


def _rows(x: Value, dtype: DType = f32) -> Value:
    """Return the input as a table. A vector is one row."""
    return cast(x if x.rank == 2 else ops.Unsqueeze(x, np.array([0])), dtype)


def _floats(numbers: Sequence[float] | float) -> np.ndarray:
    return np.array(numbers, np.float32)


def _transformed(raw: Value, transform: str, pair: str = "") -> Value:
    return raw if transform == "NONE" and not pair else Scores(raw, transform=transform, pair=pair)


def _labels(a: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(a["classlabels_strings"] or a.get("classlabels_int64s") or a["classlabels_ints"])


def _best(scores: Value, labels: tuple[Any, ...]) -> Value:
    """Return the label of each row's first greatest score."""
    best = ops.ArgMax(scores, axis=1, keepdims=0)
    if isinstance(labels[0], str):
        return Words(best, words=labels)
    return best if labels == tuple(range(len(labels))) else ops.Gather(np.array(labels, np.int64), best)


def _either(scores: Value, column: int, cut: float, labels: tuple[Any, ...]) -> Value:
    """Return the second label where a column of the scores is above `cut`, and the first elsewhere."""
    if scores.shape[1] != 1:
        scores = ops.Slice(scores, np.array([column]), np.array([column + 1]), np.array([1]))
    is_second = ops.Greater(ops.Squeeze(scores, np.array([1])), _floats(cut))
    if isinstance(labels[0], str):
        return Words(cast(is_second, i64), words=labels)
    return ops.Where(is_second, np.array(labels[1], np.int64), np.array(labels[0], np.int64))


def _votes(x: Value, trees: Forest, aggregate: str, base: np.ndarray, to: DType = f32) -> Value | str:
    if not x.has_shape:
        return _UNKNOWN_RANK
    compared = f64 if x.dtype is f64 else f32
    packed = pack(trees, compared.numpy, 0.0 if aggregate in ("SUM", "AVERAGE") else np.nan)
    if packed is None:
        return "one of its trees has a cycle"
    return Votes(_rows(x, compared), trees=trees, packed=packed, aggregate=aggregate, base=base, to=to)


@rule(ops.TreeEnsemble, reach=0)
def compile_tree_ensemble(node: Node) -> Value | str:
    """Votes, then the post-transform."""
    x, a, trees = node.input(0), node.attributes, forest_of(node.attributes)
    base, to = np.zeros(trees.votes.shape[1]), f64 if x.dtype is f64 else f32
    raw = _votes(x, trees, AGGREGATES[a["aggregate_function"]], base, to)
    return raw if isinstance(raw, str) else cast(_transformed(raw, list(TRANSFORMS)[a["post_transform"]]), x.dtype)


@rule(ops.TreeEnsembleRegressor, reach=0)
def compile_tree_regressor(node: Node) -> Value | str:
    """Votes, then the post-transform."""
    a = node.attributes
    raw = _votes(node.input(0), forest_of(a), a["aggregate_function"], base_values(a))
    return raw if isinstance(raw, str) else _transformed(raw, a["post_transform"])


@rule(ops.TreeEnsembleClassifier, reach=0)
def compile_tree_classifier(node: Node) -> tuple[Value, Value] | str:
    """Votes, then the label and the post-transform."""
    a, two = node.attributes, two_classes(node.attributes)
    raw = _votes(node.input(0), forest_of(a), "SUM", base_values(a) if two is None else two.base)
    if isinstance(raw, str):
        return raw
    if two is None:
        return _best(raw, _labels(a)), _transformed(raw, a["post_transform"])
    return _either(raw, two.column, two.cut, _labels(a)), _transformed(raw, two.transform, two.pair)


def _linear(x: Value, coefficients: Sequence[float], count: int, intercepts: Sequence[float]) -> Value:
    product = ops.MatMul(_rows(x), _floats(coefficients).reshape(count, -1).T)
    return product + _floats(intercepts) if intercepts else product


@rule(ops.LinearRegressor, reach=0)
def compile_linear_regressor(node: Node) -> Value | str:
    """A product, then the post-transform."""
    x, a = node.input(0), node.attributes
    if not x.has_shape:
        return _UNKNOWN_RANK
    return _transformed(_linear(x, a["coefficients"], a["targets"], a["intercepts"]), a["post_transform"])


@rule(ops.LinearClassifier, reach=0)
def compile_linear_classifier(node: Node) -> tuple[Value, Value] | str:
    """A product, then the label and the post-transform."""
    x, a = node.input(0), node.attributes
    if not x.has_shape:
        return _UNKNOWN_RANK
    labels, transform = _labels(a), a["post_transform"]
    raw = _linear(x, a["coefficients"], len(a["intercepts"]) or len(labels), a["intercepts"])
    if raw.shape[1] == len(labels):
        return _best(raw, labels), _transformed(raw, transform)
    pair = "probability" if transform in ("NONE", "PROBIT") else "margin"
    return _either(raw, 0, 0.0, labels), _transformed(raw, transform, pair)


def _similarities(x: Value, count: int, a: Mapping[str, Any]) -> Value:
    """Return the kernel of each row with each of the `count` support vectors."""
    vectors, kind = _floats(a["support_vectors"]).reshape(count, -1), a["kernel_type"]
    gamma, offset, degree = map(_floats, a["kernel_params"] or (0, 0, 0))
    if kind == "RBF":
        return ops.Exp(SquaredDistances(_rows(x), vectors=vectors) * np.asarray(-gamma))
    products = ops.MatMul(_rows(x), vectors.T)
    if kind == "LINEAR":
        return products
    return ops.Pow(products * gamma + offset, degree) if kind == "POLY" else ops.Tanh(products * gamma + offset)


@rule(ops.SVMRegressor, reach=0)
def compile_svm_regressor(node: Node) -> Value | str:
    """A weighted sum of similarities, then its sign or the post-transform."""
    x, a = node.input(0), node.attributes
    if not x.has_shape:
        return _UNKNOWN_RANK
    terms = _similarities(x, a["n_supports"], a) if a["n_supports"] else x
    raw = _linear(terms, a["coefficients"], 1, a["rho"][:1])
    if a["one_class"]:
        return ops.Where(ops.Greater(raw, _floats(0)), _floats(1), _floats(-1))
    return _transformed(raw, a["post_transform"])


@rule(ops.SVMClassifier, reach=0)
def compile_svm_classifier(node: Node) -> tuple[Value, Value] | str:
    """One product gives the margins of all contests between two classes, and another counts each class's wins."""
    x, a = node.input(0), node.attributes
    if not x.has_shape:
        return _UNKNOWN_RANK
    labels, transform, supports = _labels(a), a["post_transform"], sum(a["vectors_per_class"])
    k = len(labels)
    if not supports:
        raw = _linear(x, a["coefficients"], k, a["rho"][:1])
        return _best(raw, labels), _transformed(raw, transform)
    if k < 2:
        return "it has only one class"
    coefficients, owners = _floats(a["coefficients"]).reshape(k - 1, -1), np.arange(k).repeat(a["vectors_per_class"])
    i, j = np.triu_indices(k, 1)
    weights = coefficients[j - 1] * (owners == i[:, None]) + coefficients[i] * (owners == j[:, None])
    raw = ops.MatMul(_similarities(x, supports, a), weights.T) + _floats(a["rho"])
    # Class c has won against all c earlier classes, until a positive margin moves that win.
    unit = np.eye(k, dtype=np.float32)
    wins = ops.MatMul(cast(ops.Greater(raw, _floats(0)), f32), unit[i] - unit[j]) + np.arange(k, dtype=np.float32)
    if a["prob_a"]:
        raw = Couple(ops.Sigmoid(-(raw * _floats(a["prob_a"]) + _floats(a["prob_b"]))), classes=k)
    return _best(wins, labels), _transformed(raw, transform, "margin" if k == 2 and not a["prob_a"] else "")


MODELS = RuleSet(
    compile_tree_ensemble,
    compile_tree_regressor,
    compile_tree_classifier,
    compile_linear_regressor,
    compile_linear_classifier,
    compile_svm_regressor,
    compile_svm_classifier,
)
