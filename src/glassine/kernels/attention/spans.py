"""The spans of a padded batch that are kept, and attention's view of the rows that they are packed into.

A span is three numbers: its first position, its length, and its first packed row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from glassine.jit import In, Out, Tensor, at_least, at_most, kernel, loop, number, select, variable


@kernel
def find_spans(kept: In, blind: In, spans: Out, total: Out) -> None:
    """Span what is `kept` of each sample, or all of it if a position in between is `blind`, or else one position."""
    samples, length = kept.shape
    row = variable(0)
    for sample in loop(samples):
        first, stop, whole = variable(length), variable(0), variable(False)
        for i in loop(length):
            first.set(select(kept[sample, i], at_most(first, i), first))
            stop.set(select(kept[sample, i], i + 1, stop))
        for i in loop(first.snapshot(), stop.snapshot()):
            whole.set(whole | blind[sample, i])
        count = select(whole, length, at_most(at_least(stop - first, 1), length))
        spans[sample, 0], spans[sample, 1], spans[sample, 2] = select(whole | (stop == 0), 0, first), count, row
        row += count
    total[0] = row


@kernel
def index_spans(spans: In, places: Out, rows: Out) -> None:
    """List the sample and position of each packed row, and the row of each position, or the nearest in its span."""
    samples, length = rows.shape
    for sample in loop(samples):
        first, count, row = (spans[sample, i] for i in range(3))
        for i in loop(count):
            places[row + i, 0], places[row + i, 1] = sample, first + i
        for i in loop(length):
            rows[sample, i] = row + at_most(at_least(number(i) - first, 0), count - 1)


@dataclass(frozen=True)
class Packing:
    """Says that the keys and values of attention are packed, and whether its queries and results are too.

    Packed operands come in the shape of the padded batch, with no stride from one sample to the next.
    """

    spans: Tensor
    has_queries: bool


def of_sample(packing: Packing | None, at: tuple[Any, ...], *operands: Any) -> tuple[Any, ...]:
    """Cut the operands q, k, v, bias, keep and y down to the span of the sample that a task is `at`."""
    if packing is None:
        return operands
    q, k, v, *masks, y = operands
    (first, count, row), axis = (packing.spans[at[0], i] for i in range(3)), y.rank - 2
    masks = [x and x.sliced(axis + 1, first, count) for x in masks]
    if packing.has_queries:
        q, y = q.sliced(axis, row, count), y.sliced(axis, row, count)
        masks = [x and x.sliced(axis, first, count) for x in masks]
    return q, k.sliced(axis, row, count), v.sliced(axis, row, count), *masks, y
