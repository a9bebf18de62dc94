"""The options of a session and of a run."""

from __future__ import annotations

import enum
import operator
import threading
from dataclasses import dataclass, field
from typing import Any

from glassine.ort.errors import Fail, error
from glassine.runtime import Executor, Observer


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored: glassine always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Whether independent steps run at once."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted and ignored."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """How a session compiles and runs its model. The first five fields take effect; the rest are only stored."""

    intra_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Pin the symbolic size `name`."""
        self._sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Store an entry. None has an effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return a stored entry."""
        return _entry(self._entries, key)


def compile_options(options: Any, size_names: set[str]) -> dict[str, Any]:
    """Return the keywords of `glassine.compile` for our `SessionOptions` or the real package's."""
    try:
        threads, mode = operator.index(options.intra_op_num_threads), int(options.execution_mode)
    except (AttributeError, TypeError, ValueError) as problem:
        raise error(TypeError, f"sess_options must be a SessionOptions with whole numbers in it: {problem}") from None
    sizes = options._sizes if isinstance(options, SessionOptions) else {}
    return {
        "threads": threads if threads > 0 else None,
        "executor": "dag" if mode == ExecutionMode.ORT_PARALLEL else "auto",
        "shapes": {name: size for name, size in sizes.items() if name in size_names} or None,
    }


class RunOptions:
    """Options for single runs. Only `terminate` takes effect."""

    __slots__ = (
        "_entries", "_switch", "log_severity_level", "log_verbosity_level", "logid", "only_execute_path_to_fetches",
    )  # fmt: skip

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._switch = _KillSwitch()

    @property
    def terminate(self) -> bool:
        """While this is set, runs with these options fail: those under way stop before their next step."""
        return self._switch.is_thrown

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._switch.set(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Store an entry. None has an effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Return a stored entry."""
        return _entry(self._entries, key)


def run_observers(options: Any) -> tuple[Observer, ...]:
    """Return the observers that carry out our `RunOptions`. The real package's can only be read as a run begins."""
    if not hasattr(options, "terminate"):
        raise error(TypeError, f"run_options must be a RunOptions, not {type(options).__name__}")
    if options.terminate:
        raise error(Fail, "the run did not start, because its options have terminate set")
    return (options._switch,) if isinstance(options, RunOptions) else ()


class _KillSwitch(Observer):
    """Cancels the runs that it watches."""

    def __init__(self) -> None:
        self.is_thrown = False
        self._running: set[Executor] = set()
        self._lock = threading.RLock()  # so that an executor is never cancelled after it has gone on to another run

    def set(self, is_thrown: bool) -> None:
        with self._lock:
            self.is_thrown = is_thrown
            for executor in list(self._running) if is_thrown else ():
                executor.cancel()

    def start(self, running: Executor) -> None:
        with self._lock:
            self._running.add(running)
            if self.is_thrown:
                running.cancel()

    def stop(self, running: Executor) -> None:
        with self._lock:
            self._running.remove(running)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise error(RuntimeError, f'these options have no entry "{key}"')
    return entries[key]
