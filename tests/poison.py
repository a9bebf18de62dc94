"""A test mode in which a run finds poison wherever it has not written.

Arenas and scratch are filled before each run, and so is each block that a run allocates or reclaims. The poison is a
NaN in every floating-point type and -1 in the signed integers.
"""

from contextlib import contextmanager
from unittest import mock

from glassine.runtime import Executor
from glassine.runtime.arenas import Arenas

POISON = 0xFF
MOST_BYTES = 16 << 20
"""Only so much of a block is filled: the tests of memory limits reserve gigabytes that they never touch."""


def _fill(block):
    block[:MOST_BYTES] = POISON


@contextmanager
def poisoned():
    """Poison the memory of every run in this process, within this block."""
    keep, run = Arenas._keep, Executor._run

    def keep_poisoned(arenas, block):
        _fill(block)
        return keep(arenas, block)

    def run_poisoned(executor, inputs):
        for block in executor._machine.arenas.blocks.values():
            _fill(block)
        return run(executor, inputs)

    with mock.patch.object(Arenas, "_keep", keep_poisoned), mock.patch.object(Executor, "_run", run_poisoned):
        yield
