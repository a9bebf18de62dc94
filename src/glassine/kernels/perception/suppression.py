"""Non-maximum suppression."""

from __future__ import annotations

from glassine.dtypes import DType, i64
from glassine.jit import (
    In,
    Number,
    Out,
    Tensor,
    accumulator,
    at_least,
    at_most,
    clamp,
    kernel,
    lanes,
    loop,
    maximum,
    minimum,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
    when,
)
from glassine.jit.control import Lanes, forever
from glassine.jit.math import INFINITY
from glassine.jit.numbers import rounded
from glassine.kernels.reduction.sorting import Ranking, key_type, sort_key, threshold
from glassine.kernels.traversal import nested


def _setting(x: Tensor | None, dtype: DType) -> Number:
    """Return the one element of an optional input, or zero if there is none."""
    value = variable(0, dtype)
    if x is not None:
        with when(number(x.size) > 0):
            value.set(x[(0,) * x.rank])
    return value.snapshot()


def _corners(box: Tensor, centred: bool) -> list[Number]:
    """Return the two low coordinates of a box, the two high ones and its area."""
    a, b, c, d = (box[i] for i in range(4))
    if centred:
        sides = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    else:
        sides = [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]
    return [*sides, rounded((sides[2] - sides[0]) * (sides[3] - sides[1]))]


def _is_suppressed(box: list[Number], kept: Tensor, count: Number, overlap: Number, width: int) -> Number:
    """Say whether `box` overlaps too much any of the first `count` columns of `kept`. NaN fills the last vector."""
    start, found = variable(0), variable(False)
    with forever() as leave:
        leave(start >= count)
        j = Lanes(start.snapshot(), width)
        start += width
        a, b = (at_least(at_most(kept[i + 2, j], box[i + 2]) - at_least(kept[i, j], box[i]), 0.0) for i in range(2))
        shared, areas = rounded(a * b), kept[4, j] + box[4]
        # The division decides, but only where the same test without one, and with a margin, may hold.
        with when((shared * ((1.0 + overlap) * 1.001) > areas * overlap).any() | (overlap < 0.0)):
            found.set((shared / (areas - shared) > overlap).any())
            leave(found)
    return found.snapshot()


@kernel
def suppress(
    boxes: In, scores: In, limit: In | None, iou: In | None, floor: In | None, chosen: Out, counts: Out, centred: bool
) -> None:
    """chosen[image, class] = the `counts[image, class]` boxes that survive, best first. Ties go to the lower index.

    Boxes are sorted in growing batches, best first, so a low limit leaves most of them unsorted.
    """
    images, classes, length = scores.shape
    dtype, width = key_type(scores.dtype), 2 * target().lanes
    excluded = -(2 ** (dtype.bits - 1))
    keys, ranking = scratch(dtype, length), Ranking(dtype, length)
    kept = scratch(boxes.dtype, 5, (chosen.shape[2] // width + 1) * width)
    most, overlap = clamp(_setting(limit, i64), 0, chosen.shape[2]), _setting(iou, boxes.dtype)
    least_score, takes_all = _setting(floor, scores.dtype), floor is None or number(floor.size) == 0
    for image, label in parallel(images, classes, cost=200 + 4 * length):
        best, passing = accumulator(excluded, dtype), accumulator(0, dtype)
        for j in lanes(length):
            score = scores[image, label, j]
            passes = (score > least_score) | takes_all
            keys[j] = key = select(passes, select(score != score, excluded + 1, sort_key(score)), excluded)
            best.set(at_least(best, key))
            passing += passes.to(dtype)
        total, ceiling = passing.sum().to(i64), variable(best.max())
        count, seen = variable(0), variable(0)
        with forever() as finish:
            finish((seen >= total) | (count >= most))
            wanted, least = 4 * seen + 2 * most + 16, variable(excluded + 1, dtype)
            with when(2 * wanted < total):
                least.set(threshold(keys, least, ceiling, wanted))
            batch = ranking.collect(keys, least, ceiling)
            ranking.sort(batch)
            place = variable(0)
            with forever() as leave:
                leave((place >= batch) | (count >= most))
                index = ranking.indices[place]
                place += 1
                box = _corners(boxes[image, index], centred)
                with when(~_is_suppressed(box, kept, count, overlap, width)):
                    with when(count % width == 0):
                        for i in range(5):
                            kept[i, Lanes(count.snapshot(), width)] = INFINITY - INFINITY
                    for i in range(5):
                        kept[i, count] = box[i]
                    chosen[image, label, count] = index
                    count += 1
            seen += batch
            ceiling.set(least - 1)
        counts[image, label] = count
        for j in lanes(chosen.shape[2] - count):
            chosen[image, label, j + count] = 0


@kernel
def add_counts(counts: In, total: Out) -> None:
    """total = the sum of `counts`."""
    found = variable(0)
    for at in nested(counts.shape):
        found += counts[at]
    total[0] = found


@kernel
def list_boxes(chosen: In, counts: In, y: Out) -> None:
    """The rows of y are (image, class, box) for all that `suppress` chose."""
    row = variable(0)
    for image, label in nested(counts.shape):
        for place in loop(counts[image, label]):
            y[row, 0], y[row, 1], y[row, 2] = image, label, chosen[image, label, place]
            row += 1
