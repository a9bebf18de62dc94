"""The algebra of Winograd's minimal filtering: Toom-Cook transforms, in floats or in exact integers.

A tile of m outputs of an r-tap filter needs m + r - 1 products instead of m·r, on each axis. Inputs and filter are
evaluated at that many points and multiplied there, and the outputs are interpolated back.

In floats this rounds a few times worse than the direct sum. For bytes it is exact. The points are whole numbers, so
the evaluations fit in 16 bits. Interpolation would need fractions, so it gives a `multiple` of each output, modulo 2³²,
and `divided` recovers the output from that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.jit import Number, number
from glassine.jit.control import unravel

POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
"""For each size of tile, the points beside zero and infinity; each is used with both signs. Chosen for accuracy."""

WHOLE_POINTS = {4: (1,), 6: (1, 2)}
"""The same for bytes. With more points, their evaluations would outgrow 16 bits."""


class Matrices(NamedTuple):
    """The transforms along one axis, which give `multiple` times the convolution."""

    of_input: np.ndarray
    of_filter: np.ndarray
    of_output: np.ndarray
    multiple: int = 1


@dataclass(frozen=True)
class Axis:
    """How one spatial axis is tiled.

    The window is dealt out to *phases* of so many `taps`, which count as further channels: it is cut into `segments`,
    and each of those has a phase for every step of the stride. An axis that is summed directly has a single point, and
    a segment for each tap.
    """

    points: int
    taps: int
    segments: int
    stride: int
    dilation: int
    begin: Dim
    size: Dim  # of the output
    exact: bool = False

    @property
    def steps(self) -> int:
        """The phases of one segment."""
        return self.stride if self.points > 1 else 1

    @property
    def phases(self) -> int:
        """The phases of the window."""
        return self.segments * self.steps

    @property
    def gap(self) -> int:
        """How far apart the outputs of a tile lie. With dilation, tiles interleave."""
        return self.dilation if self.points > 1 else 1

    @property
    def outputs(self) -> int:
        """The outputs of one tile."""
        return self.points - self.taps + 1

    @property
    def count(self) -> Dim:
        """The number of tiles."""
        return dims.ceildiv(self.size, self.outputs * self.gap) * self.gap

    @property
    def matrices(self) -> Matrices:
        """The transforms."""
        return _matrices(self.points, self.taps, self.exact)

    def start(self, tile: Any) -> Any:
        """Return the first output of a tile."""
        run, phase = unravel(number(tile), (dims.MAX_SIZE, self.gap))
        return run * (self.outputs * self.gap) + phase

    def source(self, start: Any, phase: Any, point: Any) -> Any:
        """Return the position of one input of the tile whose first output is `start`."""
        segment, step = unravel(phase, (self.segments, self.steps))
        tap = (segment * self.taps + point) * self.steps + step
        return start * self.stride + tap * self.dilation - self.begin

    def evaluate(self, x: Sequence[Number]) -> list[Number]:
        """Transform inputs. The rows for p and -p differ only in the sign of their odd terms."""
        matrix = self.matrices.of_input
        results = [_combine(matrix[0], x)]
        for row in matrix[1:-1:2]:
            even, odd = _combine(row[0::2], x[0::2]), _combine(row[1::2], x[1::2])
            results += [even + odd, even - odd]
        return [*results, _combine(matrix[-1], x)]

    def interpolate(self, x: Sequence[Number]) -> list[Number]:
        """Transform products. Even outputs need only the sum of those at p and -p, and odd ones their difference."""
        pairs = list(zip(x[1:-1:2], x[2:-1:2]))
        folded = [[x[0], *(a + b for a, b in pairs), x[-1]], [x[0], *(a - b for a, b in pairs), x[-1]]]
        rows = self.matrices.of_output
        return [_combine([row[0], *row[1:-1:2], row[-1]], folded[index % 2]) for index, row in enumerate(rows)]


@functools.cache
def _matrices(points: int, taps: int, exact: bool) -> Matrices:
    positive = (WHOLE_POINTS if exact else POINTS)[points]
    finite = np.array([0.0, *(sign * point for point in positive for sign in (1, -1))])
    others = [np.delete(finite, index) for index in range(len(finite))]
    of_input = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(finite)[::-1]]).round(12)
    divisors = np.array([*(np.prod(point - rest) for point, rest in zip(finite, others)), 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])

    of_filter, of_output = powers(taps) / divisors[:, None], powers(points - taps + 1).T
    if not exact:
        return Matrices(of_input, of_filter, of_output)
    multiple = math.lcm(*divisors.astype(int))
    of_filter[:-1] *= multiple
    of_output[:, -1] *= multiple  # in the filter, infinity's factor would outgrow 16 bits
    of_input, of_filter, of_output = (matrix.round().astype(int) for matrix in (of_input, of_filter, of_output))
    return Matrices(of_input, of_filter, of_output, multiple)


def _combine(weights: Sequence[Any], values: Sequence[Number]) -> Number:
    terms = sorted(((w.item(), x) for w, x in zip(weights, values) if w), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        total = total + value if weight == 1 else total + value * weight
    return total


def transformed(axes: Sequence[Axis]) -> list[Axis]:
    """Return the axes that are not summed directly."""
    return [axis for axis in axes if axis.points > 1]


def by_phase(w: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """Deal `w[filter, channel, *tap]` out as `[filter, phase and channel, *tap]` over the transformed axes."""
    missing = [(0, axis.taps * axis.phases - taps) for axis, taps in zip(axes, w.shape[2:])]
    w = np.pad(w, [(0, 0), (0, 0), *missing]) if any(after for _, after in missing) else w
    w = w.reshape(*w.shape[:2], *(size for axis in axes for size in (axis.segments, axis.taps, axis.steps)))
    taps = range(3, w.ndim, 3)
    w = w.transpose(0, *(side for tap in taps for side in (tap - 1, tap + 1)), 1, *taps)
    return w.reshape(len(w), -1, *(axis.taps for axis in transformed(axes)))


def of_filters(axes: Sequence[Axis]) -> np.ndarray:
    """Return the matrix that takes all the taps of a filter to all the points."""
    return functools.reduce(np.kron, (axis.matrices.of_filter for axis in transformed(axes)))


def _multiple(axes: Sequence[Axis]) -> tuple[int, int]:
    """Return the multiple that interpolation gives, as an odd number and an exponent of two."""
    multiple = math.prod(axis.matrices.multiple for axis in transformed(axes))
    exponent = (multiple & -multiple).bit_length() - 1
    return multiple >> exponent, exponent


def divided(x: Number, axes: Sequence[Axis]) -> Number:
    """Return the output that was interpolated as `x`. An odd factor has an inverse modulo 2³²; each 2 costs a bit."""
    odd, exponent = _multiple(axes)
    return x if x.dtype.is_float else x * pow(odd, -1, 2**32) >> exponent


def is_exact(w: np.ndarray, axes: Sequence[Axis]) -> bool:
    """Say whether the filters `w[filter, channel, *tap]` give exact sums over any image of unsigned bytes."""
    rows = w.reshape(len(w), -1)
    greatest_sum = 255 * max(abs(side(rows, 0).sum(1, np.int64)).max() for side in (np.maximum, np.minimum))
    greatest_evaluation = max(-int(w.min()), int(w.max())) * abs(of_filters(axes)).sum(1).max()
    return bool(greatest_sum << _multiple(axes)[1] < 2**31 and greatest_evaluation < 2**15)
