"""Prepared primitives, shared between steps and between models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from glassine.errors import OptionError
from glassine.onednn.library import lock

if TYPE_CHECKING:
    from glassine.onednn.primitives import Entry
    from glassine.onednn.problems import Problem


class PrimitiveCache:
    """A thread-safe cache of at most `capacity` entries: 0 keeps none, and `None` keeps all.

    The key is the structure of the problem. With `key_scope="name"`, the names of its input and weights join it.
    An entry lives on for as long as a model uses it, whatever becomes of it here.
    """

    def __init__(self, capacity: int | None = 1024, key_scope: Literal["structure", "name"] = "structure") -> None:
        if capacity is not None and (type(capacity) is not int or capacity < 0):
            raise OptionError(f"capacity must be a number of entries, 0 or more, or None, not {capacity!r}")
        if key_scope not in ("structure", "name"):
            raise OptionError(f'key_scope must be "structure" or "name", not {key_scope!r}')
        self._capacity, self._key_scope = capacity, key_scope
        self._entries: OrderedDict[tuple[Problem, tuple[str, ...]], Entry] = OrderedDict()
        self.hits = self.misses = self.evictions = 0

    @property
    def capacity(self) -> int | None:
        """The most entries that it keeps."""
        return self._capacity

    @property
    def key_scope(self) -> str:
        """Either "structure" or "name"."""
        return self._key_scope

    @property
    def entry_count(self) -> int:
        """How many problems it holds."""
        with lock:
            return len(self._entries)

    @property
    def object_count(self) -> int:
        """How many descriptors, primitives, layouts and converters its entries hold."""
        with lock:
            return sum(entry.object_count for entry in self._entries.values())

    def clear(self) -> None:
        """Drop every entry and reset the counts."""
        with lock:
            self._entries.clear()
            self.hits = self.misses = self.evictions = 0

    def _get(self, problem: Problem, names: tuple[str, ...] = ()) -> Entry:
        key = problem, names if self._key_scope == "name" else ()
        with lock:
            if key in self._entries:
                self.hits += 1
                self._entries.move_to_end(key)
                return self._entries[key]
            self.misses += 1
            from glassine.onednn.primitives import build  # every start imports this module, and few need that one

            entry = build(problem)
            if self._capacity != 0:
                self._entries[key] = entry
            if self._capacity is not None and len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
                self.evictions += 1
            return entry

    def __repr__(self) -> str:
        counts = f"{self.entry_count} entries, {self.hits} hits, {self.misses} misses, {self.evictions} evictions"
        return f"<PrimitiveCache: {counts}>"


_shared = PrimitiveCache()
_chosen: ContextVar[PrimitiveCache] = ContextVar("cache")


def current_cache() -> PrimitiveCache:
    """Return the cache that a model compiled now would use: the one that all share, except within `using`."""
    return _chosen.get(_shared)


@contextmanager
def using(cache: PrimitiveCache) -> Iterator[PrimitiveCache]:
    """Give `cache` to the models that are compiled or unpickled within this block. They keep it afterwards."""
    if not isinstance(cache, PrimitiveCache):
        raise OptionError(f"using takes a PrimitiveCache, not {type(cache).__name__}")
    token = _chosen.set(cache)
    try:
        yield cache
    finally:
        _chosen.reset(token)
