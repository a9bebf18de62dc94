"""A model that remembers: some outputs of each run become inputs of the next."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassine import dims
from glassine.api.appending import Lender, room_for, with_room
from glassine.api.carrying import TOTAL, CarryingSource
from glassine.api.compiler import compile
from glassine.api.inputs import Port, check_names, conform
from glassine.dims import Shape
from glassine.dtypes import TensorType
from glassine.errors import InputError
from glassine.runtime.plan import NativeStep


class Stream:
    """Compile a model, and feed the outputs that `carry` names back as the inputs that it pairs them with.

    A `*` in a pair stands for the same text on both sides, as in `{"present.*": "past_key_values.*"}`. A key-value
    cache grows in place. Other keywords are those of `compile`. A stream belongs to one thread at a time; `fork` gives
    another that shares its code and weights.
    """

    def __init__(self, source: Any, carry: Mapping[str, str], **options: Any) -> None:
        origin = CarryingSource(source, carry, in_place=options.get("backend") != "reference")
        self._model = model = compile(origin, **options)
        inputs, outputs = ({port.name: _shape(port) for port in ports} for ports in (model.inputs, model.outputs))
        self._carried = origin.pairs([name for name in outputs if not name.endswith(TOTAL)], inputs)
        updated = (name for step in model.plan.steps if isinstance(step, NativeStep) for name in step.updates)
        self._caches = {name: dims.fixed(inputs[name][1::2]) for name in updated}
        """The heads and the width of each cache of GroupQueryAttention that grows in place."""
        self._totals = dict.fromkeys(name for name in outputs if name.endswith(TOTAL))
        self._states = {*self._caches, *self._carried.values()}
        self._state: dict[str, Any] = {}
        self._length = self._room = 0

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs that are not carried."""
        return tuple(port for port in self._model.inputs if port.name not in self._states)

    def run(self, feed: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Any]:
        """Return the outputs that are not carried.

        A carried input starts as zeros, and is empty along any axis whose size the feed does not tell. To start from
        something else, put it in the feed. A run that fails does not count.
        """
        before = dict(self._state), self._length, self._room
        try:
            return self._advance(feed, timeout)
        except BaseException:
            self._state, self._length, self._room = before
            raise

    def reset(self) -> None:
        """Forget what was carried."""
        self._state = {}
        self._length = self._room = 0

    def fork(self) -> Stream:
        """Return a stream that goes on from the same point, independently of this one."""
        other = copy.copy(self)
        other._state = self._state | {x: self._state[x].copy() for x in self._caches if self._state}
        return other

    def _advance(self, feed: Any, timeout: float | None) -> dict[str, Any]:
        if not isinstance(feed, Mapping) or not self._state or not self._states.isdisjoint(feed):
            self._start(feed)
        if self._caches:  # a guess, to spare a second run: a feed is about as long as its tokens
            self._reserve(max(self._length + 1, 0, *map(_tokens, feed.values())))
        given = {name: value for name, value in feed.items() if name not in self._states}
        while True:
            outputs = self._run(given | self._state, timeout)
            length = max((int(outputs.pop(name).item()) for name in self._totals), default=0)
            if not self._reserve(length):
                break
        self._length = length
        self._state |= {name: outputs.pop(output) for output, name in self._carried.items()}
        return outputs

    def _run(self, feed: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        if self._lender is None:
            return self._model.run(feed, timeout=timeout)
        return self._lender.append(feed, timeout)

    @functools.cached_property
    def _lender(self) -> Lender | None:
        """What appends to the caches that a Concat extends, if there are any and each is carried to its own input."""
        lender = Lender(self._model)
        is_carried = all(self._carried.get(present) == past for past, present in lender.growing.items())
        return lender if lender.growing and is_carried else None

    def _start(self, feed: Any) -> None:
        """Take the carried inputs that the feed gives, and make those that there are not yet."""
        ports = self._model.inputs
        check_names(feed, [port for port in ports if port.name not in self._states or port.name in _names(feed)])
        given = {port.name: conform(feed[port.name], port.type, port.name) for port in ports if port.name in feed}
        sizes = {
            str(dim): size
            for port in ports
            if port.name in given and isinstance(port.type, TensorType)
            for dim, size in zip(port.type.known_shape or (), given[port.name].shape)
        }
        state = dict(self._state)
        for port in ports:
            if port.name in self._states and port.name in given:
                state[port.name] = copy.deepcopy(given[port.name])
            elif port.name in self._states and port.name not in state:
                state[port.name] = self._blank(port, sizes, given)
        self._state = state
        rooms = [state[name].shape[2] for name in self._caches]
        self._length, self._room = max(rooms, default=0), 0

    def _blank(self, port: Port, sizes: Mapping[str, int], given: Mapping[str, Any]) -> Any:
        if port.default is not None and port.name not in self._caches:
            return port.default
        if not isinstance(port.type, TensorType) or port.type.known_shape is None:
            raise InputError(f"the first feed must give input {port}, since its shape is not declared")
        shape = [dim if isinstance(dim, int) else sizes.get(str(dim), 0) for dim in port.type.shape]
        if port.name in self._caches:
            heads, width = self._caches[port.name]
            batch = shape[0] or next((len(value) for value in given.values() if np.ndim(value)), 1)
            shape = [batch, heads, 0, width]
        return np.zeros(shape, port.type.dtype.numpy)

    def _reserve(self, length: int) -> bool:
        """Make room for `length` positions in the caches, and say whether they had to move for that."""
        if length <= self._room:
            return False
        for name in self._caches:
            self._state[name] = with_room(self._state[name][:, :, : self._length], 2, length)
        self._room = room_for(length)
        return True


def _names(feed: Any) -> Any:
    return feed if isinstance(feed, Mapping) else ()


def _tokens(value: Any) -> int:
    return value.shape[1] if isinstance(value, np.ndarray) and value.ndim == 2 else 0


def _shape(port: Port) -> Shape:
    return (port.type.known_shape if isinstance(port.type, TensorType) else None) or ()
