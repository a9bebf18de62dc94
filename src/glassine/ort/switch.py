"""Switch the code in this process that uses `onnxruntime` over to glassine."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from glassine.ort.errors import HOME
from glassine.ort.session import InferenceSession

_PACKAGE = "onnxruntime"
_STAND_INS = (_PACKAGE, f"{_PACKAGE}.capi", HOME, f"{_PACKAGE}.capi.onnxruntime_inference_collection")


def install() -> None:
    """Make `onnxruntime.InferenceSession` glassine's. Call it before the modules that use it are imported.

    If the real package is installed, nothing else of it changes. If it is not, `glassine.ort` stands in for it.
    """
    if real := real_package():
        swap_session(real, InferenceSession)
    elif sys.modules.get(_PACKAGE) is None:
        _stand_in()


def real_package() -> Any:
    """Import and return ONNX Runtime itself, or `None` if it is not installed."""
    module = sys.modules.get(_PACKAGE)
    if module is None and importlib.util.find_spec(_PACKAGE) is not None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the program's own opt-out would come too late
        module = importlib.import_module(_PACKAGE)
    return None if getattr(module, "install", None) is install else module


def real_session(real: Any) -> Any:
    """Return the real package's own session class, swapped or not."""
    return real.capi.onnxruntime_inference_collection.InferenceSession


def swap_session(real: Any, replacement: type[InferenceSession]) -> None:
    """Have the real package hand out `replacement`, except to its own modules."""
    if issubclass(real.InferenceSession, replacement):
        return

    def __new__(cls: type, *arguments: Any, **keywords: Any) -> Any:
        # Its quantiser and optimiser make sessions for what only the real one does, such as saving its own fusions.
        if cls is swapped and sys._getframe(1).f_globals.get("__name__", "").startswith(f"{_PACKAGE}."):
            return real_session(real)(*arguments, **keywords)
        return object.__new__(cls)

    members = {"__new__": __new__, "__module__": "glassine.ort", "__doc__": InferenceSession.__doc__}
    real.InferenceSession = swapped = type("InferenceSession", (replacement,), members)


def _stand_in() -> None:
    ours = sys.modules[__package__]
    for name in _STAND_INS:
        module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update({public: getattr(ours, public) for public in (*ours.__all__, "__version__")})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
