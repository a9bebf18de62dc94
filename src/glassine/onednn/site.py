"""The table in which native code looks up the primitives of one step.

A primitive has fixed sizes and a step does not. So each task spells out the sizes of its operands as a *key*, and
looks for a *variant* with that key in its step's *site*. Only when there is none does Python run, to add one. A site
pickles as its operation alone, and fills up again in the process that loads it.

All of it is arrays of words:

    key      the shape of each operand, then the padding
    places   0, the address of the task's workspace, then that of each operand
    table    how many variants there are, then the address of each
    variant  the bytes of workspace, the number of calls, the key; then for each call the primitive, the number of its
             arguments, and for each of those: its number, its layout, which of the places it is at, and an offset
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from glassine.onednn.cache import current_cache
from glassine.onednn.header import ENUMS
from glassine.onednn.library import CallError, library, lock
from glassine.onednn.primitives import DESTINATION, SCRATCHPAD, SOURCE, WEIGHTS, Entry, Primitive, are_equal, size_of
from glassine.onednn.problems import Layout, Operation, Problem

KEPT = 32
"""The most variants of one site. Beyond that the oldest goes, though its primitive may still be in the cache."""

ALIGNMENT = 64
NOWHERE, WORKSPACE, OPERANDS = range(3)
"""Indices into the places."""

Header = IntEnum("Header", ["USERS", "TABLE", "SERVICES"], start=0)
"""The words at a site's address. USERS counts the tasks that may be reading a table or a variant."""

Request = IntEnum("Request", ["SITE", "KEY", "LENGTH", "PLACES", "DONE", "STATUS"], start=0)
"""The words with which a task asks for a variant. DONE is a lock, which is released once STATUS is set."""

_DNNL = ("stream_create", "stream_wait", "stream_destroy", "memory_create", "memory_destroy", "primitive_execute")
_PYTHON = ("allocate_lock", "acquire_lock", "release_lock", "free_lock", "start_new_thread")
SERVICES = (*_DNNL, *_PYTHON, "malloc", "free", "answer", "get_threads", "set_threads", "engine")
"""The addresses that native code needs. Those that count threads are 0 without OpenMP."""


@dataclass(frozen=True)
class _Variant:
    """The words that tasks read, and what those point at."""

    words: np.ndarray
    entry: Entry
    packed: np.ndarray | None


class Site:
    """One step's operation, the variants that it has lately run, and its repacked weights."""

    def __init__(self, operation: Operation, names: tuple[str, ...]) -> None:
        self.operation, self.names, self.cache = operation, names, current_cache()
        self.variants: dict[tuple[int, ...], _Variant] = {}
        self._table = _words([0])
        self._retired: list[Any] = []
        self._reported = False
        with lock:
            self._header = _words([0, self._table.ctypes.data, _services().ctypes.data])
            self.address: int = self._header.ctypes.data
            _sites[self.address] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.operation, self.names)

    def admit(self, key: tuple[int, ...], places: int) -> None:
        """Add the variant for `key`. Tables are replaced, never changed, and freed only when no task is about."""
        with lock:
            if self._header[Header.USERS] == 0:
                self._retired.clear()
            if key in self.variants:
                return
            entry = self.cache._get(_decoded(self.operation, key), self.names)
            self._report_if_slow(entry)
            packed = self._packed(entry, places)
            self.variants[key] = _Variant(_words(_encoded(entry, key, packed)), entry, packed)
            self._retired.append(self._table)
            if len(self.variants) > KEPT:
                self._retired.append(self.variants.pop(next(iter(self.variants))))
            newest_first = (variant.words.ctypes.data for variant in reversed(self.variants.values()))
            self._table = _words([len(self.variants), *newest_first])
            _fence()
            self._header[Header.TABLE] = self._table.ctypes.data

    def _report_if_slow(self, entry: Entry) -> None:
        if WEIGHTS in entry.layouts and not self._reported and "ref:" in entry.primitive.implementation:
            self._reported = True
            logging.getLogger("glassine").warning(
                'oneDNN has only plain loops for the %s of "%s", which are very slow',
                self.operation.kind,
                self.names[0],
            )

    def _packed(self, entry: Entry, places: int) -> np.ndarray | None:
        """Return constant weights in the layout that `entry` prefers, unless they are in it already."""
        if not self.operation.constant_weights or (conversion := entry.conversions[WEIGHTS]).converter is None:
            return None
        for other in self.variants.values():
            if other.packed is not None and are_equal(other.entry.conversions[WEIGHTS].preferred, conversion.preferred):
                return other.packed
        raw = np.zeros(size_of(conversion.preferred) + ALIGNMENT, np.uint8)
        packed = raw[-raw.ctypes.data % ALIGNMENT :]
        given = entry.layouts[WEIGHTS], _at(places, OPERANDS + len(entry.layouts))[OPERANDS + 1]
        conversion.converter.execute({SOURCE: given, DESTINATION: (conversion.preferred, packed.ctypes.data)})
        return packed


def _decoded(operation: Operation, key: Sequence[int]) -> Problem:
    words = iter(key)
    layouts = tuple(Layout(tuple(itertools.islice(words, len(order))), order) for order in operation.orders)
    return Problem(operation, layouts, tuple(words))


def _encoded(entry: Entry, key: Sequence[int], packed: np.ndarray | None) -> list[int]:
    """Return a variant's words: its conversions into the workspace, then its primitive."""
    calls: list[list[int]] = []
    used = 0

    def reserved(layout: int) -> tuple[int, int, int]:
        nonlocal used
        start, used = used, used + -(-size_of(layout) // ALIGNMENT) * ALIGNMENT
        return layout, WORKSPACE, start

    def call(primitive: Primitive, arguments: dict[int, tuple[int, int, int]]) -> None:
        if size_of(primitive.scratchpad):
            arguments[SCRATCHPAD] = reserved(primitive.scratchpad)
        words = (word for number, where in arguments.items() for word in (number, *where))
        calls.append([primitive.handle.address, len(arguments), *words])

    operands = {number: (given.address, at, 0) for at, (number, given) in enumerate(entry.layouts.items(), OPERANDS)}
    for number, conversion in entry.conversions.items():
        if number == WEIGHTS and packed is not None:
            operands[number] = conversion.preferred.address, NOWHERE, packed.ctypes.data
        elif conversion.converter is not None:
            given, operands[number] = operands[number], reserved(conversion.preferred.address)
            call(conversion.converter, {SOURCE: given, DESTINATION: operands[number]})
    call(entry.primitive, operands)
    return [used, len(calls), *key, *itertools.chain(*calls)]


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _answer(address: int) -> None:
    """Serve a request. This has a thread to itself: on the caller's it would swallow a Ctrl-C."""
    request = _at(address, len(Request))
    try:
        key = tuple(_at(request[Request.KEY], request[Request.LENGTH]))
        _sites[request[Request.SITE]].admit(key, request[Request.PLACES])
        request[Request.STATUS] = 0
    except CallError as error:
        request[Request.STATUS] = error.code
    except MemoryError:
        request[Request.STATUS] = ENUMS["out_of_memory"]
    finally:
        _python("release_lock")(request[Request.DONE])


def _python(name: str) -> Any:
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThread_{name}", ctypes.pythonapi))


@functools.cache
def _services() -> np.ndarray:
    dnnl, c = library(), ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
    functions = *map(dnnl.function, _DNNL), *map(_python, _PYTHON), c.malloc, c.free, _answer, *(dnnl.openmp or (0, 0))

    return _words([*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions), dnnl.engine.address])


def _fence() -> None:
    """Let other cores see earlier writes before later ones, which a release and then an acquire ensures."""
    gate = threading.Lock()
    gate.acquire()
    gate.release()
    gate.acquire()


def _words(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def _at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _forget_users() -> None:
    for site in _sites.values():
        site._header[Header.USERS] = 0


_sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_users)
