"""Cutting work into as many tasks as keep all threads busy. No result may depend on how it is cut."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from glassine import dims
from glassine.dims import Dim

_PLENTY = 8
"""With so many tasks for each thread, an uneven last round costs little."""

_threads: ContextVar[int] = ContextVar("threads", default=1)


@contextmanager
def planning_for(threads: int) -> Iterator[None]:
    """Plan the kernels traced in this block for so many threads. They still run on any number."""
    token = _threads.set(threads)
    try:
        yield
    finally:
        _threads.reset(token)


def planned_threads() -> int:
    """Return the number of threads being planned for."""
    return _threads.get()


def pieces(extent: Dim, most: int, least: int, beside: Sequence[Dim] = ()) -> Dim:
    """Return into how many pieces of at most `most` to cut `extent`, given the loop's other extents.

    It is more than the fewest if that gives every thread as many tasks, but pieces stay about `least` long.
    """
    fewest, threads = dims.ceildiv(extent, most), planned_threads()
    step = threads // math.gcd(threads, math.prod(other for other in beside if isinstance(other, int)))
    if step == 1:
        return fewest
    enough = dims.round_up(dims.ceildiv(_PLENTY * threads, dims.maximum(dims.prod(beside), 1)), step)
    useful = dims.minimum(dims.ceildiv(extent, least), enough)
    return dims.maximum(fewest, dims.minimum(dims.round_up(fewest, step), useful))
