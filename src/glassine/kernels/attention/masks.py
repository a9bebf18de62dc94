"""Finding the keys that a mask excludes so surely that attention need not look at them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from glassine.dtypes import f32
from glassine.jit import Lanes, Number, Tensor, accumulator, at_least, at_most, lanes, loop, number, scratch, target
from glassine.jit.control import forever, variable, when

_VANISHING = 90.0
"""A score so far below its row's peak has a weight of exactly zero."""

_SUSPICIOUS = -1000.0
"""A bias above this is no mask, and is not worth a look."""

_UNKNOWN = -1.0


class Exclusion:
    """Trims masked keys off the end of a block, as a causal mask or padding has them. The result keeps every bit."""

    def __init__(self) -> None:
        self._bound = scratch(f32, 1)

    def forget(self) -> None:
        """Begin another head."""
        self._bound[0] = _UNKNOWN

    def trim(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, biases: Sequence[Tensor], peaks: Tensor, count: Number
    ) -> Number:
        """Return how many of `count` keys may weigh for a tile of queries, whose rows have these peaks so far."""
        left, size = variable(count), target().lanes
        with when(count > size), when(biases[-1][count - 1] < _SUSPICIOUS):
            with when(self._bound[0] == _UNKNOWN):
                bound = 2.0 * abs(scale) * _largest(q) * _largest(k) * number(q.shape[1]).to(f32)  # twice, for rounding
                self._bound[0] = bound + 0.0 * _largest(v)  # NaN if anything is not finite, and then nothing is trimmed
            bound = self._bound[0]
            least_peak = functools.reduce(at_most, (at_least(peaks[i], row[0] - bound) for i, row in enumerate(biases)))
            limit = least_peak - abs(least_peak) * 2.0**-20 - bound - _VANISHING
            with forever() as leave:
                leave(left == 0)
                start = (left - 1) & -size
                last = Lanes(start, size, left - start)
                weighs = functools.reduce(operator.or_, (~(row[last] < limit) for row in biases))
                leave((weighs & last.mask).any())
                left.set(start)
        return left.snapshot()


def _largest(x: Tensor) -> Number:
    """Return the greatest magnitude in a matrix, or NaN if it is not all finite."""
    largest, poison = accumulator(0.0), accumulator(0.0)
    for i in loop(x.shape[0]):
        for j in lanes(x.shape[1]):
            value = x[i, j]
            largest.set(at_least(largest, abs(value)))
            poison += value * 0.0
    return largest.fold(at_least) + poison.sum()
