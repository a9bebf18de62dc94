"""Memory that a caller lends to a run, so that outputs are written where they are wanted and caches need not move."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType
from glassine.runtime.liveness import storage_of
from glassine.runtime.plan import ROOM, NativeStep
from glassine.runtime.program import Program

_CACHING = "Concat", "GroupQueryAttention"


class Loan(NamedTuple):
    """Dense, aligned arrays, by slot, that hold the storage of inputs and outputs for one run.

    An output that turns out not to fit goes to an arena as usual.
    """

    buffers: Mapping[str, np.ndarray]
    room: int = 0
    """The value of `ROOM`. Unless it is 0, every cache that grows must be among the buffers."""


class CachePair(NamedTuple):
    """An input and the output that is made of it, which may be given the same buffer."""

    past: str
    present: str
    axis: int | None
    """The axis along which it grows. If there is none, the step overwrites some of the contents."""


def cache_pairs(program: Program) -> list[CachePair]:
    """Return the caches of a program."""
    outputs = {storage_of(name, program.slots): name for name in program.exclusive}
    return [
        CachePair(past, outputs[present], _roomy_axis(program, present))
        for step in _native_steps(program)
        for past, present in step.in_place
        if step.operator in _CACHING and past in program.plan.inputs and present in outputs
    ]


def lendable(program: Program) -> set[str]:
    """Return the outputs that can be written straight into a caller's dense array."""
    written = {storage_of(name, program.slots) for step in _native_steps(program) for name in step.outputs if name}
    whole = {name for name in program.exclusive if storage_of(name, program.slots) in written and _fills(program, name)}
    return whole | {pair.present for pair in cache_pairs(program)}


def _native_steps(program: Program) -> Iterator[NativeStep]:
    return (step for step in program.plan.steps if isinstance(step, NativeStep))


def _storage_type(program: Program, name: str) -> TensorType:
    found = program.slots[storage_of(name, program.slots)].type
    assert isinstance(found, TensorType)
    return found


def _roomy_axis(program: Program, name: str) -> int | None:
    shape = _storage_type(program, name).shape
    return next((axis for axis, size in enumerate(shape) if ROOM in dims.symbols_of(size)), None)


def _fills(program: Program, name: str) -> bool:
    view = program.slots[name].view
    return view is None or (view.is_dense and view.offset == 0 and view.size == _storage_type(program, name).size)
