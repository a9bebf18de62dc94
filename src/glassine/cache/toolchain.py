"""All that compiled code depends on besides the model and its options: the CPU, our code, and the user's operators."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassine.cache import digests, files
from glassine.cache.fingerprints import fingerprint
from glassine.ir.op import Op, registered
from glassine.jit import codegen, cpu

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_OWN = ("glassine", "numpy", "builtins", "_operator", "operator")


def identity() -> str:
    """Return a digest that is the same in two processes only if each may run what the other compiled."""
    ours = [pair for pair in os.environ.items() if pair[0].startswith(("GLASSINE_", "ONEDNN_", "DNNL_"))]
    settings = sorted(pair for pair in ours if not pair[0].startswith(files.FOLDER_SETTING))
    return digests.of_value(_code(), cpu.identity(), settings, sys.version, np.__version__, codegen.version())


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
