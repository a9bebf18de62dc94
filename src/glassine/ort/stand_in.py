"""Make `import onnxruntime` give `glassine.ort` where the real package is not installed."""

from __future__ import annotations

import importlib.abc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from glassine.errors import UnsupportedError
from glassine.ort.environment import VERSION
from glassine.ort.errors import HOME, error
from glassine.ort.real import COLLECTION, PACKAGE

_MODULES = (PACKAGE, f"{PACKAGE}.capi", f"{PACKAGE}.capi._pybind_state", HOME, COLLECTION)
_TOOLS = tuple(f"{PACKAGE}.{name}" for name in ("backend", "datasets", "quantization", "tools", "transformers"))


def stand_in(ours: ModuleType) -> None:
    """Register the modules that programs import, each with all the public names of `ours`."""
    names = {name: x for name, x in vars(ours).items() if not name.startswith("_") and not isinstance(x, ModuleType)}
    for name in _MODULES:
        module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(names, __version__=VERSION)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules[COLLECTION])["Session"] = ours.InferenceSession
    sys.meta_path.append(_Finder())


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Gives the stand-in its metadata, and explains why the real package's tools cannot be imported."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _TOOLS else None

    def exec_module(self, module: ModuleType) -> None:
        message = f"{module.__name__} is not supported without ONNX Runtime itself; run: pip install onnxruntime"
        raise error(ImportError, message, UnsupportedError)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == PACKAGE:
            yield _Distribution()


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return importlib.metadata.distribution("glassine").locate_file(path)
