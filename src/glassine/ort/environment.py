"""Functions about the whole process: its version, its log and its threads."""

from __future__ import annotations

import operator
import platform
from typing import Any

from glassine import __version__
from glassine.ort import settings

VERSION = "1.32.0"
"""The release of ONNX Runtime that this interface is tested against. Programs compare it with the one they need."""


def get_version_string() -> str:
    """Return the release of ONNX Runtime whose interface this is."""
    return VERSION


def get_build_info() -> str:
    """Return a line that names glassine and its version."""
    return f"ORT Build Info: glassine {__version__}, with the interface of {VERSION}"


def print_debug_info() -> None:
    """Print the versions of glassine, Python and the system."""
    print(get_build_info(), f"Python {platform.python_version()} on {platform.platform()}", sep="\n")


def has_collective_ops() -> bool:
    """Say no: glassine has no operators that span processes."""
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Set the threads of later sessions whose options turn `use_per_session_threads` off."""
    settings.shared_threads = operator.index(intra_op_num_threads)


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: glassine keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: glassine keeps no log."""


def set_default_logger_callback(callback: Any, severity: int = 2) -> None:
    """Do nothing: glassine keeps no log."""


def disable_telemetry_events() -> None:
    """Do nothing: glassine sends none."""


def enable_telemetry_events() -> None:
    """Do nothing: glassine sends none."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Do nothing: glassine needs none of these libraries."""
