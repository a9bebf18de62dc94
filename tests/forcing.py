"""Make the compiler choose a kernel wherever that kernel is allowed, whatever its cost on this CPU.

Only costs are overridden. A kernel that would break the promise about numbers, or cannot take a node, is still refused.
"""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from glassine import onednn
from glassine.jit import target
from glassine.kernels import dots, pairing, tiles
from glassine.lower import table, winograd


def _direct():
    yield mock.patch.object(pairing, "pays", lambda *sizes: False)
    yield mock.patch.object(dots, "pays", lambda *sizes: False)
    yield mock.patch.object(winograd, "tiling", lambda *problem: None)


def _dots():
    yield from _direct()
    yield mock.patch.object(dots, "pays", lambda depth, columns: 4 * columns <= target().lanes)


def _paired():
    yield from _direct()
    yield mock.patch.object(pairing, "pays", _can_pair)


def _can_pair(depth, columns):
    """The paired tile is written for AVX-512, and for panels of two vectors or more."""
    return target().lanes == 16 and depth > 0 and tiles.width(columns) > target().lanes


def _winograd():
    tiling = winograd.tiling
    yield from _direct()
    yield mock.patch.object(winograd, "tiling", lambda problem, rival: tiling(problem, 1e-9))


def _onednn():
    """Offer oneDNN's primitives first under backend="auto". "jit" has none, and "onednn" takes them anyway."""
    offered = {
        op: [*(replace(each, backends=("auto",)) for each in known if each.backends == ("onednn",)), *known]
        for op, known in table._table.items()
    }
    yield mock.patch.dict(table._table, offered)


_PATCHES = {"direct": _direct, "dots": _dots, "paired": _paired, "winograd": _winograd, "onednn": _onednn}

_IS_POSSIBLE = {"paired": _can_pair(64, 64), "onednn": bool(onednn.status())}

KERNELS = tuple(name for name in _PATCHES if _IS_POSSIBLE.get(name, True))
"""The kernels that can be forced on this machine."""


@contextmanager
def forced(name):
    """Prefer the kernel `name` in what is compiled within this block. The disk cache is off meanwhile."""
    if name not in KERNELS:
        raise ValueError(f"cannot force {name!r}; the kernels here are {', '.join(KERNELS)}")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, GLASSINE_CACHE="off"))
        for patch in _PATCHES[name]():
            stack.enter_context(patch)
        yield
