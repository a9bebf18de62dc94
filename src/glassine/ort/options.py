"""The options of a session and of a run."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from glassine.ort import settings
from glassine.ort.absent import ADAPTERS, CONTEXTS, DEVICES, absent, unsupported
from glassine.ort.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from glassine.ort.errors import Fail, ModelLoadCanceled, error
from glassine.runtime import Executor, Observer

Calls = list[tuple[str, tuple[Any, ...]]]
"""The methods that were called on some options, in order, each with its arguments."""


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

    _calls: Calls = field(default_factory=list, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Pin the symbolic size `name`."""
        self._calls.append(("add_free_dimension_override_by_name", (name, size)))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Pin the sizes of inputs that have this denotation."""
        self._calls.append(("add_free_dimension_override_by_denotation", (denotation, size)))

    def add_initializer(self, name: str, value: Any) -> None:
        """Use an `OrtValue` in place of the initializer `name`, if the model has one."""
        self._calls.append(("add_initializer", (name, value)))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Use `OrtValue`s in place of initializers, whose external files are then not read."""
        if len(names) != len(values):
            raise error(RuntimeError, f"there are {len(names)} names for {len(values)} initializers")
        self._calls.append(("add_external_initializers", (list(names), list(values))))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Use buffers in place of the files of external data."""
        if not len(names) == len(buffers) == len(lengths):
            raise error(RuntimeError, "each file needs a name, a buffer and a length")
        self._calls.append(("add_external_initializers_from_files_in_memory", (names, buffers, lengths)))

    def register_custom_ops_library(self, path: str) -> None:
        """Store the library for a fallback. glassine does not load it, and refuses a model that needs it."""
        self._calls.append(("register_custom_ops_library", (path,)))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Ask for a provider. The model stays on the CPU."""
        self._calls.append(("add_provider", (name, options)))

    def set_provider_selection_policy(self, policy: Any) -> None:
        """Store the policy. The model stays on the CPU."""
        self._calls.append(("set_provider_selection_policy", (policy,)))

    def has_providers(self) -> bool:
        """Say whether a provider or a policy was asked for."""
        return bool(calls_to(self, "add_provider") or calls_to(self, "set_provider_selection_policy"))

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        """While this is set, no session can be made with these options."""
        self._calls.append(("set_load_cancellation_flag", (is_cancelled,)))

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Store an entry. None has an effect."""
        self._calls.append(("add_session_config_entry", (key, value)))

    def get_session_config_entry(self, key: str) -> str:
        """Return a stored entry."""
        return _entry(dict(calls_to(self, "add_session_config_entry")), key)

    add_provider_for_devices = absent("add_provider_for_devices", DEVICES)
    set_provider_selection_policy_delegate = absent("set_provider_selection_policy_delegate", DEVICES)
    set_ep_context_data_read_func = absent("set_ep_context_data_read_func", CONTEXTS)
    clear_ep_context_data_read_func = absent("clear_ep_context_data_read_func", CONTEXTS)


def check_session_options(options: Any) -> None:
    """Raise unless a model can be loaded with `options`, which are ours or the real package's."""
    try:
        operator.index(options.intra_op_num_threads), int(options.execution_mode)
    except (AttributeError, TypeError, ValueError) as problem:
        raise error(TypeError, f"sess_options must be a SessionOptions with whole numbers in it: {problem}") from None
    if calls_to(options, "set_load_cancellation_flag")[-1:] == [(True,)]:
        raise error(ModelLoadCanceled, "the model was not loaded, because its options have the cancellation flag set")


def compile_options(options: Any, size_names: set[str]) -> dict[str, Any]:
    """Return the keywords of `glassine.compile` for our `SessionOptions` or the real package's."""
    threads, mode = operator.index(options.intra_op_num_threads), int(options.execution_mode)
    if not options.use_per_session_threads:
        threads = settings.shared_threads or threads
    sizes = dict(calls_to(options, "add_free_dimension_override_by_name"))
    return {
        "threads": threads if threads > 0 else None,
        "executor": "dag" if mode == ExecutionMode.ORT_PARALLEL else "auto",
        "shapes": {name: size for name, size in sizes.items() if name in size_names} or None,
        "strict": settings.strict,
        "padding": settings.padding,
    }


class RunOptions:
    """Options for single runs. Only `terminate` takes effect."""

    __slots__ = (
        "_calls", "_switch", "log_severity_level", "log_verbosity_level", "logid", "only_execute_path_to_fetches",
    )  # fmt: skip

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._calls: Calls = []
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
        self._calls.append(("add_run_config_entry", (key, value)))

    def get_run_config_entry(self, key: str) -> str:
        """Return a stored entry."""
        return _entry(dict(calls_to(self, "add_run_config_entry")), key)

    add_active_adapter = absent("add_active_adapter", ADAPTERS)


def run_observers(options: Any) -> tuple[Observer, ...]:
    """Return the observers that carry out our `RunOptions` or the real package's."""
    if not hasattr(options, "terminate"):
        raise error(TypeError, f"run_options must be a RunOptions, not {type(options).__name__}")
    if options.terminate:
        raise error(Fail, "the run did not start, because its options have terminate set")
    if calls_to(options, "add_active_adapter"):
        raise unsupported("add_active_adapter", ADAPTERS)
    return (options._switch if isinstance(options, RunOptions) else _real_switches.setdefault(options, _KillSwitch()),)


_real_calls: WeakKeyDictionary[Any, Calls] = WeakKeyDictionary()
_real_switches: WeakKeyDictionary[Any, _KillSwitch] = WeakKeyDictionary()
_RECORDED = (
    "add_external_initializers", "add_external_initializers_from_files_in_memory", "add_initializer", "add_provider",
    "add_free_dimension_override_by_denotation", "add_free_dimension_override_by_name", "set_load_cancellation_flag",
)  # fmt: skip


def calls_to(options: Any, method: str) -> list[Any]:
    """Return the arguments of each call of `method` on our options or the real package's."""
    calls = options._calls if isinstance(options, SessionOptions | RunOptions) else _real_calls.get(options, [])
    return [arguments for name, arguments in calls if name == method]


@functools.cache
def record_calls(real: Any) -> None:
    """Have the real package's options tell us what they are told, since they have no getters for most of it."""

    def recording(name: str, method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(options: Any, *arguments: Any) -> None:
            method(options, *arguments)
            _real_calls.setdefault(options, []).append((name, arguments))

        return call

    def set_terminate(options: Any, value: bool) -> None:
        terminate.fset(options, value)
        _real_switches.setdefault(options, _KillSwitch()).set(bool(value))

    for cls, names in ((real.SessionOptions, _RECORDED), (real.RunOptions, ("add_active_adapter",))):
        for name in filter(vars(cls).__contains__, names):  # an older release has fewer
            setattr(cls, name, recording(name, getattr(cls, name)))
    terminate = real.RunOptions.terminate
    real.RunOptions.terminate = property(terminate.fget, set_terminate, doc=terminate.__doc__)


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
