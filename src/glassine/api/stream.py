"""A model that remembers: some outputs of each run become inputs of the next."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassine import dims
from glassine.api.compiler import compile
from glassine.api.inputs import Port, check_names, conform
from glassine.api.source import Source
from glassine.dtypes import TensorType
from glassine.errors import InputError, OptionError, did_you_mean
from glassine.ir import Graph, Node, clone
from glassine.lower.native.attention.decoding import PAST, TOTAL, has_no_kernel, in_place
from glassine.ops.nn.microsoft_attention import GroupQueryAttention
from glassine.rewrite.commit import discard

_LEAST_ROOM = 64


class Stream:
    """Compile a model, and feed the outputs that `carry` names back as the inputs that it pairs them with.

    A `*` in a pair stands for the same text on both sides, as in `{"present.*": "past_key_values.*"}`. A key-value
    cache of GroupQueryAttention grows in place. Other keywords are those of `compile`. A stream belongs to one thread
    at a time; `fork` gives another that shares its code and weights.
    """

    def __init__(self, source: Any, carry: Mapping[str, str], **options: Any) -> None:
        origin = Source(source)
        graph = clone(origin.graph())[0]
        self._carried = _pairs(graph, carry)
        self._caches: dict[str, tuple[int, int]] = {}
        """The heads and the width of each input that grows in place."""
        self._totals: dict[str, None] = {}
        """Outputs of our own, which say how many positions those had to hold."""
        for node in list(graph) if options.get("backend") != "reference" else ():
            if node.op is GroupQueryAttention and self._owns_its_caches(node):
                self._grow_in_place(graph, node)
        is_as_stored = origin.serialized is not None and not self._caches  # so the disk cache can hold it
        self._model = compile(origin.serialized if is_as_stored else graph, **options)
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
        other._state = {name: value.copy() if name in self._caches else value for name, value in self._state.items()}
        return other

    def _advance(self, feed: Any, timeout: float | None) -> dict[str, Any]:
        if not isinstance(feed, Mapping) or not self._state or not self._states.isdisjoint(feed):
            self._start(feed)
        if self._caches:  # a guess, to spare a second run: a feed is about as long as its tokens
            self._reserve(max(self._length + 1, 0, *map(_tokens, feed.values())))
        given = {name: value for name, value in feed.items() if name not in self._states}
        while True:
            outputs = self._model.run(given | self._state, timeout=timeout)
            length = max((int(outputs.pop(name).item()) for name in self._totals), default=0)
            if not self._reserve(length):
                break
        self._length = length
        self._state |= {name: outputs.pop(output) for output, name in self._carried.items()}
        return outputs

    def _owns_its_caches(self, node: Node) -> bool:
        """Say whether nothing but this node sees its caches, which may then be longer than their contents."""
        if has_no_kernel(node) or len(node.outputs) != 3 or node.control_predecessors or node.control_successors:
            return False
        return all(
            past is not None and past.has_one_use and not past.exports and not present.uses
            and not isinstance(past.shape[2], int)
            and [self._carried.get(name) for name in present.exports] == [past.name]
            for past, present in zip(node.inputs[PAST], node.outputs[1:])
        )  # fmt: skip

    def _grow_in_place(self, graph: Graph, node: Node) -> None:
        inputs: Any = node.inputs
        width: Any = node.output.shape[-1] // node.attributes["num_heads"]
        for past, present in zip(inputs[PAST], node.outputs[1:]):
            (output,) = present.exports
            graph.set_output(output, None)
            del self._carried[output]
            self._caches[past.name] = node.attributes["kv_num_heads"], width
        if not any(name in self._totals for name in inputs[TOTAL].exports):
            name = f"the total length at {node.name} ({len(self._totals)})"
            graph.set_output(name, inputs[TOTAL])
            self._totals[name] = None
        result = in_place(node)
        result.producer.name, result.producer.origins = node.name, node.origins
        graph.replace_uses(node.output, result)
        discard([node])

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
        room = dims.round_up(2 * length, _LEAST_ROOM)
        for name in self._caches:
            old = self._state[name]
            try:
                self._state[name] = np.zeros((*old.shape[:2], room, old.shape[3]), old.dtype)
            except MemoryError as error:
                raise InputError(f"there is no memory for a cache of {length} positions") from error
            self._state[name][:, :, : min(self._length, old.shape[2])] = old[:, :, : self._length]
        self._room = room
        return True


def _names(feed: Any) -> Any:
    return feed if isinstance(feed, Mapping) else ()


def _tokens(value: Any) -> int:
    return value.shape[1] if isinstance(value, np.ndarray) and value.ndim == 2 else 0


def _pairs(graph: Graph, carry: Any) -> dict[str, str]:
    """Return the input that each carried output goes to."""
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
        raise OptionError(f"carry must be a dict from the names of outputs to the names of inputs, not {carry!r}")
    inputs = [value.name for value in graph.inputs]
    pairs: dict[str, str] = {}
    for source, target in carry.items():
        pattern = "(.*)".join(map(re.escape, source.split("*", 1)))
        matches = [found for name in graph.outputs if (found := re.fullmatch(pattern, name))]
        if not matches:
            raise OptionError(f'the model has no output "{source}" to carry' + did_you_mean(source, graph.outputs))
        for found in matches:
            name = target.replace("*", found[1], 1) if found.groups() else target
            if name not in inputs:
                raise OptionError(f'the model has no input "{name}" for "{found[0]}"' + did_you_mean(name, inputs))
            if name in pairs.values():
                raise OptionError(f'two outputs are carried to input "{name}"')
            pairs[found[0]] = name
    return pairs
