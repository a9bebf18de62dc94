"""Digests of the contents of files, remembered until the files change."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from glassine.cache import files

if sys.platform == "win32":
    from glassine.cache import windows

CHUNK = 1 << 22
"""Large, so that a thread that hashes seldom has to wait for the GIL."""


class Stamp(NamedTuple):
    """The facts about a file that change when its contents do."""

    size: int
    inode: int
    modified: int
    changed: int
    """Its ctime, which copying and unpacking do not preserve."""


def of_value(*parts: object) -> str:
    """Return the digest of plain data."""
    return of_bytes(ascii(parts).encode())


def of_bytes(data: bytes | memoryview) -> str:
    """Return the digest of `data`. SHA-256 is the one that CPUs have instructions for."""
    return hashlib.sha256(data).hexdigest()[:32]


def of_files(paths: Sequence[str | Path], root: Path | None) -> str:
    """Return the digest of what these files hold, reading them only if the cache at `root` does not remember it."""
    if root is None:
        return _read(paths)
    note = root / (of_value(*map(str, paths)) + files.DIGEST)
    began, stamps = time.time_ns(), [stamp(path) for path in paths]
    with contextlib.suppress(OSError), files.open_private(note) as file:
        digest = file.read(32).decode(errors="replace")
        if file.read(33) == of_value(stamps, digest).encode():
            return digest
    digest = _read(paths)
    if stamps == [stamp(path) for path in paths] and all(has_settled(found.changed, began) for found in stamps):
        with contextlib.suppress(OSError):
            files.create(root)
            with files.replacing(note) as file:
                file.write((digest + of_value(stamps, digest)).encode())
    return digest


def stamp(path: str | Path) -> Stamp:
    """Return a file's present stamp."""
    status = os.stat(path)
    changed = status.st_ctime_ns
    if sys.platform == "win32":  # where that is the time of creation
        changed = windows.change_time(path)
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, changed)


def has_settled(changed: int, now: int) -> bool:
    """Say whether a further change to a file would get a later ctime than `changed`.

    File systems count in clock ticks, or even in seconds.
    """
    return now - changed > (20_000_000 if changed % 1_000_000_000 else 2_000_000_000)


def _read(paths: Sequence[str | Path]) -> str:
    """Return the digest of one file as `of_bytes` would, or that of several files' digests."""
    found = []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            digest = hashlib.sha256()
            while chunk := file.read(CHUNK):
                digest.update(chunk)
        found.append(digest.hexdigest()[:32])
    return found[0] if len(found) == 1 else of_value(*found)
