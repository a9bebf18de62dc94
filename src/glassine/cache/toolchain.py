"""All that compiled code depends on besides the model and its options: the CPU, our code, and the user's operators."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from glassine.cache import digests, files
from glassine.cache.fingerprints import fingerprint
from glassine.ir.op import Op, registered
from glassine.jit import compiler, targets

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_OWN = ("glassine", "numpy", "builtins", "_operator", "operator")
_CPU_FIELDS = (
    "vendor_id", "cpu family", "model", "stepping", "cache size", "flags", "Features", "CPU implementer", "CPU part",
)  # fmt: skip


def identity() -> str:
    """Return a digest that is the same in two processes only if each may run what the other compiled."""
    ours = [pair for pair in os.environ.items() if pair[0].startswith(("GLASSINE_", "ONEDNN_", "DNNL_"))]
    settings = sorted(pair for pair in ours if not pair[0].startswith(files.FOLDER_SETTING))
    return digests.of_value(_code(), _cpu(), settings, sys.version, np.__version__, compiler.VERSION)


def is_as_imported() -> bool:
    """Say whether our source files are older than their import. If not, `identity` may describe other code."""
    imported = sys.modules["glassine"]._IMPORTED
    return all(digests.stamp(path).changed < imported for path in _sources(_PACKAGE))


def users_operators() -> dict[Op, str | None]:
    """Return the operators that code outside glassine has defined, or has given a kernel.

    Each comes with its fingerprint, if it has one.
    """
    found = {}
    for op in registered():
        functions = op.schema and op.schema.infer, op.decompose, op.evaluate_sizes, *op.kernels.values()
        if not all(map(_is_own, functions)):
            found[op] = fingerprint(vars(op))
    return found


def is_built_in(op: Op) -> bool:
    """Say whether `op` is one of ours, which any rewrite may bring into a model."""
    return op.schema is not None and op.schema.infer is not None and _is_own(op.schema.infer)


def _is_own(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__module__", None) or type(function).__module__
    return module.partition(".")[0] in _OWN


@functools.cache
def _code() -> str:
    return digests.of_files(sorted(_sources(_PACKAGE)), files.folder())


def _sources(folder: str) -> Iterator[str]:
    for found in list(os.scandir(folder)):
        if found.name.endswith((".py", ".pyc")):
            yield found.path
        elif found.is_dir() and found.name != "__pycache__":
            yield from _sources(found.path)


@functools.cache
def _cpu() -> str:
    """Describe the CPU as Linux does, since asking LLVM means loading it."""
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            first = [line.partition(":") for line in iter(lambda: file.readline().strip(), "")]
    except OSError:
        first = []
    fields = {name.strip(): value for name, _, value in first if name.strip() in _CPU_FIELDS}
    if "amx_tile" in fields.get("flags", ""):
        fields["may use tiles"] = str(targets.may_use_tiles())
    return repr(fields if "flags" in fields or "Features" in fields else targets.current())
