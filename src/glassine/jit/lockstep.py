"""Phases inside one launch, each of which must end before the next begins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from glassine.jit.control import forever, loop, variable, when
from glassine.jit.numbers import Index, select
from glassine.jit.system import atomic_add, atomic_load, compare_and_swap, relax
from glassine.jit.tensor import Tensor

LINE = 16
"""The words of a row of a board, so that no two rows share a cache line."""

_PATIENCE = 4_000


def lockstep(phases: Index, parts: int, own: Index, board: Tensor | None) -> Iterator[tuple[Any, Any]]:
    """Loop over the phases and parts that fall to the task whose `own` part is given, of `parts` tasks that run this.

    The pool does not promise that tasks run at the same time, so there is no barrier. A task claims its own part of
    each phase, then any that nobody has claimed. It gives up waiting after a while, since the task that holds it up
    will carry on alone. They share the zeroed `board[1 + parts, LINE]`, which one part alone does not need.
    """
    if board is None:
        yield from ((phase, 0) for phase in loop(phases))
        return
    done, spins = board.address(parts, 0), variable(0)
    with forever() as leave:
        phase = atomic_load(done) // parts
        leave((phase >= phases) | (spins > _PATIENCE))
        spins += 1
        for turn in loop(parts):
            part = select(own + turn < parts, own + turn, own + turn - parts)
            claims = board.address(part, 0)
            with when(atomic_load(claims) == phase), when(compare_and_swap(claims, phase, phase + 1)):
                yield phase, part
                atomic_add(done, 1)
                spins.set(0)
        relax()
