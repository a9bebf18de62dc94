"""State of the whole process that a compile touches, kept right across threads and forks."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import threading
from collections.abc import Iterator

_fork_lock = threading.RLock()
_pauses: set[object] = set()
"""One token for each block that has turned the collector off and has yet to turn it on."""


@contextlib.contextmanager
def pausing_collection() -> Iterator[None]:
    """Turn the cyclic collector off within this block, if it is on. A child forked meanwhile has it on."""
    if not gc.isenabled():  # whoever turned it off will turn it on
        yield
        return
    token = object()
    try:
        _pauses.add(token)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Make a fork in another thread wait for the end of this block, which must be short.

    A child cannot finish an import that another thread began, and hangs when it needs that module.
    """
    _register_fork_lock()
    with _fork_lock:
        yield


@functools.cache
def _register_fork_lock() -> None:
    # These modules register locks of their own. A fork takes the latest first, so one that came after ours could be
    # held against the block that the fork is waiting for, or be released without having been taken.
    for name in ("concurrent.futures.thread", "glassine.onednn.library"):
        importlib.import_module(name)
    if hasattr(os, "register_at_fork"):
        lock = _fork_lock
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _resume_collection() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collection)
