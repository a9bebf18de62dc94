"""Keep PyTorch's threads off the cores while ours work.

After a parallel operator, OpenMP's workers spin for several milliseconds. On two cores that takes a run of 2.5 ms to
5.5 ms, and one of 15 ms to 22 ms. So we ask OpenMP to let them go. It starts them again when PyTorch next needs them.
"""

from __future__ import annotations

import ctypes
import functools
import os

import torch

_SOFTLY = 1  # omp_pause_soft, which keeps the settings
_RESTART_SECONDS = 100e-6
"""For each thread: a run that is any shorter loses less to the spinning than the restart would cost."""

_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def make_way(seconds: float) -> None:
    """Stop the calling thread's OpenMP workers, if that pays for a run of this length. It is free if there are none."""
    threads = torch.get_num_threads()
    if _pause is not None and threads > 1 and seconds > threads * _RESTART_SECONDS:
        _pause(_SOFTLY)


if _pause is not None and hasattr(os, "register_at_fork"):
    # A child would wait for ever to stop workers that it did not inherit.
    os.register_at_fork(before=functools.partial(_pause, _SOFTLY))
