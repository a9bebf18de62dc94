"""What the `ai.onnx.ml` classifiers and regressors share: rows in, and transformed scores and labels out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import TensorType, f32, i64, string
from glassine.errors import SchemaError, ShapeError


def logistic(scores: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-scores))."""
    return 1 / (1 + np.exp(-scores))


def _softmax(scores: np.ndarray, counted: np.ndarray | bool = True) -> np.ndarray:
    powers = np.exp(scores - scores.max(1, keepdims=True)) * counted
    return powers / powers.sum(1, keepdims=True)


def _probit(scores: np.ndarray) -> np.ndarray:
    from statistics import NormalDist  # slow to import, and hardly any model needs it

    quantile, ends = NormalDist().inv_cdf, {0: -np.inf, 1: np.inf}
    return np.array([quantile(p) if 0 < p < 1 else ends.get(p, np.nan) for p in scores.flat]).reshape(scores.shape)


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": lambda scores: _softmax(scores, abs(scores) > 1e-7),
    "PROBIT": _probit,
}
"""By the name in `post_transform`, in the order that `TreeEnsemble` numbers them."""


def paired(scores: np.ndarray, pair: str) -> np.ndarray:
    """Give two classes a score each, if the one that they share is the second's "margin" or "probability"."""
    return np.hstack([-scores if pair == "margin" else 1 - scores, scores]) if pair else scores


def table(x: TensorType) -> tuple[Dim, Dim]:
    """Return the numbers of rows and features. A vector is one row."""
    if x.rank not in (1, 2):
        raise ShapeError(f"its input must have 1 or 2 axes, not {x.rank}")
    return x.shape[0] if x.rank == 2 else 1, x.shape[-1]


def classified(rows: Dim, labels: tuple[Any, ...], scores: int) -> tuple[TensorType, TensorType]:
    """Return the types of a classifier's labels and scores."""
    if not labels:
        raise SchemaError("it has no class labels")
    return (string if isinstance(labels[0], str) else i64)[rows], f32[rows, scores]


def label(labels: tuple[Any, ...], classes: np.ndarray) -> np.ndarray:
    """Return the label of each class number."""
    return np.array(labels, object if isinstance(labels[0], str) else np.int64)[classes.astype(np.intp)]
