"""From a model's raw scores to its results. Tables of scores are narrow, so the lanes of a vector are rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, f64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    at_least,
    at_most,
    clamp,
    exp,
    kernel,
    log,
    loop,
    maximum,
    number,
    parallel,
    scratch,
    select,
    sigmoid,
    sqrt,
    target,
    variable,
)
from glassine.jit.control import forever
from glassine.jit.math import INFINITY, library

_BLOCK = 256
_NEWTON_STEPS = 6


def _vectors_of_rows(rows: Dim, cycles: int) -> Iterator[Lanes]:
    """A parallel loop over `rows`, each of which takes about so many cycles. The last vector may be partial."""
    width = target().lanes
    for task in parallel(dims.ceildiv(rows, _BLOCK), cost=dims.minimum(rows, _BLOCK) * cycles):
        start = number(task * _BLOCK)
        for row in loop(start, at_most(start + _BLOCK, rows), width):
            yield Lanes(row, width, rows - row)


def _probit(p: Number) -> Number:
    """Return the quantile of the normal distribution, by Newton's method on the logarithm of its tail."""
    p = p.to(f64)
    wanted = log(at_most(p, 1.0 - p))
    z = variable(sqrt(-2.0 * wanted))
    for _ in loop(_NEWTON_STEPS):
        tail = 0.5 * library("erfc", z * math.sqrt(0.5))
        z += (log(tail) - wanted) * tail * exp(0.5 * z * z) * math.sqrt(2 * math.pi)
    size = select(wanted == -INFINITY, INFINITY, z)
    return select(p < 0.5, -size, size)


@kernel
def transform(raw: In, y: Out, how: str, pair: str) -> None:
    """y = the scores after the transform `how`. With a `pair`, one raw score is a "margin" or a "probability"."""
    rows, classes = y.shape
    for i in _vectors_of_rows(rows, classes * (1000 if how == "PROBIT" else 3)):

        def score(j: Number | int, i: Lanes = i) -> Number:
            if not pair:
                return raw[i, j]
            return select(j == 0, -raw[i, 0] if pair == "margin" else 1.0 - raw[i, 0], raw[i, 0])

        if not how.startswith("SOFTMAX"):
            for j in loop(classes):
                y[i, j] = sigmoid(score(j)) if how == "LOGISTIC" else _probit(score(j)) if how == "PROBIT" else score(j)
            continue
        powers, whole = scratch(raw.dtype, classes, i.width), Lanes(0, i.width)
        greatest, total = (variable(number(first, raw.dtype).splat(i.width)) for first in (-INFINITY, 0.0))
        for j in loop(classes):
            powers[j, whole] = found = score(j)
            greatest.set(maximum(greatest, found))
        for j in loop(classes):
            found = powers[j, whole]
            power = exp(found - greatest)
            powers[j, whole] = power = power if how == "SOFTMAX" else select(abs(found) > 1e-7, power, 0.0)
            total += power
        for j in loop(classes):
            y[i, j] = powers[j, whole] / total


@kernel
def couple(chances: In, y: Out) -> None:
    """Turn the chances that class i beats class j, for all i < j, into a probability for each class.

    This is the second method of Wu, Lin and Weng (2004). A row that has settled is left as it is.
    """
    rows, k = y.shape
    for i in _vectors_of_rows(rows, 10 * k * k):
        q, p, qp, v = scratch(f64, k, k, i.width), scratch(f64, k, i.width), scratch(f64, k, i.width), Lanes(0, i.width)
        pair = variable(0)
        for a in loop(k):
            q[a, a, v], p[a, v] = 0.0, 1 / k
        for a in loop(k):
            for b in loop(a + 1, k):
                wins = clamp(chances[i, pair].to(f64), 1e-7, 1 - 1e-7)
                q[a, b, v] = q[b, a, v] = -wins * (1.0 - wins)
                q[a, a, v] += (1.0 - wins) * (1.0 - wins)
                q[b, b, v] += wins * wins
                pair += 1
        rounds = variable(0)
        with forever() as leave:
            pqp, worst = (variable(number(0.0, f64).splat(i.width)) for _ in range(2))
            for a in loop(k):
                qp[a, v] = 0.0
                for b in loop(k):
                    qp[a, v] += q[a, b, v] * p[b, v]
                pqp += p[a, v] * qp[a, v]
            for a in loop(k):
                worst.set(at_least(worst, abs(qp[a, v] - pqp)))
            unsettled = worst >= 0.005 / k
            leave(~unsettled.any() | (rounds >= max(100, k)))
            for a in loop(k):
                step = select(unsettled, (pqp - qp[a, v]) / q[a, a, v], 0.0)
                p[a, v] += step
                pqp.set((pqp + step * (step * q[a, a, v] + 2.0 * qp[a, v])) / ((1.0 + step) * (1.0 + step)))
                for b in loop(k):
                    qp[b, v] = (qp[b, v] + step * q[a, b, v]) / (1.0 + step)
                    p[b, v] /= 1.0 + step
            rounds += 1
        for a in loop(k):
            y[i, a] = select(pqp != pqp, pqp, p[a, v]).to(f32)
