"""Find a model in the cache, or put it there. Whatever goes wrong with the disk, the model is simply compiled."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glassine.cache import digests, files, toolchain
from glassine.cache.entries import Reader, write
from glassine.cache.fingerprints import fingerprint
from glassine.cache.image import Image
from glassine.ir import Op


class Found(NamedTuple):
    """What an entry held, and the files of external data that it was made from."""

    compiled: Any
    external: list[Path]


class _UsersCode(NamedTuple):
    """The fingerprints of the user's passes and operators. `None` stands for code that may depend on anything."""

    passes: str | None
    operators: dict[Op, str | None]

    @staticmethod
    def now(passes: Any) -> _UsersCode:
        return _UsersCode(fingerprint(passes), toolchain.users_operators())

    def covers(self, passes: Any, operators: Collection[Op]) -> bool:
        """Say whether a compile ran no code without a fingerprint. Any code of the user's may call on any operator."""
        is_involved = bool(passes) or any(op in operators or toolchain.is_built_in(op) for op in self.operators)
        return self.passes is not None and (all(self.operators.values()) or not is_involved)


def shelf_for(model: Path | bytes, options: Mapping[str, Any], passes: Any) -> Shelf | None:
    """Return the place of `model` compiled with `options` and `passes`, or `None` if there is no cache or no key."""
    root = files.folder()
    if root is None or not files.size_limit() or not _is_plain(options):
        return None
    users = _UsersCode.now(passes)
    if not users.covers(passes, ()):
        return None
    try:
        return Shelf(root, model, options, passes, users)
    except (OSError, ValueError):
        return None


class Shelf:
    """The entries that may hold one model: those with its options, toolchain and size, which begin their names.

    Contents are compared only if there is such an entry, so a first compile does not wait for them to be hashed.
    """

    def __init__(
        self, root: Path, model: Path | bytes, options: Mapping[str, Any], passes: Any, users: _UsersCode
    ) -> None:
        self._root, self._model, self._options, self._passes, self._users = root, model, options, passes, users
        self._began = time.time_ns()
        self._stamp = None if isinstance(model, bytes) else digests.stamp(model)
        if isinstance(model, Path) and not stat.S_ISREG(model.stat().st_mode):
            raise OSError(f"{model} may not be read twice")
        size = len(model) if isinstance(model, bytes) else model.stat().st_size
        code = users.passes, sorted(map(repr, users.operators.items()))
        self._prefix = digests.of_value(toolchain.identity(), code, options, size) + "-"
        self._digest: str | None = None
        self._hashing: threading.Thread | None = None

    def fetch(self) -> Found | None:
        """Return the model if it is there. If not, begin to hash it for `store`, while the caller compiles."""
        for name in files.names(self._root, self._prefix):
            # Anything may go wrong in reading a damaged file, and `store` will replace it.
            with contextlib.suppress(Exception), files.open_private(self._root / name) as file:
                reader = Reader(file, name)
                if reader.description["digest"] == self._hash():
                    external = self._locate(reader.description["external"])
                    if self._hash_each(external) == reader.description["external"]:
                        return Found(reader.load(), list(external.values()))
        if self._digest is None:
            with contextlib.suppress(RuntimeError):  # the system has no thread to give
                (hashing := threading.Thread(target=self._hash, name="glassine-hash", daemon=True)).start()
                self._hashing = hashing
        return None

    def store(self, compiled: Any, operators: Collection[Op], read: Collection[Path]) -> None:
        """Keep `compiled`, which was made from a model with these `operators` by reading these files."""
        if self._hashing is not None:
            self._hashing.join()
        # A plan may hold what cannot be pickled, and the disk may be full or read-only.
        with contextlib.suppress(Exception):
            if not self._users.covers(self._passes, operators) or not toolchain.is_as_imported():
                return
            if _UsersCode.now(self._passes) != self._users:  # code that changes what it reads has to run every time
                return
            files.create(self._root)
            external = self._locate(self._locations() if len(read) > 1 else ())
            description = {"digest": self._hash(), "external": self._hash_each(external)}
            if description["digest"] and len({*external.values(), *read}) == len(read) and self._is_unchanged(external):
                name = self._prefix + digests.of_value(description) + files.PLAN
                source = "(bytes)" if isinstance(self._model, bytes) else os.fspath(self._model)
                options = ", ".join(f"{name}={value}" for name, value in self._options.items() if value)
                write(self._root / name, description | {"source": source, "options": options}, Image(compiled))

    def _hash(self) -> str | None:
        model = self._model
        with contextlib.suppress(OSError):
            if self._digest is None:
                self._digest = digests.of_bytes(model) if isinstance(model, bytes) else self._hash_file(model)
        return self._digest

    def _hash_file(self, path: Path) -> str:
        return digests.of_files([path], self._root)

    def _hash_each(self, external: Mapping[str, Path]) -> dict[str, str]:
        return {location: self._hash_file(path) for location, path in external.items()}

    def _is_unchanged(self, external: Mapping[str, Path]) -> bool:
        """Say whether what was hashed is what was compiled."""
        is_same = isinstance(self._model, bytes) or digests.stamp(self._model) == self._stamp
        return is_same and all(digests.stamp(path)[-1] <= self._began for path in external.values())

    def _locations(self) -> list[str]:
        from glassine.onnxio.source import external_locations  # loaded by now, but not in a warm start

        return external_locations(self._model) if isinstance(self._model, Path) else []

    def _locate(self, locations: Collection[str]) -> dict[str, Path]:
        """Find external data where the reader would."""
        if not locations:
            return {}
        if isinstance(self._model, bytes):
            raise OSError("bytes have no folder")
        folders = self._model.parent, self._model.resolve().parent
        return {
            location: next((folder / location).resolve() for folder in folders if (folder / location).is_file())
            for location in locations
        }


def _is_plain(value: Any) -> bool:
    """Say whether `repr` tells all there is to know about `value`."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None)) or isinstance(value, np.integer)
