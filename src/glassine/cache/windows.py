"""What the cache needs of files on Windows, where Python has no access lists and no time of the last change."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import msvcrt
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_int64, c_uint32, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

assert sys.platform == "win32"  # for the type checker

TICK = 100
"""The nanoseconds in a unit of a file's times."""
_EPOCH = 116_444_736_000_000_000  # 1970, in those units

_READ, _WRITE, _READ_ATTRIBUTES, _WRITE_ATTRIBUTES = 0x80000000, 0x40000000, 0x80, 0x100
_ANY_CHANGE = 0x500D0006  # to write, append or delete, to change the owner or the access list, or to do everything
_SHARE_ALL = 7  # as on POSIX, others may read, write, rename or remove an open file
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_OPEN_REPARSE_POINT, _BACKUP_SEMANTICS = 0x00200000, 0x02000000  # do not follow a link; allow a folder
_FILE_OBJECT, _OWNER_AND_ACCESS_LIST = 1, 5
_ALLOWS, _DENIES = 0, 1  # kinds of entry in an access list
_TRUSTED = ("S-1-5-18", "S-1-5-32-544", "S-1-3-4")  # the system, the administrators, and a file's owner

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_kernel.CreateFileW.argtypes = c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p
_kernel.CreateFileW.restype = c_void_p


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("descriptor", c_void_p), ("is_inherited", c_uint32))


def open_existing(path: Path) -> int:
    """Return a descriptor that reads a file, but not where a link leads, and may set its times if that is allowed."""
    try:
        return _open(path, _READ | _WRITE_ATTRIBUTES, _OPEN_EXISTING, _OPEN_REPARSE_POINT)
    except PermissionError:
        return _open(path, _READ, _OPEN_EXISTING, _OPEN_REPARSE_POINT)


def create_private(path: Path) -> int:
    """Return a descriptor of a new file that only this user may use, whatever its folder allows."""
    with _allocated() as descriptor:
        text = f"O:{_user()}D:P(A;;FA;;;{_user()})"
        _check(_security.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, byref(descriptor), None))
        attributes = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False)
        return _open(path, _READ | _WRITE, _CREATE_NEW, 0, byref(attributes))


def is_private(descriptor: int) -> bool:
    """Say whether only this user, the system and its administrators can have written an open file."""
    owner, access_list, entry, trusted = c_void_p(), c_void_p(), c_void_p(), {_user(), *_TRUSTED}
    with _allocated() as whole:
        parts = byref(owner), None, byref(access_list), None, byref(whole)
        if _security.GetSecurityInfo(_handle(descriptor), _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, *parts):
            return False
        if not owner.value or not access_list.value or _name(owner.value) not in trusted:  # no list allows everything
            return False
        for index in range(ctypes.c_uint16.from_address(access_list.value + 4).value):
            _check(_security.GetAce(access_list, index, byref(entry)))
            start = entry.value or 0
            kind, rights = ctypes.c_uint8.from_address(start).value, c_uint32.from_address(start + 4).value
            if kind != _DENIES and rights & _ANY_CHANGE and (kind != _ALLOWS or _name(start + 8) not in trusted):
                return False
    return True


def change_time(path: str | Path) -> int:
    """Return what POSIX calls a file's ctime, in nanoseconds. FAT has none, and gives the time of the last write."""
    descriptor, times = _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING, _BACKUP_SEMANTICS), (c_int64 * 5)()
    try:
        _check(_kernel.GetFileInformationByHandleEx(_handle(descriptor), 0, times, ctypes.sizeof(times)))
    finally:
        os.close(descriptor)
    _created, _accessed, written, changed, _attributes = times
    return int((changed or written) - _EPOCH) * TICK


def set_times(descriptor: int, moment: int) -> None:
    """Set when an open file was last read and written, in nanoseconds."""
    ticks = byref(c_int64(moment // TICK + _EPOCH))
    _check(_kernel.SetFileTime(_handle(descriptor), None, ticks, ticks))


def _open(path: str | Path, rights: int, disposition: int, flags: int, attributes: Any = None) -> int:
    handle = _kernel.CreateFileW(os.fspath(path), rights, _SHARE_ALL, attributes, disposition, flags, None)
    _check(handle != c_void_p(-1).value)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(descriptor))


@functools.cache
def _user() -> str:
    """Return the security identifier of the user that this process runs as."""
    this_process, query, token_user = c_void_p(-1), 8, 1
    token, answer = c_void_p(), (c_void_p * 32)()
    _check(_security.OpenProcessToken(this_process, query, byref(token)))
    try:
        _check(_security.GetTokenInformation(token, token_user, answer, ctypes.sizeof(answer), byref(c_uint32())))
    finally:
        _kernel.CloseHandle(token)
    return _name(answer[0])


def _name(identifier: int) -> str:
    """Return the security identifier at an address, as text."""
    with _allocated() as text:
        _check(_security.ConvertSidToStringSidW(c_void_p(identifier), byref(text)))
        return ctypes.wstring_at(text)


@contextlib.contextmanager
def _allocated() -> Iterator[c_void_p]:
    """Yield a pointer for Windows to fill, and then free what it points to."""
    pointer = c_void_p()
    try:
        yield pointer
    finally:
        _kernel.LocalFree(pointer)


def _check(succeeded: object) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
