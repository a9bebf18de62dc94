"""Say where results break the promise about numbers."""

import contextlib

import numpy as np

from generator.liberties import Liberties
from glassine import GlassineError

SAMPLES = 200
"""An element is wrong if none of so many runs with noise moves it nearly as far."""
MARGIN = 4
PLAIN_SUMS = 4
"""A product may err this many times as much as a plain sum."""


def distance(a, b):
    """Return how far apart each pair of elements is. An infinity or a NaN is infinitely far from all but itself."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(abs(a.astype(np.float64) - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def tolerance(expected):
    """Return how far two runtimes may be apart on a model with ordinary values."""
    if expected.dtype.kind != "f":
        return 0
    sizes = np.nan_to_num(abs(expected.astype(np.float64)), posinf=0)
    return 1e-4 * sizes + 1e-5 * max(sizes.max(initial=0), 1)


def _negligible(expected):
    """Return the differences that are not worth a closer look. Huge elements excuse nothing in the others."""
    if expected.dtype.kind != "f":
        return 0
    sizes = np.where(np.isfinite(expected), abs(expected), 0).astype(np.float64)
    if (sizes == np.rint(sizes)).all():
        return 0
    return 1e-5 * (sizes + min(np.median(sizes[sizes > 0]), 1))


class Judge:
    """Compares the results of one graph with those of the NumPy references."""

    def __init__(self, graph, strict=False):
        self.graph, self.liberties = graph, Liberties(graph, strict)

    def differences(self, feed, actual):
        """Describe each output that differs by more than the promise allows."""
        values = self.liberties.values(feed)
        expected = {name: values[y] for name, y in self.graph.outputs.items()}
        gaps = {}
        for name, wanted in expected.items():
            if (actual[name].dtype, actual[name].shape) != (wanted.dtype, wanted.shape):
                gaps[name] = np.array(np.inf)
            elif not np.array_equal(actual[name], wanted):
                gap = distance(actual[name], wanted)
                gaps[name] = np.where(gap <= _negligible(wanted), 0, gap)
        for _ in range(SAMPLES):
            if not (gaps := {name: gap for name, gap in gaps.items() if gap.any()}):
                break
            with contextlib.suppress(GlassineError):  # sizes that hang on rounding may no longer fit together
                self._excuse(gaps, actual, expected, self.liberties.sample(values))
        for name, gap in gaps.items():
            if gap.any():
                yield describe(name, actual[name], expected[name], gap > 0)
        yield from self._deep_sums(values, actual)

    @staticmethod
    def _excuse(gaps, actual, expected, sample):
        for name, gap in gaps.items():
            if sample[name].shape != expected[name].shape and actual[name].dtype == expected[name].dtype:
                gaps[name] = np.array(0)  # even its size hangs on rounding
            elif (actual[name].dtype, actual[name].shape) == (expected[name].dtype, expected[name].shape):
                gaps[name] = np.where(gap <= MARGIN * distance(sample[name], expected[name]), 0, gap)

    def _deep_sums(self, values, actual):
        """Compare the error of a product of given matrices with a plain sum's, if enough elements make that sure."""
        for name, y in self.graph.outputs.items():
            operands = y.producer.inputs
            if y.producer.op.name != "MatMul" or any(x.producer.inputs or x.rank != 2 for x in operands):
                continue
            x, w = (values[each] for each in operands)
            if x.dtype != np.float32 or len(w) < 64 or values[y].size < 256 or actual[name].shape != values[y].shape:
                continue
            if not all(abs(each).max() < min(100 * abs(each).mean(dtype=np.float64), 1e15) for each in (x, w)):
                continue
            exact, plain = x.astype(np.float64) @ w, np.cumsum(x[:, :, None] * w, axis=1)[:, -1]
            ours, theirs = (np.linalg.norm(each - exact) for each in (actual[name], plain))
            if ours > PLAIN_SUMS * theirs > 0:
                yield f"{name} errs {ours / theirs:.1f} times as much as a plain sum"


def describe(name, found, wanted, wrong):
    """Say how an output differs, given which of its elements do."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{name}{list(at)} is {found[at]!s}, not {wanted[at]!s}; {wrong.sum()} of {wanted.size} elements differ"
