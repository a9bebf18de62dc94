"""The `ai.onnx.ml` linear models and support vector machines.

Where ONNX leaves the scores of two classes open, they are ONNX Runtime's, which the converters are written against.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from glassine.dtypes import TensorType, f32
from glassine.ir import op
from glassine.ir.sizes import require_equal
from glassine.ops.common import require_choice
from glassine.ops.tail._common import ML, prepared
from glassine.ops.tail._scores import TRANSFORMS, classified, label, logistic, table

Floats = tuple[float, ...]
Ints = tuple[int, ...]

_KERNELS: dict[str, Callable[..., np.ndarray]] = {
    "LINEAR": lambda x, v, gamma, offset, degree: x @ v.T,
    "POLY": lambda x, v, gamma, offset, degree: (gamma * x @ v.T + offset) ** degree,
    "SIGMOID": lambda x, v, gamma, offset, degree: np.tanh(gamma * x @ v.T + offset),
    "RBF": lambda x, v, gamma, offset, degree: np.exp(gamma * (2 * x @ v.T - (x * x).sum(1)[:, None] - (v * v).sum(1))),
}


@prepared
def _array(*, numbers: Floats) -> np.ndarray:
    return np.array(numbers, np.float64)


def _similarities(x: np.ndarray, vectors: Floats, kernel_type: str = "LINEAR", kernel_params: Floats = ()) -> Any:
    """Return the kernel of each row of `x` with each of the vectors, which are listed end to end."""
    rows = np.atleast_2d(x).astype(np.float64)
    return _KERNELS[kernel_type](rows, _array(numbers=vectors).reshape(-1, x.shape[-1]), *(kernel_params or (0, 0, 0)))


def _require_vectors(x: TensorType, count: int, vectors: Floats) -> None:
    features = table(x)[1]
    problem = f"its input has {{}} features, but its {count} vectors have {len(vectors)} numbers in all"
    require_equal(features * count, len(vectors), problem, features)


@op(domain=ML)
def LinearRegressor(
    x: TensorType, *, coefficients: Floats, intercepts: Floats = (), post_transform: str = "NONE", targets: int = 1
) -> TensorType:
    """x @ coefficients.T + intercepts."""
    require_choice("post_transform", post_transform, TRANSFORMS)
    _require_vectors(x, targets, coefficients)
    require_equal(len(intercepts) or targets, targets, "it has {} intercepts for {} targets")
    return f32[table(x)[0], targets]


@LinearRegressor.reference
def _(x: np.ndarray, *, coefficients: Floats, intercepts: Floats, post_transform: str, targets: int) -> np.ndarray:
    return TRANSFORMS[post_transform](_similarities(x, coefficients) + (intercepts or 0))


@op(domain=ML)
def LinearClassifier(
    x: TensorType,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: tuple[str, ...] = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[TensorType, TensorType]:
    """The best class and the scores of all, from a linear function for each class or one for two."""
    require_choice("post_transform", post_transform, TRANSFORMS)
    labels = classlabels_strings or classlabels_ints
    functions = len(intercepts) or len(labels)
    _require_vectors(x, functions, coefficients)
    if (functions, len(labels)) != (1, 2):
        require_equal(functions, len(labels), "it has {} intercepts for {} classes")
    return classified(table(x)[0], labels, len(labels))


@LinearClassifier.reference
def _(x: np.ndarray, *, coefficients: Floats, intercepts: Floats, post_transform: str, **a: Any) -> tuple[Any, Any]:
    labels = a["classlabels_strings"] or a["classlabels_ints"]
    scores = _similarities(x, coefficients) + (intercepts or 0)
    if scores.shape[1] == len(labels):
        return label(labels, scores.argmax(1)), TRANSFORMS[post_transform](scores)
    both = np.hstack([1 - scores if post_transform in ("NONE", "PROBIT") else -scores, scores])
    return label(labels, scores[:, 0] > 0), TRANSFORMS[post_transform](both)


@op(domain=ML)
def SVMRegressor(
    x: TensorType,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> TensorType:
    """A weighted sum of kernels with the support vectors or, for `one_class`, its sign."""
    require_choice("kernel_type", kernel_type, _KERNELS)
    require_choice("post_transform", post_transform, TRANSFORMS)
    _require_vectors(x, n_supports or 1, support_vectors if n_supports else coefficients)
    return f32[table(x)[0], 1]


@SVMRegressor.reference
def _(x: np.ndarray, *, coefficients: Floats, rho: Floats, n_supports: int, one_class: int, **a: Any) -> np.ndarray:
    if n_supports:
        kernels = _similarities(x, a["support_vectors"], a["kernel_type"], a["kernel_params"])
        scores = kernels @ _array(numbers=coefficients)[:, None] + rho[0]
    else:
        scores = _similarities(x, coefficients) + rho[0]
    return np.where(scores > 0, 1, -1) if one_class else TRANSFORMS[a["post_transform"]](scores)


@op(domain=ML)
def SVMClassifier(
    x: TensorType,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: tuple[str, ...] = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[TensorType, TensorType]:
    """The class that wins most contests between pairs, with the margins of those or the classes' probabilities."""
    require_choice("kernel_type", kernel_type, _KERNELS)
    require_choice("post_transform", post_transform, TRANSFORMS)
    labels, supports = classlabels_strings or classlabels_ints, sum(vectors_per_class)
    classes = len(labels)
    _require_vectors(x, supports or classes, support_vectors if supports else coefficients)
    if supports:
        require_equal(len(vectors_per_class), classes, "it has support vectors for {} classes, but {} labels")
    gives_margins = supports and not prob_a and classes != 2
    return classified(table(x)[0], labels, classes * (classes - 1) // 2 if gives_margins else classes)


def couple(chances: np.ndarray, k: int) -> np.ndarray:
    """Turn the chances that class i beats class j, for all i < j, into one probability for each of `k` classes.

    This is the second method of Wu, Lin and Weng (2004), with the stopping rule that the models were fitted under.
    """
    rows, (i, j) = len(chances), np.triu_indices(k, 1)
    wins = np.zeros((rows, k, k))
    wins[:, i, j] = chances.astype(np.float64).clip(1e-7, 1 - 1e-7)
    wins[:, j, i] = 1 - wins[:, i, j]
    q = -wins * wins.transpose(0, 2, 1)
    q[:, range(k), range(k)] = (wins * wins).sum(1)
    p = np.full((rows, k), 1 / k)

    def excess() -> np.ndarray:
        qp = np.einsum("nij,nj->ni", q, p)
        return qp - (p * qp).sum(1, keepdims=True)

    for _ in range(max(100, k)):
        unsettled = abs(excess()).max(1) >= 0.005 / k
        if not unsettled.any():
            break
        for t in range(k):
            p[:, t] -= unsettled * excess()[:, t] / q[:, t, t]
            p /= p.sum(1, keepdims=True)
    return p


@SVMClassifier.reference
def _(x: np.ndarray, *, coefficients: Floats, rho: Floats, vectors_per_class: Ints, **a: Any) -> tuple[Any, Any]:
    labels, transform = a["classlabels_strings"] or a["classlabels_ints"], TRANSFORMS[a["post_transform"]]
    if not sum(vectors_per_class):
        scores = _similarities(x, coefficients) + rho[0]
        return label(labels, scores.argmax(1)), transform(scores)
    k = len(labels)
    kernels = _similarities(x, a["support_vectors"], a["kernel_type"], a["kernel_params"])
    weights = _array(numbers=coefficients).reshape(k - 1, -1)
    spans = [slice(*span) for span in itertools.pairwise(np.cumsum([0, *vectors_per_class]))]
    sums = np.stack([kernels[:, span] @ weights[:, span].T for span in spans], 1)  # by row, class and opponent
    i, j = np.triu_indices(k, 1)
    scores = sums[:, i, j - 1] + sums[:, j, i] + rho
    votes = (np.where(scores > 0, i, j)[..., None] == np.arange(k)).sum(1)
    if a["prob_a"]:
        scores = couple(logistic(-(scores * a["prob_a"] + a["prob_b"])), k)
    elif k == 2:
        scores = np.hstack([-scores, scores])
    return label(labels, votes.argmax(1)), transform(scores)
