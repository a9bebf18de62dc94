"""glassine: a neural-network compiler and CPU runtime that you can see into."""

import importlib
import time
from typing import TYPE_CHECKING, Any

from glassine.errors import GlassineError
from glassine.providers import OPERATOR_PROVIDERS as _OPERATOR_PROVIDERS

if TYPE_CHECKING:
    from glassine.api import Model, compile
    from glassine.api.stream import Stream
    from glassine.building import build
    from glassine.ir import Graph
    from glassine.loading import load
    from glassine.onnxio import save
    from glassine.passes import optimize
    from glassine.runtime import Observer

__version__ = "0.1.0"
__all__ = ["GlassineError", "Graph", "Model", "Observer", "Stream", "build", "compile", "load", "optimize", "save"]

_IMPORTED = time.time_ns()  # a source file that changes later may not be the code that runs, which the cache must know

_OPERATOR_PROVIDERS.append(lambda: importlib.import_module("glassine.ops"))

# Each is imported when first used, so that a program pays only for what it needs.
_HOMES = {
    "Graph": "ir:Graph",
    "Model": "api:Model",
    "Observer": "runtime:Observer",
    "Stream": "api.stream:Stream",
    "build": "building:build",
    "compile": "api:compile",
    "load": "loading:load",
    "optimize": "passes:optimize",
    "save": "onnxio:save",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package, _, attribute = _HOMES[name].partition(":")
    found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{package}"), attribute)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
