"""The bytes of a built file: a header, aligned blobs with checksums, and an index in JSON."""

from __future__ import annotations

import json
import os
import struct
import threading
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from glassine.errors import ModelError, UnsupportedError
from glassine.jit.direct import aligned
from glassine.runtime.host import map_file

SUFFIX = ".glassine"
MAGIC = b"\x89GLSN\r\n\x1a"
VERSION = 1
"""Raise it for anything that the last release could not read or run. Files of every earlier version must still open."""

_HEADER = struct.Struct("<8sIIQQ")
"""The magic, the version, and the index's CRC-32, offset and size. A CRC-32 of these follows, in every version."""
_ALIGNMENT = 64
_PAGE = 4096
_SUMMED_BYTES = 64 << 10
_HUGE_PAGE = 2 << 20
_MAPPED_BYTES = 1 << 20
"""A smaller file is read, which is as fast and leaves the model independent of it."""
_BYTES_PER_THREAD = 8 << 20
"""Checking less than this takes about as long as starting a thread."""


class Blob(NamedTuple):
    """A range of the file's bytes."""

    offset: int
    size: int
    checksum: int


def is_built(source: object) -> bool:
    """Say whether `source` is the path of a built file.

    Only the suffix tells. Bytes, or a file that passes for ONNX, may come from a stranger and must never run as code.
    """
    return isinstance(source, str | os.PathLike) and os.fsdecode(source).endswith(SUFFIX) and "://" not in str(source)


def _array_checksum(data: np.ndarray) -> int:
    """Return the CRC-32 of the bytes. In a large array, each page is first added up, at the speed of memory."""
    if len(data) < _SUMMED_BYTES:
        return zlib.crc32(data.data)
    whole = len(data) - len(data) % _PAGE
    sums = np.add.reduce(data[:whole].view("<u8").reshape(-1, _PAGE // 8), axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data))


class Writer:
    """Appends blobs to an empty file. Equal ones are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, _ALIGNMENT
        self._pending = bytearray(_ALIGNMENT)
        self._offsets: dict[bytes, int] = {}

    def add_bytes(self, data: bytes) -> Blob:
        """Store object code or text."""
        return Blob(self._place(memoryview(data)), len(data), zlib.crc32(data))

    def add_array(self, array: np.ndarray) -> Blob:
        """Store the elements of an array, in row-major order."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return Blob(self._place(data.data), len(data), _array_checksum(data))

    def finish(self, index: dict[str, Any]) -> None:
        """Write the index and the header."""
        text = json.dumps(index, separators=(",", ":")).encode().ljust(_ALIGNMENT)  # a kernel may read past an array
        header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(text), self._size, len(text))
        self._file.write(self._pending + text)
        self._file.seek(0)
        self._file.write(header + zlib.crc32(header).to_bytes(4, "little"))

    def _place(self, data: memoryview) -> int:
        import hashlib  # opening a file has no use for it

        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self._size
            self._append(data)
            self._append(memoryview(bytes(-len(data) % _ALIGNMENT)))
        return self._offsets[digest]

    def _append(self, data: memoryview) -> None:
        """Write in whole huge pages, so that the system can cache and map the file in them."""
        self._size += len(data)
        while data:
            room = _HUGE_PAGE - len(self._pending)
            self._pending += data[:room]
            data = data[room:]
            if len(self._pending) == _HUGE_PAGE:
                self._file.write(self._pending)
                self._pending.clear()


class Container:
    """An open built file. It stays usable if the file is removed or replaced."""

    def __init__(self, source: Path | bytes) -> None:
        self.name = "the built model" if isinstance(source, bytes) else str(source)
        self.data = _copied(source) if isinstance(source, bytes) else _contents(source)
        self.header = self.data[: _HEADER.size + 4].tobytes()
        """It identifies the file, since every checksum leads up to it."""
        self._checked: set[Blob] = set()
        self.index: dict[str, Any] = json.loads(self.read(self._find_index()))

    def read(self, blob: Blob) -> bytes:
        """Return what `Writer.add_bytes` stored."""
        data = self.view(blob).tobytes()
        if zlib.crc32(data) != blob.checksum:
            raise self._wrong_checksum(blob)
        return data

    def view(self, blob: Blob) -> np.ndarray:
        """Return the bytes of an array, in place. They must pass `check_arrays` before they are used."""
        return self.data[blob.offset : blob.offset + blob.size]

    def check_arrays(self, blobs: Collection[Blob], threads: int) -> None:
        """Raise an error if one of these arrays is damaged."""
        waiting = sorted(set(blobs) - self._checked, key=lambda blob: -blob.size)
        results: dict[Blob, int] = {}
        turns = iter(waiting)

        def work() -> None:
            for blob in turns:
                results[blob] = _array_checksum(self.view(blob))

        count = min(threads, sum(blob.size for blob in waiting) // _BYTES_PER_THREAD)
        others = [threading.Thread(target=work, name="glassine-check", daemon=True) for _ in range(count - 1)]
        for thread in others:
            thread.start()
        work()
        for thread in others:
            thread.join()
        for blob in waiting:
            if results.get(blob) != blob.checksum:
                raise self._wrong_checksum(blob)
        self._checked.update(waiting)

    def damaged(self, problem: str) -> ModelError:
        """Return the error for a file that is not as it was written."""
        return ModelError(f"{self.name} is damaged: {problem}; copy or build it again")

    def _wrong_checksum(self, blob: Blob) -> ModelError:
        return self.damaged(f"the {blob.size:,} bytes at offset {blob.offset:,} do not match their checksum")

    def _find_index(self) -> Blob:
        header, size = self.header, len(self.data)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise ModelError(f"{self.name} is not a built model: it starts with {header[:24]!r}")
        if size < _HEADER.size + 4:
            raise ModelError(f"{self.name} is truncated: it has only {size} bytes; copy or build it again")
        if zlib.crc32(header[:-4]) != int.from_bytes(header[-4:], "little"):
            raise self.damaged("its header does not match its checksum")
        _, version, checksum, offset, length = _HEADER.unpack_from(header)
        if version > VERSION:
            raise UnsupportedError(
                f"{self.name} is in version {version} of the format, and this glassine reads up to version {VERSION}; "
                "upgrade glassine, or build the model again with this one"
            )
        if size < offset + length:
            raise ModelError(
                f"{self.name} is truncated: it has {size:,} of its {offset + length:,} bytes; copy or build it again"
            )
        if size > offset + length:
            raise self.damaged(f"it has {size:,} bytes, but was written with {offset + length:,}")
        return Blob(offset, length, checksum)


def _contents(path: Path) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return _copied(file.read()) if size < _MAPPED_BYTES else map_file(file.fileno(), size)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error


def _copied(data: bytes) -> np.ndarray:
    copy = aligned(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    copy.flags.writeable = False
    return copy
