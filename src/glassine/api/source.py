"""Where a compiled model came from. The model keeps only packed weights, and comes back here for the original ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from glassine.errors import ModelError
from glassine.ir import Graph, clone
from glassine.ir.origins import adopt

_KEPT_BYTES = 16 << 20
"""A model no larger than this is kept whole, so that it outlives its file."""


class Source:
    """A model that can be read again, as it was the first time."""

    def __init__(self, given: Any) -> None:
        self._graph: Graph | None = None
        self._copy: bytes | None = None
        self.serialized = None if isinstance(given, Graph) else _resolve(given)
        """Its file or its bytes, unless it came as a graph."""
        if isinstance(given, Graph):
            self._graph = clone(given)[0]
            adopt(self._graph)
        self._stamps = {self.serialized: _stamp(self.serialized)} if isinstance(self.serialized, Path) else {}

    @property
    def files(self) -> list[Path]:
        """The model's file, then those of its external data once they are known."""
        return list(self._stamps)

    def changed(self) -> Path | None:
        """Return one of its files that is no longer what it was, if there is one."""
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def graph(self) -> Graph:
        """Return the model's graph, which must not be edited."""
        if self._graph is not None:
            return self._graph
        from glassine.onnxio import read

        if (changed := self.changed()) and self._copy is None:
            raise ModelError(f"{changed} is needed again, but has changed since it was compiled; compile it again")
        graph = read(self._copy if changed else self.serialized)
        self._watch(graph.info["files"])
        if self._is_small():
            self._graph, self._copy = graph, None
        return graph

    def skip_reading(self, external: Iterable[Path]) -> None:
        """Learn the files of a model that came from the cache, so that it can be read later as if it had been now."""
        self._watch(external)
        if self._graph is None and len(self._stamps) == 1 and self._is_small():
            with contextlib.suppress(OSError):
                self._copy = self.files[0].read_bytes()

    def _watch(self, paths: Iterable[Path]) -> None:
        self._stamps = self._stamps | {path: _stamp(path) for path in paths if path not in self._stamps}

    def _is_small(self) -> bool:
        return bool(self._stamps) and sum(stamp[0] for stamp in self._stamps.values() if stamp) <= _KEPT_BYTES


def _resolve(given: Any) -> Path | bytes:
    """Do without the reader if possible: it imports every operator, and a model from the cache needs none."""
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):
        return Path(os.fsdecode(given)).absolute()
    if isinstance(given, bytes):
        return given
    from glassine.onnxio import resolve

    found = resolve(given)
    return found.absolute() if isinstance(found, Path) else found


def _stamp(path: Path) -> tuple[int, ...]:
    """Return a file's size and time. A pipe, whose time moves as it is filled, has neither."""
    try:
        found = path.stat()
    except OSError:
        return ()
    return (found.st_size, found.st_mtime_ns) if found.st_size else ()
