"""Reading and writing at indices that come from data. Each is checked before it is used."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassine.dims import Dim
from glassine.dtypes import boolean, i64
from glassine.jit import In, Number, Out, Tensor, fail_if, kernel, lanes, select, when
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.reduction.reduce import COMBINE
from glassine.kernels.traversal import Position, nested, spans

_LOGICAL = {"add": operator.or_, "max": operator.or_, "mul": operator.and_, "min": operator.and_}


@dataclass(frozen=True)
class Lookup:
    """Indices into an axis of the data, which has this `size` and `stride`."""

    indices: Tensor
    axis: int
    size: Dim
    stride: Dim

    def shift(self, at: Position) -> Number:
        """Return how many elements into the data the indices `at` lead. A negative one counts from the end."""
        index = self.indices[at].to(i64)
        outside = (index < -self.size) | (index >= self.size)
        with when(outside.any()):
            culprit = select(outside, index, -(2**63)).max()
            message = f"index {{}} is out of range for axis {self.axis}, which has size {{}}"
            fail_if(outside.any(), message, culprit, self.size)
        return select(index < 0, index + self.size, index) * self.stride


def _shiftable(x: Tensor) -> Tensor:
    """Give `x` a first index that counts elements."""
    return replace(x, shape=(1, *x.shape), strides=(1, *x.strides))


def _shift(lookups: Sequence[Lookup], at: Position) -> Any:
    return sum(lookup.shift(at) for lookup in lookups)


def _picks_rows(lookups: Sequence[Lookup]) -> bool:
    return all(lookup.indices.strides[-1] == 0 for lookup in lookups)


@kernel
def gather(x: In, lookups: tuple[Lookup, ...], y: Destination) -> None:
    """y = x, shifted by the lookups. All have one shape, and `x` does not step along the axes that they index."""
    x, by_rows = _shiftable(x), _picks_rows(lookups)
    for row, start, count in spans(y.shape, y.cycles + (2 if by_rows else 20)):
        shift = _shift(lookups, (*row, 0)) if by_rows else 0
        for j in lanes(count):
            at = (*row, j + start)
            y[at] = x[shift if by_rows else _shift(lookups, at), *at]


@kernel
def scatter(updates: In, lookups: tuple[Lookup, ...], y: Out, how: str) -> None:
    """The mirror of `gather`. It runs in order on one thread, so that repeated indices give one result."""
    # The lanes of a vector must go to different places.
    y, by_rows = _shiftable(y), _picks_rows(lookups) and y.strides[-1] != 0
    *outer, width = updates.shape
    combine = (_LOGICAL if y.dtype is boolean else COMBINE).get(how)
    if combine is None and not _picks_rows(lookups):  # a scattering store writes its lanes in order
        for row in nested(outer):
            for j in lanes(width):
                y[_shift(lookups, (*row, j)), *row, j] = updates[*row, j]
        return
    for row in nested(outer if by_rows else updates.shape):
        shift = _shift(lookups, (*row, 0) if by_rows else row)
        for at in ((*row, j) for j in lanes(width)) if by_rows else [row]:
            y[shift, *at] = updates[at] if combine is None else combine(y[shift, *at], updates[at])
