"""The contents that a model was compiled from, identified by digests, and whether its files still hold them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from glassine.cache import digests, files
from glassine.errors import ModelError
from glassine.external_data import locate


class FileVersion:
    """A file as it was when this object was made. A pipe or a missing file has no digest, and matches nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digest: str | None = None
        self._stamp: digests.Stamp | None = None
        now = time.time_ns()
        with contextlib.suppress(OSError):
            self._stamp = digests.stamp(path) if os.path.isfile(path) else None
        self._is_stamp_reliable = self._stamp is not None and digests.has_settled(self._stamp.changed, now)
        self.size = self._stamp.size if self._stamp else 0

    def digest(self) -> str | None:
        """Return the digest of its contents, or `None` if the file changed before it was first hashed."""
        if self._digest is None and self._stamp is not None:
            with contextlib.suppress(OSError):
                found = digests.of_files([self.path], files.folder())
                if digests.stamp(self.path) == self._stamp:
                    self._digest = found
        return self._digest

    def matches(self, path: Path) -> bool:
        """Say whether `path` holds these contents now. It is hashed only if its stamp leaves that open."""
        now = FileVersion(path)
        if self._stamp is None or now._stamp is None or now.size != self.size:
            return False
        if now._stamp == self._stamp and (self._is_stamp_reliable or self._digest is None):
            return True
        if self._digest is None or now.digest() != self._digest:
            return False
        self._stamp, self._is_stamp_reliable = now._stamp, now._is_stamp_reliable
        return True

    def was_changed_since(self, moment: int) -> bool:
        """Say whether this version dates from between `moment` and now. A file server's clock may be ahead of ours."""
        return self._stamp is None or moment < self._stamp.changed <= time.time_ns()

    def invalidate(self) -> None:
        """Make it match nothing, because what was read from the file may have been another version."""
        self._stamp = self._digest = None


class Contents:
    """A model's bytes, or one version of its file and of its external data."""

    def __init__(self, model: Path | bytes) -> None:
        self.model = model if isinstance(model, bytes) else FileVersion(model)
        self.external: dict[str, FileVersion] | None = {} if isinstance(model, bytes) else None
        """By the names that the model uses. It is `None` until the model has been read or found in the cache."""
        self._digest_of_bytes: str | None = None

    @property
    def size(self) -> int:
        """The bytes of the model without its external data."""
        return len(self.model) if isinstance(self.model, bytes) else self.model.size

    def digest(self) -> str | None:
        """Return the digest of the model without its external data, if it can be known."""
        if isinstance(self.model, FileVersion):
            return self.model.digest()
        self._digest_of_bytes = self._digest_of_bytes or digests.of_bytes(self.model)
        return self._digest_of_bytes

    def whole_digest(self) -> str | None:
        """Return the digest of the model with its external data, as `digests.of_files` gives it, if it can be known."""
        external = {file.path: file.digest() for file in (self.external or {}).values()}
        found = [self.digest(), *external.values()]
        if None in found:
            return None
        return digests.of_value(*found) if external else found[0]

    def find_external(self, locations: Iterable[str]) -> dict[str, FileVersion]:
        """Return the external data if it is known, or else the present versions of the files with these names."""
        if self.external is not None or isinstance(self.model, bytes):
            return self.external or {}
        return {location: FileVersion(locate(self.model.path, location)) for location in locations}

    def changed(self) -> Path | None:
        """Return a file that would now be read with other contents, or that is gone, if there is one."""
        if isinstance(self.model, bytes):
            return None
        if not self.model.matches(self.model.path):
            return self.model.path
        for location, file in (self.external or {}).items():
            try:
                if not file.matches(path := locate(self.model.path, location)):  # a link may lead elsewhere by now
                    return path
            except ModelError:
                return file.path
        return None
