"""Find a model in the cache, or put it there. Whatever goes wrong with the disk, the model is simply compiled."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glassine.cache import digests, files, records, toolchain
from glassine.cache.contents import Contents, FileVersion
from glassine.cache.entries import Reader, write
from glassine.cache.fingerprints import fingerprint
from glassine.ir import Op


class _UsersCode(NamedTuple):
    """The fingerprints of the user's passes and operators. `None` stands for code that may depend on anything."""

    passes: str | None
    operators: dict[Op, str | None]

    @staticmethod
    def now(passes: Any) -> _UsersCode:
        return _UsersCode(fingerprint(passes), toolchain.users_operators())

    def covers(self, passes: Any, operators: Collection[Op]) -> bool:
        """Say whether all the user's code that a compile ran has a fingerprint. Such code may call on any operator."""
        is_involved = bool(passes) or any(op in operators or toolchain.is_built_in(op) for op in self.operators)
        return self.passes is not None and (all(self.operators.values()) or not is_involved)


def key_for(contents: Contents, options: Mapping[str, Any], passes: Any) -> CacheKey | None:
    """Return the key of a model compiled with `options` and `passes`, or `None` if it cannot be cached."""
    root = files.folder()
    if root is None or not files.size_limit() or not _is_plain(options):
        return None
    users = _UsersCode.now(passes)
    if not users.covers(passes, ()):
        return None
    try:
        return CacheKey(root, contents, options, passes, users)
    except (OSError, ValueError):
        return None


class CacheKey:
    """Identifies the cache entry of one model with one set of options.

    An entry's name begins with a digest of the options, the toolchain and the model's size. Contents are compared only
    if there is such an entry, so a first compile does not wait for them to be hashed.
    """

    def __init__(
        self, root: Path, contents: Contents, options: Mapping[str, Any], passes: Any, users: _UsersCode
    ) -> None:
        self._root, self._contents, self._options, self._passes, self._users = root, contents, options, passes, users
        code = users.passes, sorted(map(repr, users.operators.items()))
        self._prefix = digests.of_value(toolchain.identity(), code, options, contents.size) + "-"

    def fetch(self) -> Any:
        """Return what the entry holds, or `None` if there is none. On a hit, the contents learn their external data."""
        contents = self._contents
        for name in files.names(self._root, self._prefix):
            # Anything may go wrong in reading a damaged or stale file, and `store` will replace it.
            with contextlib.suppress(Exception), files.open_private(self._root / name) as file:
                reader = Reader(file, name)
                if reader.description["digest"] == contents.digest():
                    external = contents.find_external(reader.description["external"])
                    if _digests(external) == reader.description["external"]:
                        compiled, contents.external = reader.load(), external
                        return compiled
        return None

    def store(self, compiled: Any, operators: Collection[Op]) -> None:
        """Write the entry for `compiled`, which was made from a model with these `operators`."""
        contents = self._contents
        # A plan may hold what is not plain data, and the disk may be full or read-only.
        with contextlib.suppress(Exception):
            if not self._users.covers(self._passes, operators) or not toolchain.is_as_imported():
                return
            if _UsersCode.now(self._passes) != self._users:  # code that changes what it reads has to run every time
                return
            if contents.external is None or contents.whole_digest() is None or contents.changed():
                return
            files.create(self._root)
            description = {"digest": contents.digest(), "external": _digests(contents.external)}
            name = self._prefix + digests.of_value(description) + files.PLAN
            source = "(bytes)" if isinstance(contents.model, bytes) else os.fspath(contents.model.path)
            options = ", ".join(f"{name}={value}" for name, value in self._options.items() if value)
            write(self._root / name, description | {"source": source, "options": options}, records.dump(compiled))


def _digests(external: Mapping[str, FileVersion]) -> dict[str, str | None]:
    return {location: file.digest() for location, file in external.items()}


def _is_plain(value: Any) -> bool:
    """Say whether `repr` describes `value` completely."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None)) or isinstance(value, np.integer)
