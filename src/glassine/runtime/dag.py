"""Run independent steps in parallel on Python threads. Python steps and observed steps are run this way."""

from __future__ import annotations

import contextvars
import heapq
import threading
from collections.abc import Callable, Sequence

from glassine.runtime.program import Member

RunStep = Callable[[Member, int, bool], None]
"""Runs a member in a lane, numbered from 0 for the caller's. The flag says that nothing can run beside it."""


class ThreadTeam:
    """The threads that run one stretch: the caller, and up to `threads - 1` helpers started on demand."""

    def __init__(
        self, members: Sequence[Member], threads: int, run_step: RunStep, drop: Callable[[tuple[str, ...]], None]
    ) -> None:
        self._members, self._threads, self._run_step, self._drop = members, threads, run_step, drop
        self._waiting = [len(member.waits) for member in members]
        self._successors: list[list[int]] = [[] for _ in members]
        for index, member in enumerate(members):
            for earlier in member.waits:
                self._successors[earlier].append(index)
        self._ready = [index for index, count in enumerate(self._waiting) if not count]
        self._done = [False] * len(members)
        self._retired = 0  # every member before this one is done
        self._running = 0
        self._helpers: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self._changed = threading.Condition()

    def run(self, cancel: Callable[[], None]) -> None:
        """Run all members. After an error none starts, those that are running finish, and the first error is raised."""
        while True:
            try:
                self._serve(0)
                for helper in self._helpers:
                    helper.join()
                break
            except BaseException as error:  # a signal, while waiting: the helpers must still be joined
                self._fail(error)
                cancel()
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def _serve(self, lane: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._errors or not self._running)
                if self._errors or not self._ready:
                    return
                index = heapq.heappop(self._ready)
                self._running += 1
                alone = self._running == 1 and not self._ready
                if self._ready and self._running == len(self._helpers) + 1 < self._threads:
                    self._start_helper()
            try:
                self._run_step(self._members[index], lane, alone)
            except BaseException as error:
                self._fail(error)
                return
            self._finish(index)

    def _start_helper(self) -> None:
        arguments = self._serve, len(self._helpers) + 1
        helper = threading.Thread(target=contextvars.copy_context().run, args=arguments, name="glassine-dag")
        try:
            helper.start()
        except RuntimeError:  # the system has no thread to give, so those at work do it all
            return
        self._helpers.append(helper)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._errors.append(error)
            self._changed.notify_all()

    def _finish(self, index: int) -> None:
        with self._changed:
            self._running -= 1
            self._done[index] = True
            for successor in self._successors[index]:
                self._waiting[successor] -= 1
                if not self._waiting[successor]:
                    heapq.heappush(self._ready, successor)
            # A slot dies with its last reader in list order, but an earlier reader may still be running.
            while self._retired < len(self._members) and self._done[self._retired]:
                self._drop(self._members[self._retired].dying)
                self._retired += 1
            self._changed.notify_all()
