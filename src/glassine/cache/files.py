"""The cache's folder: where it is, who may write to it, and how it is kept within bounds.

Files are complete before they get their names, and never change afterwards, so readers and writers need no lock. Only
files that are named as ours are ever removed: the folder may be one that the user keeps other things in.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from glassine.errors import OptionError

if sys.platform == "win32":
    from glassine.cache import windows

    TICK = windows.TICK
else:
    TICK = 1
    """The nanoseconds in a unit of a file's times."""

FOLDER_SETTING, SIZE_SETTING = "GLASSINE_CACHE", "GLASSINE_CACHE_SIZE"
PLAN, DIGEST, PART = ".plan", ".digest", ".part"

DEFAULT_SIZE = "10GB"
MOST_FILES = {PLAN: 1000, DIGEST: 4000}
"""The most files of each kind, which bounds the time to list the folder."""
ABANDONED_SECONDS = 600
"""An unfinished file that has not grown for this long is taken to be abandoned."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(plan|digest|part)")


def folder() -> Path | None:
    """Return where the cache is, or `None` if `GLASSINE_CACHE` is "off". The folder need not exist."""
    setting = os.environ.get(FOLDER_SETTING, "")
    if setting.lower() in ("off", "0"):
        return None
    if setting:
        return Path(os.path.expanduser(setting)).absolute()
    import platformdirs  # takes as long to import as a small model takes to load

    return platformdirs.user_cache_path("glassine", appauthor=False)


def size_limit() -> int:
    """Return the most bytes that the cache keeps: `GLASSINE_CACHE_SIZE`, or 10 GB."""
    setting = os.environ.get(SIZE_SETTING) or DEFAULT_SIZE
    if not (parts := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([kmgt]?)b?", setting.strip().lower())):
        raise OptionError(f'{SIZE_SETTING} must be a size such as "500MB" or "20GB", not {setting!r}')
    return int(float(parts[1]) * _UNITS[parts[2]])


def clear() -> int:
    """Empty the cache and return the bytes that it held. Models that are running are not disturbed."""
    root = folder()
    return sum(status.st_size for path, status in (listing(root) if root else ()) if remove(path))


def names(root: Path, prefix: str = "") -> list[str]:
    """Return the names of our files that begin with `prefix`."""
    try:
        return sorted(name for name in os.listdir(root) if name.startswith(prefix) and _OURS.fullmatch(name))
    except OSError:
        return []


def listing(root: Path) -> list[tuple[Path, os.stat_result]]:
    """Return our files, the most recently used first."""
    found = []
    for name in names(root):
        with contextlib.suppress(OSError):  # another process has just removed it
            found.append((root / name, os.lstat(root / name)))
    return sorted(found, key=lambda pair: -pair[1].st_mtime_ns)


def remove(path: Path) -> bool:
    """Remove a file unless it is gone already, and say whether this did. Windows keeps one that a model has mapped."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    except PermissionError:
        if sys.platform != "win32":
            raise
        return False
    return True


def make_room(root: Path, size: int) -> None:
    """Remove abandoned files, and the least recently used ones until `size` more bytes are within the limit."""
    room, places = size_limit() - size, dict(MOST_FILES)
    for path, status in listing(root):
        if path.suffix == PART:
            is_kept = time.time() - status.st_mtime < ABANDONED_SECONDS
        else:
            places[path.suffix] -= 1
            room -= status.st_size * (path.suffix == PLAN)
            is_kept = places[path.suffix] >= 0 and (room >= 0 or path.suffix == DIGEST)
        if not is_kept:
            remove(path)


def create(root: Path) -> None:
    """Make the folder, for its owner alone, unless it exists."""
    root.mkdir(0o700, parents=True, exist_ok=True)


def open_private(path: Path) -> BinaryIO:
    """Open a file that nobody else can have written. What the cache holds is run as code."""
    if sys.platform == "win32":
        descriptor = windows.open_existing(path)
    else:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not _is_private(descriptor):
        os.close(descriptor)
        raise PermissionError(f"{path} is not a file of this user's alone")
    return open(descriptor, "rb", buffering=0)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a private file, which takes the place of `path` if the block ends well."""
    part = path.with_name(os.urandom(16).hex() + PART)
    try:
        with open(_create_private(part), "wb") as file:
            yield file
        os.replace(part, path)
    except BaseException:
        with contextlib.suppress(OSError):
            part.unlink()
        raise


def set_times(file: BinaryIO, moment: int) -> None:
    """Set when an open file was last read and written, in nanoseconds. It keeps multiples of `TICK`."""
    if sys.platform == "win32":
        windows.set_times(file.fileno(), moment)
    else:
        os.utime(file.fileno(), ns=(moment, moment))


def _create_private(path: Path) -> int:
    if sys.platform == "win32":
        return windows.create_private(path)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    if sys.platform == "win32":
        return stat.S_ISREG(status.st_mode) and windows.is_private(descriptor)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
