"""Where a compiled model came from. The model keeps only packed weights, and comes back here for the original ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from glassine.errors import ModelError
from glassine.ir import Graph, clone
from glassine.ir.origins import adopt
from glassine.onnxio import read, resolve

_KEPT_BYTES = 16 << 20
"""A model no larger than this is kept whole, so that it outlives its file."""


class Source:
    """A model that can be read again, as it was the first time."""

    def __init__(self, given: Any) -> None:
        self._held: Graph | Path | bytes = clone(given)[0] if isinstance(given, Graph) else resolve(given)
        if isinstance(self._held, Path):
            self._held = self._held.absolute()
        elif isinstance(self._held, Graph):
            adopt(self._held)
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def graph(self) -> Graph:
        """Return the model's graph, which must not be edited."""
        if isinstance(self._held, Graph):
            return self._held
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} is needed again, but has changed since it was compiled; compile it again")
        graph = read(self._held)
        self._stamps = {path: _stamp(path) for path in graph.info["files"]}
        if self._stamps and sum(stamp[0] for stamp in self._stamps.values() if stamp) <= _KEPT_BYTES:
            self._held = graph
        return graph


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        found = path.stat()
    except OSError:
        return ()
    return found.st_size, found.st_mtime_ns
