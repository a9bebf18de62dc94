"""Memory that holds machine code."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any

from glassine.errors import UnsupportedError

_PAGE_EXECUTE_READ = 0x20
_THIS_PROCESS = -1


def executable(code: bytes | bytearray) -> tuple[object, int]:
    """Copy `code` to the start of new pages, which can then be run but not written. Return them and their address."""
    if sys.platform == "win32":  # its mappings can never get more rights than they start with
        pages: Any = _Allocation(len(code))
        address = pages.address
    else:
        pages = mmap.mmap(-1, len(code), access=mmap.ACCESS_COPY)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    ctypes.memmove(address, bytes(code), len(code))
    if not _make_executable(ctypes.c_void_p(address), ctypes.c_size_t(len(code))):
        raise UnsupportedError("the system does not let this process run the code that it loads")
    return pages, address


def _make_executable(address: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    system = _system()
    if sys.platform == "win32":
        system.FlushInstructionCache(ctypes.c_void_p(_THIS_PROCESS), address, size)
        return bool(system.VirtualProtect(address, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_uint32())))
    if system.mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
        return False
    if sys.platform == "darwin":  # Linux does this by itself for a page that becomes executable
        system.sys_icache_invalidate(address, size)
    return True


class _Allocation:
    """Writable pages on Windows, freed with this object."""

    def __init__(self, size: int) -> None:
        commit_and_reserve, read_and_write = 0x3000, 4
        allocate, self._free = _system().VirtualAlloc, _system().VirtualFree
        allocate.restype = ctypes.c_void_p
        self._free.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
        self.address = allocate(None, ctypes.c_size_t(size), commit_and_reserve, read_and_write)
        if not self.address:
            raise MemoryError("there is no memory left for code")

    def __del__(self) -> None:
        release = 0x8000
        self._free(self.address, 0, release)


@functools.cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
