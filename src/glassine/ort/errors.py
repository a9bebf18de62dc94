"""ONNX Runtime's exception classes. What is raised is a `GlassineError` too, with glassine's own message."""

from __future__ import annotations

import functools
import sys
from typing import Any

from glassine.errors import GlassineError

HOME = "onnxruntime.capi.onnxruntime_pybind11_state"
"""The module from which programs import these classes."""


class Fail(GlassineError):
    """A model cannot be compiled, or a run failed."""


class InvalidArgument(GlassineError):
    """A name, type, size or index does not fit the model."""


class NoSuchFile(GlassineError):
    """The model's file does not exist."""


class InvalidProtobuf(GlassineError):
    """The file or the bytes are not an ONNX model."""


class InvalidGraph(GlassineError):
    """A node does not fit the ONNX standard."""


class ModelLoadCanceled(GlassineError):
    """The session's options have their cancellation flag set."""


class NotImplemented(GlassineError):
    """Never raised; here for programs that catch it."""


class RuntimeException(GlassineError):
    """Never raised; here for programs that catch it."""


class EngineError(GlassineError):
    """Never raised; here for programs that catch it."""


class EPFail(GlassineError):
    """Never raised; here for programs that catch it."""


class ModelLoaded(GlassineError):
    """Never raised; here for programs that catch it."""


class NoModel(GlassineError):
    """Never raised; here for programs that catch it."""


class DeviceReset(GlassineError):
    """Never raised; here for programs that catch it."""


class ModelRequiresCompilation(GlassineError):
    """Never raised; here for programs that catch it."""


class NotFound(GlassineError):
    """Never raised; here for programs that catch it."""


def error(kind: Any, message: object, ours: type = GlassineError) -> Exception:
    """Return an error that is a `kind`, one of `ours` and, if the real package is imported, its class as well."""
    if GlassineError not in kind.__mro__:
        return _joined(kind, ours)(str(message))
    real = getattr(sys.modules.get(HOME), kind.__name__, kind)
    return (kind if real is kind else _joined(kind, real))(str(message))


@functools.cache
def _joined(kind: Any, other: Any) -> type[Exception]:
    ours = other if issubclass(other, GlassineError) else GlassineError
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (error, (kind, str(self), ours))}
    return type(kind.__name__, (kind, other), members)
