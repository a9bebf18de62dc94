"""The file of weights that a library embeds."""

from __future__ import annotations

import hashlib
from typing import BinaryIO

import numpy as np

from glassine.errors import UnsupportedError
from glassine.jit.tensor import ALIGNMENT
from glassine.runtime.arenas import SPARE

MOST_BYTES = 2_000_000_000
"""Code reaches its data by 32-bit distances."""


class Weights:
    """Arrays written one after another. Equal ones, as several programs have, are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def add(self, array: np.ndarray) -> int:
        """Return the offset of an array's bytes."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._file.write(bytes(-self._file.tell() % ALIGNMENT))
            if self._file.tell() + len(data) > MOST_BYTES:
                raise UnsupportedError(
                    f"a library holds at most {MOST_BYTES / 1e9:g} GB of packed weights\n"
                    "hint: build for fewer targets, since each may pack them its own way, or build a .glassine file"
                )
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
        return self._offsets[digest]

    def finish(self) -> None:
        """Leave room for a kernel to read a whole vector at the end of the last array."""
        self._file.write(bytes(SPARE))
