"""A decoder's attention over its cache of keys and values, which is laid out `[text, head, position, feature]`.

The query heads that share a key head are taken together, one token at a time, so that they share its loads too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import f32, i64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_least,
    at_most,
    fail_if,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    tanh,
    target,
    when,
)
from glassine.jit.math import INFINITY, exp_of_negative
from glassine.kernels.attention.heads import split_scale

_KEYS = 4
"""How many keys are scored at once. Their horizontal sums share their shuffles."""

_KEYS_AHEAD = 12  # chosen on smollm2
_VECTORS = 4
_LINE = 16
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Texts:
    """How far a batch of texts has come: the position of each one's `last` token, and the `total` of the longest."""

    last: Tensor
    total: Tensor
    new: dims.Dim
    """How many tokens this run adds. They end at `last`, unless they are all there is: then they start at 0."""

    def span(self, text: Any) -> tuple[Number, Number]:
        """Return the position of a text's first new token, and its length."""
        total, count = self.total[()].to(i64), self.last[text].to(i64) + 1
        start = select(total == self.new, 0, count - self.new)
        message = "seqlens_k gives a text {} tokens, which does not fit {} new ones and a total_sequence_length of {}"
        fail_if((start < 0) | (count < 0) | (count > total), message, count, self.new, total)
        return start, count

    def fit(self, cache: Tensor) -> Number:
        """Say whether `cache` has room for all."""
        return self.total[()].to(i64) <= cache.shape[2]


@dataclass(frozen=True)
class Rotary:
    """Tables of angles by `[position, pair]`. Without `positions[text, token]`, a token's is its place in the cache."""

    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    interleaved: bool

    def turn(self, x: Tensor, y: Tensor, text: Any, token: Any, place: Number) -> None:
        """Rotate the first features of the head `x` into `y`."""
        position = place if self.positions is None else self.positions[text, token]
        known, pairs = self.cos.shape
        message = "position {} is outside the rotary tables, which hold {}"
        fail_if((position < 0) | (position >= known), message, position, known)
        for j in lanes(pairs):
            first, second = (j * 2, j * 2 + 1) if self.interleaved else (j, j + pairs)
            a, b, cos, sin = x[first], x[second], self.cos[position, j], self.sin[position, j]
            y[first], y[second] = a * cos - b * sin, a * sin + b * cos


def _move(x: Tensor, y: Tensor, rotary: Rotary | None = None, *where: Any) -> None:
    turned = 0 if rotary is None else 2 * rotary.cos.shape[1]
    if rotary is not None:
        rotary.turn(x, y, *where)
    for j in lanes(x.shape[0] - turned):
        y[j + turned] = x[j + turned]


@kernel
def extend_cache(k: In, v: In, keys: Out, values: Out, texts: Texts, rotary: Rotary | None) -> None:
    """Write the new `k` and `v`, by `[text, token, head, feature]`, into their places. Without room, do nothing."""
    count, tokens, heads, width = k.shape
    for text, token in parallel(count, tokens, cost=heads * width):
        place = texts.span(text)[0] + token
        with when(texts.fit(keys)):
            for head in loop(heads):
                _move(k[text, token, head], keys[text, head, place], rotary, text, token, place)
                _move(v[text, token, head], values[text, head, place])


@kernel
def attend_to_cache(
    q: In, keys: In, values: In, y: Out, texts: Texts, rotary: Rotary | None, *, scale: float, softcap: float,
    causal: bool, window: int,
) -> None:  # fmt: skip
    """y = softmax(scale · q kᵀ) v over the last `window` keys, or over all if that is not positive."""
    count, tokens, heads, width = q.shape
    (sharing,) = dims.fixed([heads // keys.shape[1]])
    together = _together(sharing)
    queries, scores = scratch(f32, together, width), scratch(f32, together, keys.shape[2] + _KEYS)
    cost = 200 + together * keys.shape[2] * width // target().lanes

    for text, group, token in parallel(count, heads // together, tokens, cost=cost):
        first, length = texts.span(text)
        place, head = first + token, group * together
        stop = select(texts.fit(keys), at_most(place + 1, length) if causal else length, 0)
        start = at_most(at_least(place + 1 - window, 0), stop) if window > 0 else 0
        seen = stop - start
        k, v = (cache[text, head // sharing].sliced(0, start, seen) for cache in (keys, values))
        for i in loop(together):
            _move(q[text, token, head + i], queries[i], rotary, text, token, place)
        _score(queries, k, v, scores, scale)
        for i in loop(together):
            _softmax(scores[i].sliced(0, 0, seen), softcap)
        _weigh(scores, v, y[text, token].sliced(0, head, together))


@kernel
def attend_few(
    q: In, k: In, v: In, bias: In | None, keep: In | None, y: Out, *, scale: float, zero_dead_rows: bool
) -> None:
    """Do what `blocks.attention` does, for too few queries to pay for packing the keys and values.

    The heads of `q[..., head, query, depth]` share `k[..., key, depth]` and `v[..., key, feature]`.
    """
    (*batch, sharing, tokens, depth), (keys, features) = q.shape, v.shape[-2:]
    together, (of_query, of_score) = _together(sharing), split_scale(scale)
    queries, scores = scratch(f32, together, depth), scratch(f32, together, keys + _KEYS)
    totals, sums = scratch(f32, together), scratch(f32, together, features)
    cost = 200 + together * keys * (depth + features) // target().lanes

    for *outer, group, token in parallel(*batch, sharing // together, tokens, cost=cost):
        at, first = tuple(outer), group * together
        for i in loop(together):
            for j in lanes(depth):
                queries[i, j] = q[(*at, first + i, token, j)] * of_query
        _score(queries, k[at], v[at], scores, of_score)
        for i in loop(together):
            masks = (x and x[(*at, first + i, token)] for x in (bias, keep))
            totals[i] = _exponentiate(scores[i].sliced(0, 0, keys), *masks)
        _weigh(scores, v[at], sums)
        for i in loop(together):
            alive, share = totals[i] > 0.0 if zero_dead_rows else number(keys) > 0, 1.0 / totals[i]
            for j in lanes(features):
                y[(*at, first + i, token, j)] = select(alive, sums[i, j] * share, 0.0)


def _together(sharing: int) -> int:
    """Return how many of the query heads that share a key head fit in the registers at once."""
    return max(n for n in range(1, target().registers // 8 + 1) if sharing % n == 0)


def _exponentiate(scores: Tensor, bias: Tensor | None, keep: Tensor | None) -> Number:
    """Mask the scores, turn them into weights relative to the greatest, and return the sum of those."""
    peak, total = accumulator(_LOWEST), accumulator(0.0)
    for j in lanes(scores.shape[0]):
        score = select(keep[j], scores[j], 0.0) if keep else scores[j]
        scores[j] = score = score + bias[j] if bias else score
        peak.set(at_least(peak, score))
    greatest = peak.fold(at_least)
    for j in lanes(scores.shape[0]):
        scores[j] = weight = exp_of_negative(scores[j] - greatest)
        total += weight
    return total.sum()


def _score(queries: Tensor, k: Tensor, v: Tensor, scores: Tensor, scale: float) -> None:
    """scores[i, key] = scale · queries[i] · k[key]. A last, partial set of keys repeats its last one."""
    rows: int = queries.shape[0]
    for key in loop(0, k.shape[0], _KEYS):
        lines = [k[at_most(key + n, k.shape[0] - 1)] for n in range(_KEYS)]
        for line in loop(0, _KEYS * k.shape[1], _LINE):  # a layer's cache has left L2 since the last token
            k.prefetch(key + _KEYS_AHEAD, line)
            v.prefetch(key, line, level=2)
        sums = [[accumulator(0.0) for _ in lines] for _ in range(rows)]
        for j in lanes(k.shape[1]):
            loaded = [line[j] for line in lines]
            for i, row in enumerate(sums):
                query = queries[i, j]
                for total, features in zip(row, loaded):
                    total += query * features
        for i, row in enumerate(sums):
            scores[i, Lanes(key, _KEYS)] = _sums(row) * scale


def _sums(vectors: Sequence[Number]) -> Number:
    """Return the vector of the sums of four vectors."""

    def interleave(a: Number, b: Number, run: int) -> Number:
        """Within each four lanes, add the halves of `a` and of `b`, and deal the results out in runs."""
        pattern = [(lane, side) for start in range(0, 2, run) for side in (0, 1) for lane in range(start, start + run)]
        picks = [base + lane + side * a.width for base in range(0, a.width, 4) for lane, side in pattern]
        return a.shuffle(picks, b) + a.shuffle([pick + 2 for pick in picks], b)

    a, b, c, d = (vector.snapshot() for vector in vectors)
    total = interleave(interleave(a, b, 1), interleave(c, d, 1), 2)
    while (half := total.width // 2) >= _KEYS:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total


def _softmax(scores: Tensor, softcap: float) -> None:
    peak, total = accumulator(-INFINITY), accumulator(0.0)
    for j in lanes(scores.shape[0]):
        if softcap:
            scores[j] = tanh(scores[j] / softcap) * softcap
        peak.set(at_least(peak, scores[j]))
    greatest = peak.fold(at_least)
    for j in lanes(scores.shape[0]):
        scores[j] = weight = exp_of_negative(scores[j] - greatest)
        total += weight
    share = 1.0 / total.sum()
    for j in lanes(scores.shape[0]):
        scores[j] = scores[j] * share


def _weigh(weights: Tensor, v: Tensor, y: Tensor) -> None:
    """y[i] = Σ weights[i, key] · v[key]."""
    rows: int = y.shape[0]
    for j in lanes(v.shape[1], width=_VECTORS * target().lanes):
        sums = [accumulator(0.0, width=j.width) for _ in range(rows)]
        for key in loop(v.shape[0]):
            features = v[key, j]
            for i, total in enumerate(sums):
                total += features * weights[i, key]
        for i, total in enumerate(sums):
            y[i, j] = total
