"""The memory that one executor owns, and the limit on it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections import deque

import numpy as np

from glassine.errors import MemoryLimitError
from glassine.jit.direct import aligned
from glassine.runtime.host import private_pages

SPARE = 64
"""Bytes after each arena, so that a kernel may read a whole vector at the end of the last value."""
MAPPED = 1 << 17
"""Larger arenas are mapped, so that the system gets them back the moment they are dropped."""
HUGE_PAGE = 1 << 21
LENT = 1 << 20
"""An output this large is not copied: the caller gets its block. Moving a block costs as much as copying 0.5 MB."""
LENT_TOGETHER = 1 << 16
"""So are outputs this large that come to `LENT` between them, like a key-value cache: they share most of that cost."""
LOANS = 3
"""How many lent blocks an arena watches. The last result is alive while the next is made, and maybe the last feed."""

_DATA = object.__basicsize__
_word_at = ctypes.c_ssize_t.from_address


def address_of(array: np.ndarray) -> int:
    """Return where an array's data begins, as NumPy's `PyArray_DATA` does: `array.ctypes` takes a microsecond."""
    return _word_at(id(array) + _DATA).value


class Arenas:
    """Blocks of bytes by their addresses. A NumPy view keeps its block alive, so no view ever dangles."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.blocks: dict[int, np.ndarray] = {}
        self.size = 0
        self._loans: dict[int, deque[tuple[weakref.ref[np.ndarray], np.ndarray]]] = {}

    def admit(self, more: int, purpose: str) -> None:
        """Refuse to go on if `more` bytes beside the arenas would pass the limit."""
        if self.size + more > self.limit:
            raise MemoryLimitError(
                f"the run needs at least {_amount(self.size + more)} {purpose}, but memory_limit is "
                f"{_amount(self.limit)}\nhint: use smaller inputs, or compile with a higher memory_limit"
            )

    def allocate(self, size: int) -> int:
        """Return the address of a new block."""
        try:
            block = aligned(size + SPARE) if size < MAPPED else _mapped(size + SPARE)
        except (OSError, MemoryError, OverflowError) as error:
            raise MemoryLimitError(f"the system refused {_amount(size)} for the run's values") from error
        return self._keep(block)

    def lend(self, arena: int, address: int) -> np.ndarray:
        """Hand the block at `address` to the caller. `reclaim` can reuse it once every view of the result is gone."""
        block = self.blocks[address]
        self.free(address)
        loan = np.asarray(block.data)  # its views hold on to it, where they would skip over a plain view
        self._loans.setdefault(arena, deque(maxlen=LOANS)).append((weakref.ref(loan), block))
        return loan

    def reclaim(self, arena: int, least: int, most: int) -> int:
        """Return the address of a lent block that is free again and of such a size, or 0. Its pages need no faults."""
        loans = self._loans.get(arena, deque())
        for index, (loan, block) in enumerate(loans):
            if loan() is None and least <= len(block) - SPARE <= most:
                del loans[index]
                return self._keep(block)
        return 0

    def _keep(self, block: np.ndarray) -> int:
        self.blocks[address_of(block)] = block
        self.size += len(block) - SPARE
        return address_of(block)

    def capacity(self, address: int) -> int:
        """Return the size of the block at `address`, or 0 if there is none."""
        return len(self.blocks[address]) - SPARE if address in self.blocks else 0

    def free(self, address: int) -> None:
        """Drop the block at `address`, if there is one."""
        self.size -= self.capacity(address)
        self.blocks.pop(address, None)


def _mapped(size: int) -> np.ndarray:
    """Map privately, so that a forked child gets its own copy, and on huge pages if there is enough to fill one."""
    huge = size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    pages = private_pages(size + HUGE_PAGE * huge)
    block = np.frombuffer(pages, np.uint8)
    start = -address_of(block) % HUGE_PAGE if huge else 0
    if huge:
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return block[start : start + size]


def _amount(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
