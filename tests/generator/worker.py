"""A process that tries cases, and is replaced when one of them kills it."""

import faulthandler
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from generator.trial import Failure
from glassine.jit import compiler

PATIENCE = 120
"""The seconds after which a case is taken to hang."""
KEPT_KERNELS = 30_000
"""Compiling is most of the work, and models share many small kernels, so a worker keeps more than a program would."""
LIFETIME = 10_000
"""The calls after which a process is replaced anyway, because LLVM leaks."""


def _prepare():
    faulthandler.enable()
    logging.getLogger("glassine").setLevel(logging.ERROR)  # that a kernel is slow does not matter here
    compiler.KEPT = KEPT_KERNELS


def _watched(function, argument):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        return function(argument)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self):
        self._pool, self._calls = None, 0

    def call(self, function, argument):
        """Return `function(argument)`, computed in the other process, or a `Failure` if that dies."""
        if self._calls >= LIFETIME:
            self.close()
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
        self._calls += 1
        try:
            return self._pool.submit(_watched, function, argument).result()
        except BrokenProcessPool:
            self.close()
            return Failure("crash", f"the process died, or hung for {PATIENCE} s")

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool, self._calls = None, 0
