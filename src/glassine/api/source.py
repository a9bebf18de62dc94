"""The source of a compiled model. The model keeps only packed weights, and reads the original ones from here."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glassine import torchio
from glassine.cache import digests
from glassine.cache.contents import Contents, FileVersion
from glassine.errors import ModelError
from glassine.ir import Graph, clone
from glassine.ir.origins import adopt
from glassine.runtime.process import delaying_forks

_KEPT_BYTES = 16 << 20
"""A model no larger than this, with its external data, is kept in memory so that it outlives its files."""


class IdentifiedGraph(NamedTuple):
    """A graph with a digest of all that it holds, under which the disk cache may keep its program."""

    graph: Graph
    digest: str


class Source:
    """A model that can be read again with the contents that it first had."""

    edits: dict[str, Any] | None = None
    """Plain data that tells how a subclass changes the graph, for the key of the disk cache."""
    _is_exported = False  # pickles of version 0.1.0 lack it

    def __init__(self, given: Any) -> None:
        given, digest = given if isinstance(given, IdentifiedGraph) else (given, None)
        if torchio.is_program(given):
            given = torchio.read(given)
            digest = digests.of_value(torchio.describe(given))
        self._graph: Graph | None = None
        self._copy: bytes | None = None
        self._external_copies: dict[str, np.ndarray] = {}
        self.serialized = None if isinstance(given, Graph) else _resolve(given)
        """Its file or its bytes, unless it came as a graph."""
        self._is_exported = torchio.is_exported(given)
        self.contents = None if self.serialized is None else Contents(self.serialized)
        if isinstance(given, Graph):
            self._graph = clone(given)[0]
            adopt(self._graph)
            self.contents = None if digest is None else Contents(digest.encode())

    @property
    def onnx(self) -> Path | bytes | None:
        """Its file or its bytes, if they are ONNX."""
        return None if self._is_exported else self.serialized

    def changed(self) -> Path | None:
        """Return one of its files that no longer has the same contents, if there is one."""
        return None if self.contents is None else self.contents.changed()

    def graph(self) -> Graph:
        """Return the model's graph, which must not be edited."""
        copy, external_copies = self._copy, self._external_copies  # another thread may be about to drop them
        if self._graph is not None:
            return self._graph
        with delaying_forks():
            from glassine.onnxio.source import ModelWithData

        assert self.contents is not None
        if copy is not None:
            external = {location: data.tobytes() for location, data in external_copies.items()}
            graph = self._graph = self._read(ModelWithData(copy, external))
            self._copy, self._external_copies = None, {}
            return graph
        if self.contents.external is None:
            return self._read_first(self.contents)
        self._require_unchanged()
        graph = self._read(self.serialized)
        self._require_unchanged()
        return graph

    def copy_external_data(self) -> dict[str, np.ndarray]:
        """Return a small model's external data for its cache entry, which a warm start maps instead of reading it."""
        if self.contents is not None and _is_small(self.contents):
            with contextlib.suppress(OSError):
                external = self.contents.external or {}
                return {location: np.fromfile(file.path, np.uint8) for location, file in external.items()}
        return {}

    def keep_if_small(self, external_copies: dict[str, np.ndarray]) -> None:
        """Keep a copy of a small model that came from the cache, with the external data that its entry held."""
        contents = self.contents
        if contents is None or self._graph is not None or self._copy is not None or not _is_small(contents):
            return
        if (
            isinstance(file := contents.model, FileVersion)
            and external_copies.keys() == (contents.external or {}).keys()
        ):
            with contextlib.suppress(OSError):
                copy = file.path.read_bytes()
                if file.matches(file.path):
                    self._external_copies, self._copy = external_copies, copy

    def _read(self, serialized: Any) -> Graph:
        with delaying_forks():
            from glassine import onnxio

        return torchio.read(serialized) if self._is_exported else onnxio.read(serialized)

    def _read_first(self, contents: Contents) -> Graph:
        """Read a file and record its external data. Keep the graph if it is small or cannot be read again."""
        from glassine.onnxio.source import external_locations

        assert isinstance(contents.model, FileVersion)
        began, path, external = time.time_ns(), contents.model.path, {}
        graph = self._read(path)
        used = graph.info["files"][1:]
        with contextlib.suppress(ModelError, OSError):  # a file has just gone, which the comparison below notices
            external = contents.find_external(external_locations(path) if used and path.is_file() else ())
        contents.external = external
        is_as_read = (
            contents.model.matches(path)
            and list(dict.fromkeys(file.path for file in external.values())) == used
            and not any(file.was_changed_since(began) for file in external.values())
        )
        if not is_as_read:
            contents.model.invalidate()
        if not is_as_read or _is_small(contents):
            self._graph = graph
        return graph

    def _require_unchanged(self) -> None:
        if changed := self.changed():
            raise ModelError(f"{changed} is needed again, but has changed since it was compiled; compile it again")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Those of version 0.1.0 know each file only by its size and its time of modification."""
        stamps = state.pop("_stamps", None)
        vars(self).update(state)
        if stamps is None:
            return
        self._external_copies = {}
        self.contents = None if self.serialized is None else Contents(self.serialized)
        if self.contents is not None and isinstance(self.contents.model, FileVersion):
            is_kept = self._graph is not None or self._copy is not None
            if is_kept or any(_size_and_time(path) != stamp for path, stamp in stamps.items()):
                self.contents.model.invalidate()
                self.contents.external = {}


def _is_small(contents: Contents) -> bool:
    return contents.size + sum(file.size for file in (contents.external or {}).values()) <= _KEPT_BYTES


def _resolve(given: Any) -> Path | bytes:
    """Return the file or the bytes of a model. The usual cases avoid the reader, which imports every operator."""
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):
        return Path(os.fsdecode(given)).absolute()
    if isinstance(given, bytes):
        return given
    with delaying_forks():
        from glassine.onnxio import resolve

    found = resolve(given)
    return found.absolute() if isinstance(found, Path) else found


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns
