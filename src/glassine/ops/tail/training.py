"""Losses and optimiser steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from glassine.dtypes import TensorType
from glassine.errors import RunError, SchemaError, ShapeError
from glassine.ir import agree, broadcast, op
from glassine.ops.common import require_choice
from glassine.ops.nn.arrays import wide
from glassine.ops.tail._common import shape_of_rank

TRAINING = "ai.onnx.preview.training"


def _loss_type(scores: TensorType, target: TensorType, weight: TensorType | None, reduction: str) -> TensorType:
    require_choice("reduction", reduction, ("none", "sum", "mean"))
    if scores.rank < 2:
        raise ShapeError(f"the scores must have at least 2 axes, not {scores.rank}")
    batch, classes, *rest = scores.shape
    pairs = zip((batch, *rest), shape_of_rank(target, scores.rank - 1, "the target"))
    shape = tuple(agree(pair, "the sizes of the scores and the target") for pair in pairs)
    if weight is not None:
        agree((classes, *shape_of_rank(weight, 1, "the weights")), "the numbers of classes and weights")
    return scores.with_shape(shape if reduction == "none" else ())


@op
def NegativeLogLikelihoodLoss(
    log_probabilities: TensorType,
    target: TensorType,
    weight: TensorType | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> TensorType:
    """Minus the weighted log-probability of each target class. The mean divides by the sum of the weights used."""
    return _loss_type(log_probabilities, target, weight, reduction)


@NegativeLogLikelihoodLoss.reference
def _likelihood_loss(
    x: np.ndarray, target: np.ndarray, weight: np.ndarray | None = None, *, ignore_index: int | None, reduction: str
) -> np.ndarray:
    x = wide(x)
    counted = np.full(target.shape, True) if ignore_index is None else target != ignore_index
    classes = np.where(counted, target, 0)
    if (strays := classes[(classes < 0) | (classes >= x.shape[1])]).size:
        raise RunError(f"the target names class {strays[0]}, but there are {x.shape[1]}")
    weights = np.where(counted, 1 if weight is None else wide(weight)[classes], 0).astype(x.dtype)
    losses = np.where(counted, -np.take_along_axis(x, classes[:, None], 1)[:, 0] * weights, 0)
    return losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)


@op
def SoftmaxCrossEntropyLoss(
    scores: TensorType,
    labels: TensorType,
    weights: TensorType | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """The negative log-likelihood under softmax(scores) on axis 1 and, as a second output, the log-probabilities."""
    return (_loss_type(scores, labels, weights, reduction), scores)[:outputs]


@SoftmaxCrossEntropyLoss.reference
def _(scores: np.ndarray, *targets: Any, outputs: int, **attributes: Any) -> tuple[np.ndarray, ...]:
    shifted = wide(scores) - wide(scores).max(1, keepdims=True)
    # The greatest term of the sum is 1. Leaving it to log1p keeps the digits of a tiny loss.
    others = np.exp(shifted)
    np.put_along_axis(others, shifted.argmax(1, keepdims=True), 0, 1)
    log_probabilities = shifted - np.log1p(others.sum(1, keepdims=True))
    return (_likelihood_loss(log_probabilities, *targets, **attributes), log_probabilities)[:outputs]


def _groups(tensors: Sequence[Any], size: int) -> Iterator[tuple[Any, ...]]:
    """Regroup an optimiser's inputs, listed as all parameters, all gradients, then each state, by parameter."""
    count, extra = divmod(len(tensors), size)
    if extra or not count:
        raise SchemaError(f"it takes {size} tensors for each parameter, but is given {len(tensors)}")
    return (tuple(tensors[index::count]) for index in range(count))


def _by_kind(updates: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """List the results of all parameters as ONNX does: the new parameters, then each new state."""
    return tuple(result for kind in zip(*updates) for result in kind)


def _updated(tensors: Sequence[TensorType], states: int) -> tuple[TensorType, ...]:
    updates = []
    for x, gradient, *kept in _groups(tensors, 2 + states):
        new = [state.with_shape(broadcast(x.shape, gradient.shape, state.shape)) for state in kept]
        updates.append([x.with_shape(broadcast(*(state.shape for state in new))), *new])
    return _by_kind(updates)


@op(domain=TRAINING)
def Momentum(
    rate: TensorType,
    step: TensorType,
    *tensors: TensorType,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """One step of gradient descent with standard or Nesterov momentum."""
    require_choice("mode", mode, ("standard", "nesterov"))
    return _updated(tensors, states=1)


@Momentum.reference
def _(
    rate: np.ndarray, step: np.ndarray, *tensors: np.ndarray, alpha: float, beta: float, mode: str, **a: Any
) -> tuple[np.ndarray, ...]:
    updates = []
    for x, g, v in _groups(tensors, 3):
        g = g + a["norm_coefficient"] * x
        v = alpha * v + (beta if step.item() > 0 else 1) * g
        updates.append((x - rate.item() * (g + alpha * v if mode == "nesterov" else v), v))
    return _by_kind(updates)


@op(domain=TRAINING)
def Adagrad(
    rate: TensorType,
    step: TensorType,
    *tensors: TensorType,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """One step of gradient descent, scaled by the root of the summed squared gradients."""
    return _updated(tensors, states=1)


@Adagrad.reference
def _(rate: np.ndarray, step: np.ndarray, *tensors: np.ndarray, epsilon: float, **a: Any) -> tuple[np.ndarray, ...]:
    r = rate.item() / (1 + step.item() * a["decay_factor"])
    updates = []
    for x, g, h in _groups(tensors, 3):
        g = g + a["norm_coefficient"] * x
        h = h + g * g
        updates.append((x - r * g / (np.sqrt(h) + epsilon), h))
    return _by_kind(updates)


@op(domain=TRAINING)
def Adam(
    rate: TensorType,
    step: TensorType,
    *tensors: TensorType,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """One step of gradient descent on running means of the gradient and its square."""
    return _updated(tensors, states=2)


@Adam.reference
def _(
    rate: np.ndarray, step: np.ndarray, *tensors: np.ndarray, alpha: float, beta: float, epsilon: float, **a: Any
) -> tuple[np.ndarray, ...]:
    t = step.item()
    r = rate.item() * ((1 - beta**t) ** 0.5 / (1 - alpha**t) if t > 0 else 1)
    updates = []
    for x, g, v, h in _groups(tensors, 4):
        g = g + a["norm_coefficient"] * x
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        updates.append(((1 - a["norm_coefficient_post"]) * (x - r * v / (np.sqrt(h) + epsilon)), v, h))
    return _by_kind(updates)
