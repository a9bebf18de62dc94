"""One compiled model on disk: a fixed head, a description, the records, then the arrays.

Each part has a checksum. The arrays may be gigabytes, so theirs is checked only if the file is not *sealed*. The seal
is a mark in the last six digits of the file's mtime. Any write removes it, and so does a restart, which may have lost
unwritten pages. The rest of the mtime says when the entry was last used.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from glassine.cache import files, records
from glassine.cache.image import Image
from glassine.jit.direct import aligned
from glassine.jit.tensor import ALIGNMENT
from glassine.runtime.arenas import HUGE_PAGE
from glassine.runtime.host import map_file

MAPPED = 1 << 20
"""Smaller data is read instead: a process may have only so many mappings."""

_MAGIC, _LAYOUT = b"glassin1", struct.Struct("<8s6Q")
_MILLISECOND = 1_000_000
_NO_DATA = np.empty(0, np.uint8)


class Entry(NamedTuple):
    """A model in the cache: where it first came from, its options, its bytes, and when it was last used."""

    path: Path
    source: str
    options: str
    size: int
    used: float


class Damaged(Exception):
    """An entry is truncated, misnamed or fails a checksum."""


class _Head(NamedTuple):
    """The size and the checksum of each part."""

    magic: bytes
    description: int
    description_sum: int
    pickled: int
    pickled_sum: int
    data: int
    data_sum: int

    @property
    def data_start(self) -> int:
        end = _LAYOUT.size + self.description + self.pickled
        return end + -end % ALIGNMENT


def entries() -> list[Entry]:
    """Return the models in the cache, the most recently used first."""
    root, found = files.folder(), []
    for path, status in files.listing(root) if root else ():
        if path.suffix == files.PLAN:
            about = {"source": "(unreadable)", "options": ""}
            with contextlib.suppress(OSError, Damaged, records.StaleFormat), files.open_private(path) as file:
                about = Reader(file, path.name).description
            found.append(Entry(path, about["source"], about["options"], status.st_size, status.st_mtime))
    return found


class Reader:
    """An open entry. Its `description` is at hand; the rest is read on request."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._status = file, os.fstat(file.fileno())
        self._head = head = _Head(*_LAYOUT.unpack(file.read(_LAYOUT.size).ljust(_LAYOUT.size)))
        if head.magic != _MAGIC or head.data_start + head.data != self._status.st_size:
            raise Damaged
        written_as, self.description = records.load(self._read(head.description, head.description_sum), _NO_DATA)
        if written_as != name:
            raise Damaged

    def load(self) -> Any:
        """Return the object that the entry holds."""
        file, head = self._file, self._head
        pickled = self._read(head.pickled, head.pickled_sum)
        file.seek(head.data_start)
        if head.data < MAPPED:
            data = aligned(head.data)
            data[:] = np.frombuffer(self._read(head.data, head.data_sum), np.uint8)
        else:
            is_sealed = self._status.st_mtime_ns % _MILLISECOND == _mark(head)
            if not is_sealed and _checksum(iter(lambda: file.read(HUGE_PAGE), b"")) != head.data_sum:
                raise Damaged
            data = map_file(file.fileno(), self._status.st_size)[head.data_start :]
        _seal(file, head)
        return records.load(pickled, data)

    def _read(self, size: int, checksum: int) -> bytes:
        data = self._file.read(size)
        if zlib.crc32(data) != checksum:
            raise Damaged
        return data


def write(path: Path, description: dict[str, Any], image: Image) -> None:
    """Write an entry, unless it is over the cache's limit or would take more than half of the disk's free space."""
    described = records.dump((path.name, description)).pickled
    parts = len(described), zlib.crc32(described), len(image.pickled), zlib.crc32(image.pickled)
    head = _Head(_MAGIC, *parts, image.arrays.size, 0)
    size = head.data_start + head.data
    if size > files.size_limit():
        return
    files.make_room(path.parent, size)
    import shutil  # a warm start has no use for these
    from concurrent.futures import ThreadPoolExecutor

    if 2 * size > shutil.disk_usage(path.parent).free:
        return
    front = (bytes(_LAYOUT.size) + described + image.pickled).ljust(head.data_start, b"\0")
    with files.replacing(path) as file, ThreadPoolExecutor(1) as thread:
        checksum = thread.submit(_checksum, image.arrays.data())
        for page in _in_huge_pages([np.frombuffer(front, np.uint8), *image.arrays.data()]):
            file.write(page)
        head = head._replace(data_sum=checksum.result())
        file.seek(0)
        file.write(_LAYOUT.pack(*head))
        file.flush()
        _seal(file, head)
    files.make_room(path.parent, 0)  # other writers may have counted on the same room


def _in_huge_pages(parts: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """Cut bytes into chunks of one huge page, so that the system can cache and map the file in huge pages."""
    page, filled = np.empty(HUGE_PAGE, np.uint8), 0
    for part in parts:
        while len(part):
            count = min(len(part), HUGE_PAGE - filled)
            page[filled : filled + count], part, filled = part[:count], part[count:], filled + count
            if filled == HUGE_PAGE:
                yield page.data
                filled = 0
    yield page[:filled].data


def _checksum(chunks: Iterable[Any]) -> int:
    return functools.reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), chunks, 0)


def _seal(file: BinaryIO, head: _Head) -> None:
    moment = time.time_ns() // _MILLISECOND * _MILLISECOND + _mark(head)
    with contextlib.suppress(OSError):  # on a read-only disk, the check is made every time
        files.set_times(file, moment)


def _mark(head: _Head) -> int:
    return zlib.crc32(_boot() + _LAYOUT.pack(*head)) * files.TICK % _MILLISECOND


def _boot() -> bytes:
    """Return an identifier of this boot of the machine."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        uptime = time.monotonic() if sys.platform == "win32" else time.clock_gettime(time.CLOCK_MONOTONIC)
        return b"%d" % ((time.time() - uptime) // 60)
