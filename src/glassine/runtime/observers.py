"""Observers, and what they can be attached to."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NewType

from glassine.errors import OptionError

Handle = NewType("Handle", int)

_handles = itertools.count(1)
_lock = threading.RLock()
_run: ContextVar[list[tuple[Observable, Handle]] | None] = ContextVar("run", default=None)
"""Within a callback: the attachments that end with the run."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Observer:
    """Something that is told when its subject starts and stops. Override either callback.

    Each callback is given what is running: an `Executor`, or an `Operator` for a step. One observer may so watch many
    steps, and many runs at once. An exception in a callback fails the run.
    """

    _subject: Callable[[], Any] | None = None  # weak, so that an observed model is freed the moment it is dropped

    @property
    def subject(self) -> Any:
        """What it was last attached to, or `None`."""
        return self._subject and self._subject()

    def start(self, running: Any) -> None:
        """Called before `running` does its work."""

    def stop(self, running: Any) -> None:
        """Called once after each `start` that returned, even if the work failed."""


def checked(observer: Any) -> Observer:
    """Return `observer`, or refuse it if it is none."""
    if not isinstance(observer, Observer):
        raise OptionError(f"an observer must be an instance of glassine.Observer, not {observer!r}")
    return observer


class Observable:
    """A subject of observers. Attaching and detaching are thread-safe."""

    def __init__(self) -> None:
        self._attached: dict[Handle, Observer] = {}
        self._observers: tuple[Observer, ...] = ()

    def attach(self, observer: Observer, *, persist: bool = False) -> Handle:
        """Add `observer` and return a handle for `detach`. Within a callback, it lasts for the run unless `persist`."""
        checked(observer)._subject = weakref.ref(self)
        return self._add(observer, persist)

    def _borrow(self, observers: Sequence[Observer]) -> None:
        """Within a callback: call the observers of another subject too, for this run."""
        for observer in observers:
            self._add(observer, persist=False)

    def _add(self, observer: Observer, persist: bool) -> Handle:
        with _lock:
            handle = Handle(next(_handles))
            self._attached[handle] = observer
            self._changed()
        if not persist and (passing := _run.get()) is not None:
            passing.append((self, handle))
        return handle

    def detach(self, handle: Handle) -> Observer:
        """Remove the attachment `handle` and return its observer."""
        with _lock:
            if handle not in self._attached:
                raise OptionError(f"no observer is attached here with the handle {handle!r}")
            observer = self._attached.pop(handle)
            self._changed()
        return observer

    @property
    def observer_count(self) -> int:
        """The number of attachments."""
        return len(self._attached)

    def _changed(self) -> None:
        self._observers = tuple(self._attached.values())


class Callbacks:
    """The calls to observers in one run."""

    def __init__(self) -> None:
        self.passing: list[tuple[Observable, Handle]] = []
        """The attachments that end with the run."""

    def start(self, observers: Sequence[Observer], running: Any, started: list[Observer]) -> None:
        """Start `observers` in order, listing in `started` those that are owed a stop."""
        for observer in observers:
            self._call(observer.start, running)
            started.append(observer)

    def stop(self, started: list[Observer], running: Any, *, failing: bool = False) -> None:
        """Stop all of `started` in reverse. Raise the first error, unless the run is `failing` with an earlier one."""
        while started:
            try:
                self._call(started.pop().stop, running)
            except BaseException:
                if not failing:
                    self.stop(started, running, failing=True)
                    raise

    def finish(self) -> None:
        """Undo the attachments that last for this run."""
        with _lock:
            for subject, handle in self.passing:
                if handle in subject._attached:
                    subject.detach(handle)
        self.passing.clear()

    def _call(self, callback: Callable[[Any], None], running: Any) -> None:
        token = _run.set(self.passing)
        try:
            callback(running)
        finally:
            _run.reset(token)
