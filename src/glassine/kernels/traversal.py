"""Ways to walk tensors of any strides, which several kernels share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.jit import Lanes, Number, Tensor, accumulator, at_most, branch, lanes, loop, number, parallel, target
from glassine.jit.numbers import Index
from glassine.jit.sharing import planned_threads
from glassine.jit.tensor import coalesce

Position: TypeAlias = tuple[Any, ...]

_SPAN = 2048
"""Long rows are cut into pieces of this many elements, for threads to share."""

_BAND = 16
"""Short rows are taken this many at a time."""

_RUN = 512
"""A fold starts afresh after this many terms, so that a float sum does not grow too large to notice the next."""


LARGE = 4096
"""What to take a symbol for when comparing strides. A small guess would make a size such as `n // 128` vanish."""


def memory_order(x: Tensor) -> tuple[int, ...]:
    """Return the axes of `x` from the outermost in memory to the innermost. Those that do not step stay in place."""
    stepping = [axis for axis in range(x.rank) if x.shape[axis] != 1 and x.strides[axis] != 0]
    inner: list[int] = []  # dense axes are found exactly, since the estimate of a clamped size may be 0
    for _ in stepping:
        span = dims.prod(x.shape[axis] for axis in inner)
        inner[:0] = [axis for axis in stepping if axis not in inner and x.strides[axis] == span][-1:]
    estimated = sorted(stepping, key=lambda axis: -abs(dims.estimate(x.strides[axis], LARGE)))
    ranked = iter(inner if len(inner) == len(stepping) else estimated)
    return tuple(next(ranked) if axis in stepping else axis for axis in range(x.rank))


def spans(shape: Shape, cycles: int) -> Iterator[tuple[Position, Any, Any]]:
    """The `parallel` loop over pieces of the rows of `shape`: each piece's row, start and length."""
    *outer, width = shape
    whole = dims.is_at_most(width, 2 * _SPAN)
    cost = 8 + dims.minimum(width, _SPAN) * cycles // target().lanes
    if outer and dims.is_at_most(width, _SPAN // 8):
        # Finding a row from its number takes divisions, which short rows share.
        *outer, height = outer
        cost *= dims.minimum(height, _BAND)
        for *row, _, band in parallel(*outer, 1, dims.ceildiv(height, _BAND), cost=cost):
            for last in loop(band * _BAND, at_most(band * _BAND + _BAND, height)):
                yield (*row, last), 0, width
        return
    for *row, _, piece in parallel(*outer, 1, dims.ceildiv(width, 2 * _SPAN if whole else _SPAN), cost=cost):
        yield tuple(row), piece * _SPAN, width if whole else at_most(width - piece * _SPAN, _SPAN)


def coalesce_around(tensors: Sequence[Tensor], fixed: Collection[int]) -> tuple[list[Tensor], list[int]]:
    """`coalesce` tensors whose shapes differ on the `fixed` axes. Also return the old number of each axis left."""
    runs: list[list[int]] = []
    for axis, size in enumerate(tensors[0].shape):
        if axis not in fixed and size == 1:
            continue
        is_free = bool(runs) and axis not in fixed and runs[-1][-1] not in fixed
        if is_free and all(x.strides[runs[-1][-1]] == x.strides[axis] * size for x in tensors):
            runs[-1].append(axis)
        else:
            runs.append([axis])

    def merged(x: Tensor) -> Tensor:
        shape = tuple(dims.prod(x.shape[axis] for axis in run) for run in runs)
        return replace(x, shape=shape or (1,), strides=tuple(x.strides[run[-1]] for run in runs) or (1,))

    return [merged(x) for x in tensors], [run[0] for run in runs] or [-1]


def nested(extents: Sequence[Index]) -> Iterator[Position]:
    """One native loop inside another, for each extent."""
    if not extents:
        yield ()
        return
    for index in loop(extents[0]):
        for rest in nested(extents[1:]):
            yield index, *rest


def wide(count: Dim, vectors: int = 4) -> int:
    """Return a width of several registers, whose operations overlap, but no more than `count` elements need."""
    return min(vectors * target().lanes, 1 << max(dims.bounds(count)[1] - 1, 0).bit_length())


@dataclass(frozen=True)
class Fibres:
    """A walk over tensors of shape `(*kept, *length)`. A fibre is all the elements at one kept position.

    A vector holds either neighbours along one fibre or, `across`, one element of each of several fibres. Kernels
    are written once for both.
    """

    kept: Shape
    length: tuple[Any, ...]
    across: bool
    width: int
    """The number of elements in a vector."""

    @staticmethod
    def arrange(tensors: Sequence[Tensor], axes: Sequence[int], vectors: int = 4) -> tuple[Fibres, list[Tensor]]:
        """Return the walk along `axes` that suits the memory of the first of `tensors`, and their views for it.

        A step along a fibre takes this many `vectors`: more hide the latency of a fold, fewer waste less on the tail.
        """
        order = memory_order(tensors[0])
        kept, along = [a for a in order if a not in axes], [a for a in order if a in axes]
        views = coalesce([x.transposed(*along, *kept) for x in tensors], keep=len(kept))
        depth = views[0].rank - len(kept)
        views = coalesce([x.transposed(*range(depth, x.rank), *range(depth)) for x in views], keep=depth)
        x = views[0]
        across = _remoteness(x, -depth - 1) < _remoteness(x, -1)
        width = wide(x.shape[-depth - 1]) if across else wide(x.shape[-1], vectors)
        fibres = dims.estimate(dims.prod(x.shape[:-depth]), 1) if across and x.shape[-depth - 1] != 0 else 0
        while (
            width > target().lanes and isinstance(x.shape[-depth - 1], int) and 0 < fibres < width * planned_threads()
        ):
            width //= 2  # for more tasks; each lane still folds its own fibre in the same order
        return Fibres(x.shape[:-depth], x.shape[-depth:], across, width), views

    @property
    def tasks(self) -> Shape:
        """The extents of the `parallel` loop."""
        return (*self.kept[:-1], dims.ceildiv(self.kept[-1], self.width)) if self.across else self.kept

    def each(self, cycles: int) -> Iterator[Position]:
        """The `parallel` loop over kept positions. `cycles` is the cost of a register of elements."""
        width, count = self.width, self.kept[-1]
        cost = 20 + dims.prod(self.length) * (width if self.across else 1) * cycles // target().lanes
        for *outer, _, last in parallel(*self.tasks[:-1], 1, self.tasks[-1], cost=cost):
            if not self.across:
                yield *outer, last
                continue
            for whole in branch(count % width == 0 or (count // width != 0 and number(last) < count // width)):
                yield *outer, Lanes(last * width, width, None if whole else count % width)

    def walk(self, at: Position) -> Iterator[Position]:
        """Loop over the fibre `at`."""
        for outer in nested(self.length[:-1]):
            for last in self._steps(self.length[-1]):
                yield *at, *outer, last

    def fold(
        self, at: Position, term: Callable[[Position], Number], combine: Callable[[Any, Any], Any], neutral: Number
    ) -> Number:
        """Combine the `term` of each position in the fibre `at`."""
        total = accumulator(neutral, width=self.width)
        count, run = self.length[-1], _RUN * (1 if self.across else self.width)
        is_short = not isinstance(count, Number) and dims.is_at_most(count, run)
        for outer in nested(self.length[:-1]):
            for start in [0] if is_short else loop(0, count, run):
                part = accumulator(neutral, width=self.width)
                for last in self._steps(count if is_short else at_most(count - start, run)):
                    part.set(combine(part, term((*at, *outer, last + start))))
                total.set(combine(total, part))
        return total.snapshot() if self.across else total.fold(combine)

    def in_order(self) -> Fibres:
        """Return the walk that meets the elements of each fibre one at a time."""
        return self if self.across else replace(self, width=1)

    def shortened(self, count: Index) -> Fibres:
        """Return the walk over only the first `count` positions of the fibres' first axis."""
        return replace(self, length=(count, *self.length[1:]))

    def _steps(self, count: Index) -> Iterator[Any]:
        return loop(count) if self.across else lanes(count, width=self.width)


def _remoteness(x: Tensor, axis: int) -> tuple[bool, int]:
    """Rank an axis by how ill it suits vectors."""
    return x.shape[axis] == 1, abs(dims.estimate(x.strides[axis]))
