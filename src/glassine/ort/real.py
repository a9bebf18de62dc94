"""Access to ONNX Runtime itself, where it is installed."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any

PACKAGE = "onnxruntime"
COLLECTION = f"{PACKAGE}.capi.onnxruntime_inference_collection"
"""The module that defines its Python classes."""


def imported_package() -> Any:
    """Return the real package if it has been imported, and otherwise `None`."""
    module = sys.modules.get(PACKAGE)
    return None if hasattr(module, "install") else module  # only our stand-in has that function


def real_package() -> Any:
    """Import and return the real package, or `None` if it is not installed."""
    if sys.modules.get(PACKAGE) is None and importlib.util.find_spec(PACKAGE) is not None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the program's own opt-out would come too late
        importlib.import_module(PACKAGE)
    return imported_package()


def real_class(name: str) -> Any:
    """Return the real package's own class of this name, whether or not it has been swapped for ours."""
    found = getattr(real_package().capi.onnxruntime_inference_collection, name)
    return getattr(found, "_replaced", found)
