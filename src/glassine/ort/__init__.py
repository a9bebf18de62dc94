"""ONNX Runtime's Python interface on glassine: `import glassine.ort as ort`, or `install()` for others' code."""

from glassine.ort.binding import IOBinding
from glassine.ort.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from glassine.ort.interface import ModelMetadata, NodeArg
from glassine.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from glassine.ort.providers import (
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from glassine.ort.session import InferenceSession
from glassine.ort.switch import install
from glassine.ort.values import OrtValue

__version__ = "1.32.0"
"""The release of ONNX Runtime that this interface is tested against. Programs compare it with the one they need."""

__all__ = [
    "EPFail", "EngineError", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel", "IOBinding",
    "InferenceSession", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoaded", "ModelMetadata", "NoModel",
    "NoSuchFile", "NodeArg", "NotImplemented", "OrtValue", "RunOptions", "RuntimeException", "SessionOptions",
    "disable_telemetry_events", "get_all_providers", "get_available_providers", "get_device", "install",
    "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip
