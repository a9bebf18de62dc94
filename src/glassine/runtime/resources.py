"""How many cores and how much memory this process may really use, and giving memory back."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

from glassine.runtime.host import physical_memory, trim_heap
from glassine.runtime.process import delaying_forks

ROOT = Path("/")
GARBAGE = 8 << 20
"""Enough to be worth a full collection. Chosen on the server benchmark, with the cache off."""

_garbage = 0


def default_threads(root: Path = ROOT) -> int:
    """Return the cores that affinity allows, or fewer if a control group's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def default_memory_limit(root: Path = ROOT) -> int:
    """Return the bytes of the machine's memory, or of the container's if that is less."""
    limit = physical_memory()
    for group in _groups(root, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limit = min([limit, *(int(word) for word in words if word.isdigit())])
    return limit


def note_garbage(size: int) -> None:
    """Count the bytes that a compile has left behind, and give them to the system once there are enough.

    Graphs are cyclic, Python's collector does not see how large their arrays are, and glibc keeps freed memory.
    """
    global _garbage
    _garbage += size
    if _garbage > GARBAGE:
        _garbage = 0
        with delaying_forks():  # a child forked in the middle of a collection never starts another
            gc.collect()
        trim_heap()


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's control groups, v1 or v2, and of their ancestors, whose limits bind too.

    In a container the group is often mounted as the root, whatever path the process is told: that is an ancestor.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in dict.fromkeys((controllers, controller if controllers else "")):
                yield from (root / "sys/fs/cgroup" / mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()
