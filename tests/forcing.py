"""Make the compiler choose a kernel wherever that kernel is allowed, whatever its cost on this CPU.

Only costs are overridden. A kernel that would break the promise about numbers, or cannot take a node, is still refused.
"""

import os
from contextlib import contextmanager
from unittest import mock

from glassine import onednn
from glassine.jit import target
from glassine.lower.auction import preferring

_PREFERRED = {
    "direct": ("f32", "int8"),
    "dots": ("dots",),
    "paired": ("paired",),
    "winograd": ("winograd",),
    "onednn": ("onednn",),
}
"""For each kernel, the candidates, number formats or engines that stand for it."""

_IS_POSSIBLE = {"paired": target().lanes >= 8, "onednn": bool(onednn.status())}

KERNELS = tuple(name for name in _PREFERRED if _IS_POSSIBLE.get(name, True))
"""The kernels that can be forced on this machine."""


@contextmanager
def forced(name):
    """Prefer the kernel `name` in what is compiled within this block. The disk cache is off meanwhile."""
    if name not in KERNELS:
        raise ValueError(f"cannot force {name!r}; the kernels here are {', '.join(KERNELS)}")
    with mock.patch.dict(os.environ, GLASSINE_CACHE="off"), preferring(*_PREFERRED[name]):
        yield
