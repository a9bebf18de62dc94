"""Runs that append to a model's key-value caches in place, and that write outputs into the caller's buffers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from glassine import dims
from glassine.api.model import Model
from glassine.errors import InputError
from glassine.runtime.arenas import address_of
from glassine.runtime.lending import Loan, cache_pairs, lendable

_LEAST_ROOM = 64
_LEAST_BYTES = 1 << 14
"""A smaller output is copied faster than a buffer is lent."""


class Cache:
    """The contents of a key-value cache, which never change. Nobody may write to them, or show them to a user.

    They may be the start of a longer buffer. The first run that is fed them appends to that, and any other copies.
    """

    def __init__(self, contents: np.ndarray, buffer: np.ndarray | None = None) -> None:
        self.contents, self._is_view = contents, buffer is not None
        self._unclaimed = [buffer]

    def claim(self) -> np.ndarray | None:
        """Return the buffer, to only one caller of all threads."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None

    def array(self) -> np.ndarray:
        """Return the contents as a dense array that no run will touch."""
        return self.contents.copy() if self._is_view else self.contents

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.array(),)


class Lender:
    """Runs a model in memory that outlasts the run."""

    def __init__(self, model: Model) -> None:
        program = model._compiled.program
        self._model, self._slots = model, dict(zip(model._names, program.plan.outputs))
        inputs = dict(zip(program.plan.inputs, (port.name for port in model._usual.ports)))
        outputs = {slot: name for name, slot in self._slots.items()}
        self._pairs = {(inputs[pair.past], outputs[pair.present]): pair for pair in cache_pairs(program)}
        self._lendable = {outputs[slot] for slot in lendable(program)}
        self._axes = {past: (pair, pair.axis) for (past, _), pair in self._pairs.items() if pair.axis is not None}
        self.growing = {past: present for past, present in self._pairs if past in self._axes}
        """The input of each cache that can be appended to, with its output."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Lender, (self._model,)

    def append(self, feed: Mapping[str, Any], timeout: float | None = None, observers: Any = None) -> dict[str, Any]:
        """Return the outputs for a feed that may hold `Cache`s. Those that are `growing` come as `Cache`s."""
        plain = {name: x.contents if isinstance(x, Cache) else x for name, x in feed.items()}
        loan, outputs = self._roomy_buffers(feed), None
        if loan is not None:
            starts = {past: _start(loan.buffers[pair.past], plain[past]) for past, (pair, _) in self._axes.items()}
            outputs = self._model._run_in(loan, plain | starts, timeout, observers)
        if outputs is None:
            outputs = self._model.run(plain, timeout=timeout, observers=observers)
        for present in self.growing.values():
            contents, buffer = outputs[present], loan and loan.buffers[self._slots[present]]
            is_in_place = buffer is not None and address_of(buffer) == address_of(contents)
            outputs[present] = Cache(contents, buffer if is_in_place else None)
        return outputs

    def fill(self, feed: Mapping[str, Any], buffers: Mapping[str, np.ndarray], observers: Any = None) -> dict[str, Any]:
        """Return the outputs, having written as many as is safe straight into these `buffers` for them."""
        wanted = {name: x for name, x in buffers.items() if name in self._lendable and _is_worth_lending(x)}
        shared = {past for past, x in self._pairs if x in wanted and _is_same(feed.get(past), wanted[x])}
        read = [x for name, x in feed.items() if name not in shared]
        if not wanted or not all(isinstance(x, np.ndarray) for x in read) or _overlap(buffers.values(), read):
            return self._model.run(feed, observers=observers)
        loan = Loan({self._slots[name]: buffer for name, buffer in wanted.items()})
        return self._model._run_in(loan, feed, None, observers) or self._model.run(feed, observers=observers)

    def _roomy_buffers(self, feed: Mapping[str, Any]) -> Loan | None:
        """Give every growing cache a buffer of one room that holds its contents, if all are fed as `Cache`s."""
        fed = [(feed.get(past), pair, axis) for past, (pair, axis) in self._axes.items()]
        caches = [(x, axis) for x, _, axis in fed if isinstance(x, Cache) and axis < x.contents.ndim]
        if not caches or len(caches) < len(fed):
            return None
        buffers: list[Any] = [cache.claim() for cache, _ in caches]
        room, *others = {0 if buffer is None else buffer.shape[axis] for buffer, (_, axis) in zip(buffers, caches)}
        if room <= (length := max(x.contents.shape[axis] for x, axis in caches)) or others:
            buffers, room = [with_room(x.contents, axis, length) for x, axis in caches], room_for(length)
        return Loan({slot: x for x, (_, pair, _) in zip(buffers, fed) for slot in (pair.past, pair.present)}, room)


def room_for(length: int) -> int:
    """Return how many positions the buffer gets when a cache of this length has to move."""
    return dims.round_up(2 * length + 1, _LEAST_ROOM)


def with_room(contents: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Return a buffer with ample room for `length` positions along `axis`: first `contents`, and then zeros."""
    try:
        buffer = np.zeros((*contents.shape[:axis], room_for(length), *contents.shape[axis + 1 :]), contents.dtype)
    except MemoryError as error:
        raise InputError(f"there is no memory for a cache of {length} positions") from error
    buffer[tuple(map(slice, contents.shape))] = contents
    return buffer


def _start(buffer: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Return a dense array that tells a run the address of a buffer and the shape of its contents."""
    return np.ndarray(contents.shape, contents.dtype, buffer)


def _is_worth_lending(x: np.ndarray) -> bool:
    return x.nbytes >= _LEAST_BYTES and x.flags.carray and not x.dtype.hasobject


def _is_same(fed: Any, buffer: np.ndarray) -> bool:
    is_alike = isinstance(fed, np.ndarray) and (fed.shape, fed.strides) == (buffer.shape, buffer.strides)
    return is_alike and address_of(fed) == address_of(buffer)


def _overlap(written: Collection[np.ndarray], read: Collection[np.ndarray]) -> bool:
    """Say whether an array that is written may share bytes with any other."""
    spans = sorted((*_bounds(x), is_written) for is_written, xs in enumerate((read, written)) for x in xs if x.size)
    end = written_end = 0
    for start, stop, is_written in spans:
        if start < (end if is_written else written_end):
            return True
        end, written_end = max(end, stop), max(written_end, stop * is_written)
    return False


def _bounds(x: np.ndarray) -> tuple[int, int]:
    return (start := address_of(x), start + x.nbytes) if x.flags.c_contiguous else np.lib.array_utils.byte_bounds(x)
