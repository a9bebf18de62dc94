"""The operating system's services that the runtime uses, on POSIX and on Windows."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

IS_POSIX = os.name == "posix"


class Services(NamedTuple):
    """For native code: `clock(clock_id, timespec)` reads the time as `clock_gettime` does; `pause()` yields the CPU.

    A negative `clock_id` means Windows's clock: `clock(ticks)` counts `-clock_id` ticks a second.
    """

    clock: int
    clock_id: int
    pause: int


@functools.cache
def services() -> Services:
    """Return the addresses of the system's functions that a program calls."""
    if IS_POSIX:
        libc = ctypes.CDLL(None)
        return Services(_address(libc.clock_gettime), time.CLOCK_MONOTONIC, _address(libc.sched_yield))
    windows = _windows()
    return Services(_address(windows.QueryPerformanceCounter), -_ticks_per_second(), _address(windows.SwitchToThread))


def clock() -> int:
    """Return the time that the interpreter reads, in nanoseconds."""
    if IS_POSIX:
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    ticks = ctypes.c_int64()
    _windows().QueryPerformanceCounter(ctypes.byref(ticks))
    return ticks.value * 10**9 // _ticks_per_second()


def physical_memory() -> int:
    """Return the bytes of the machine's memory."""
    if IS_POSIX:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    status = (ctypes.c_int64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
    _windows().GlobalMemoryStatusEx(status)
    return int(status[1])


def private_pages(size: int) -> mmap.mmap:
    """Map zeros, of which a forked child gets its own copy."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) if IS_POSIX else mmap.mmap(-1, size)


def map_file(descriptor: int, size: int) -> np.ndarray:
    """Map a file as read-only bytes, which stay valid after it is closed or removed.

    On POSIX, Python's `mmap` would keep a descriptor open for each mapping. Pages are read when they are first used.
    """
    if not IS_POSIX:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_FileMapping(descriptor, size))


class _FileMapping:
    """Owns mapped pages, and unmaps them when the last array that views them is gone."""

    def __init__(self, descriptor: int, size: int) -> None:
        libc = _mapping_functions()
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, address, size).atexit = False  # a thread may still be running a model
        if hasattr(mmap, "MADV_HUGEPAGE"):
            libc.madvise(address, size, mmap.MADV_HUGEPAGE)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}


@functools.cache
def _mapping_functions() -> ctypes.CDLL:
    libc, pages = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*pages, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes, libc.munmap.argtypes = (*pages, ctypes.c_int), pages
    return libc


def trim_heap() -> None:
    """Give freed memory back to the system. Only glibc needs to be asked."""
    if IS_POSIX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


@functools.cache
def _ticks_per_second() -> int:
    frequency = ctypes.c_int64()
    _windows().QueryPerformanceFrequency(ctypes.byref(frequency))
    return frequency.value


@functools.cache
def _windows() -> Any:
    return ctypes.CDLL("kernel32")


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
