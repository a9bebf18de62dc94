"""`InferenceSession`."""

from __future__ import annotations

import functools
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

import glassine
from glassine.api.appending import Cache, Lender
from glassine.api.prebuilt import Prebuilt
from glassine.built.container import is_built
from glassine.dtypes import OptionalType, TensorType
from glassine.errors import GlassineError, GraphError, InputError, ModelError, RunError, SchemaError, did_you_mean
from glassine.ort import settings
from glassine.ort.absent import DEVICES, absent
from glassine.ort.binding import IOBinding
from glassine.ort.devices import OrtMemoryInfo
from glassine.ort.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    NoSuchFile,
    error,
)
from glassine.ort.fallback import as_real, forwarding, is_refusal
from glassine.ort.interface import ModelMetadata, NodeArg, metadata, node_arg
from glassine.ort.options import SessionOptions, calls_to, check_session_options, compile_options, run_observers
from glassine.ort.overrides import overridden, overrides_weights
from glassine.ort.providers import CPU, ProviderOptions, Providers, check_providers
from glassine.ort.real import real_class
from glassine.ort.trace import Trace
from glassine.ort.values import OrtValue, as_input, unseen_cache, wrap
from glassine.runtime.process import delaying_forks

if TYPE_CHECKING:
    from glassine.onnxio.proto import ModelProto

Buffers = Mapping[str, np.ndarray]


class _RealSession(Protocol):
    """The methods of ONNX Runtime's session that are called by name."""

    run: Callable[..., Any]
    run_with_iobinding: Callable[..., None]


@forwarding(but=("run", "run_with_iobinding"))
class InferenceSession:
    """A model compiled by glassine, behind the interface of ONNX Runtime's class of this name."""

    _real_session: _RealSession | None = None
    """The real package's session, if that runs the model."""
    _lends = True
    """Whether runs may write into the caller's buffers and append in place."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **ignored: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise error(TypeError, f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._real_arguments = {"providers": providers, "provider_options": provider_options, **ignored}
        try:
            self._compile_model(path_or_bytes, self._sess_options)
        except Exception as problem:
            if not settings.fallback or isinstance(problem, NoSuchFile | ModelLoadCanceled) or is_built(path_or_bytes):
                raise
            self._fall_back(problem)
            return
        added = [name for name, _ in calls_to(self._sess_options, "add_provider")]
        try:
            check_providers(providers or added or None, provider_options, stacklevel=3)
        except ValueError as problem:  # ONNX Runtime, too, says so and goes on with the CPU
            warnings.warn(f"{problem}; using {CPU}", stacklevel=2)

    def _compile_model(self, given: Any, options: Any) -> None:
        check_session_options(options)
        source, model, described = (_open_built if is_built(given) else _from_onnx)(given, options)
        self._compiled_source, self._model, self._metadata = source, model, metadata(described)
        inputs, outputs, names = described["inputs"], described["outputs"], _size_names(described)
        self._inputs = [node_arg(x, inputs.get(x.name), names) for x in model.inputs if x.default is None]
        self._initializers = [node_arg(x, inputs.get(x.name), names) for x in model.inputs if x.default is not None]
        self._outputs = [node_arg(x, outputs.get(x.name), names) for x in model.outputs]
        self._ports = {port.name: port for port in model.inputs}
        self._dtypes = {x.name: x.type.dtype.numpy for x in model.inputs if isinstance(x.type, TensorType)}
        self._output_types = {port.name: port.type for port in model.outputs}

        if options.optimized_model_filepath:
            _save_optimized(source, options.optimized_model_filepath)
        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_began = time.time_ns() if self._trace else 0
        self._tracing = model.attach(self._trace) if self._trace else None

    def _fall_back(self, problem: Exception) -> None:
        """Move to the real package for good. If that refuses the model too, its error is raised."""
        model = self._model_bytes if self._model_path is None else self._model_path
        real = real_class("InferenceSession")(model, as_real(self._sess_options), **self._real_arguments)
        if vars(self).setdefault("_real_session", real) is real:  # another thread may have been quicker
            name = self._model_path or "this model"
            warnings.warn(f"{name} runs on ONNX Runtime, because glassine cannot run it: {problem}", stacklevel=3)

    def __getattr__(self, name: str) -> Any:
        if self._real_session is None:
            raise AttributeError(f"glassine's InferenceSession has no attribute {name!r}", name=name, obj=self)
        return getattr(self._real_session, name)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Return a list of the outputs that are named, or of all if none is."""
        return InferenceSession._run(self, output_names, input_feed, run_options)

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any, buffers: Buffers | None = None
    ) -> list[Any]:
        """Do `run`. With `buffers`, the outputs are for `OrtValue`s: they may lie in those, or be `Cache`s."""
        if self._real_session is None:
            try:
                return self._run_compiled(names, feed, run_options, buffers)
            except GlassineError as problem:
                if not (settings.fallback and is_refusal(problem)):
                    raise
                self._fall_back(problem)
        assert self._real_session is not None
        return list(self._real_session.run(names, feed, as_real(run_options)))

    def _run_compiled(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any,
        buffers: Buffers | None,
    ) -> list[Any]:
        if output_names:
            self._check_outputs(output_names)
        feed, dtypes = input_feed, self._dtypes
        caches = None if buffers is None else self._growing_caches(input_feed, buffers)
        for name, value in input_feed.items():
            if type(value) is not np.ndarray or value.dtype is not dtypes.get(name):
                feed = self._convert(input_feed, caches or {})
                break
        observers = None if run_options is None else run_observers(run_options)
        try:
            if buffers is None or not self._lends:
                outputs = self._execute(feed, observers)
            elif caches is not None:
                outputs = self._lender.append(feed, observers=observers)
            else:
                outputs = self._lender.fill(feed, buffers, observers)
        except GlassineError as problem:
            self._check_complete(feed)
            is_misuse = isinstance(problem, InputError) or (
                type(problem) is RunError and "out of range" in str(problem)
            )
            raise error(InvalidArgument if is_misuse else Fail, problem) from problem
        return [outputs[name] for name in output_names] if output_names else list(outputs.values())

    @functools.cached_property
    def _lender(self) -> Lender:
        return Lender(self._model)

    def _growing_caches(self, feed: Mapping[str, Any], buffers: Buffers) -> dict[str, Cache] | None:
        """Return the caches in a feed that can be appended to, or `None` if this run's will not be such."""
        growing = self._lender.growing
        if not (self._lends and growing and buffers.keys().isdisjoint(growing.values())):
            return None
        return {name: cache for name in growing if (cache := unseen_cache(feed.get(name), self._dtypes[name]))}

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        """Do `run`, and wrap each output."""
        return self._run_for_values(output_names, input_dict_ort_values, run_options, {})

    def _run_for_values(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any, buffers: Buffers
    ) -> list[OrtValue]:
        distinct = not names or len(set(names)) == len(names)  # two values must not show one cache
        outputs = InferenceSession._run(self, names, feed, run_options, buffers if distinct else None)
        return [wrap(x, self._output_types[name]) for name, x in zip(names or self._output_types, outputs)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], Any],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error_message)`."""
        self._check_complete(feed := dict(input_feed))

        def run() -> None:
            try:
                outputs, message = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as problem:
                outputs, message = [], str(problem) or type(problem).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=run, name="glassine.ort.run_async").start()

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Make a tensor of zeros."""
        return wrap(OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type).numpy())

    def io_binding(self) -> IOBinding:
        """Return an empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs and fill the bound outputs."""
        if isinstance(iobinding, IOBinding):
            iobinding._run(self, run_options)
        elif self._real_session is not None:
            self._real_session.run_with_iobinding(iobinding, as_real(run_options))
        else:
            raise error(ValueError, "this is not an IOBinding of this session; make one with its io_binding()")

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that have no default."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs."""
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default."""
        return list(self._initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """Return what the file says about itself."""
        return self._metadata

    def get_session_options(self) -> Any:
        """Return the options that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Return the providers in use."""
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of each provider in use."""
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Check the request. The model stays on the CPU."""
        check_providers(providers, provider_options, stacklevel=4)

    def disable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back on."""

    def enable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back on."""

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return where each input is expected: in CPU memory."""
        return [OrtMemoryInfo() for _ in self._inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return where each output is put: in CPU memory."""
        return [OrtMemoryInfo() for _ in self._outputs]

    def get_tuning_results(self) -> list[Any]:
        """Return an empty list: nothing is tuned by timing."""
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        """Do nothing: nothing is tuned by timing."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Do nothing: the CPU provider has no such options."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Do nothing: only a GPU captures graphs."""

    get_input_epdevices = absent("get_input_epdevices", DEVICES)
    get_provider_graph_assignment_info = absent("get_provider_graph_assignment_info", DEVICES)
    run_with_ortvaluevector = absent("run_with_ortvaluevector", "OrtValueVector")

    def get_profiling_start_time_ns(self) -> int:
        """Return when profiling began, in nanoseconds since the epoch, or 0 if it never did."""
        return self._profiling_began

    def end_profiling(self) -> str:
        """Stop profiling, write the trace and return its file's name, which is empty if there is no trace."""
        trace, self._trace = self._trace, None
        if trace is None or self._tracing is None:
            return ""
        self._model.detach(self._tracing)
        return trace.write()

    def _execute(self, feed: Mapping[str, Any], observers: Any) -> dict[str, Any]:
        return self._model.run(feed, observers=observers)

    def _convert(self, feed: Mapping[str, Any], kept: Mapping[str, Cache]) -> dict[str, Any]:
        self._check_complete(feed)
        ports = self._ports
        return {name: kept.get(name) or (as_input(x, ports[name]) if name in ports else x) for name, x in feed.items()}

    def _check_complete(self, feed: Mapping[str, Any]) -> None:
        required = (x for x in self._ports.values() if x.default is None and not isinstance(x.type, OptionalType))
        if missing := [port for port in required if port.name not in feed]:
            raise error(ValueError, "the feed lacks input " + ", and input ".join(map(str, missing))) from None

    def _check_outputs(self, names: Sequence[str]) -> None:
        if isinstance(names, str):
            raise error(TypeError, f'output_names is a list: write ["{names}"]')
        for name in names:
            if name not in self._output_types:
                near = did_you_mean(str(name), self._output_types)
                raise error(InvalidArgument, f'the model has no output "{name}"{near}')


def _size_names(described: Mapping[str, Any]) -> set[str]:
    return {size for shape in described["inputs"].values() for size in shape or () if isinstance(size, str)}


def _open_built(given: Any, options: Any) -> tuple[Path | bytes, glassine.Model, Mapping[str, Any]]:
    """Return the source, its model, and what its ONNX file declared. Options that only tune a compile are left out."""
    source = Path(os.fsdecode(given))
    if overrides_weights(options):
        raise error(InvalidArgument, "the weights of a built model cannot be replaced; build it again with others")
    keywords = compile_options(options, set())
    keywords["executor"] = "auto"
    try:
        model = glassine.compile(source, **keywords)
    except GlassineError as problem:
        is_missing = isinstance(problem.__cause__, FileNotFoundError)
        kind = NoSuchFile if is_missing else InvalidProtobuf if isinstance(problem, ModelError) else Fail
        raise error(kind, problem) from problem
    assert isinstance(model._recipe, Prebuilt)
    return source, model, model._recipe.file.index["model"]


def _from_onnx(given: Any, options: Any) -> tuple[Path | bytes, glassine.Model, Mapping[str, Any]]:
    """Return the local source, its model, and what it declares."""
    with delaying_forks():  # the reader imports every operator, and a built file needs none
        from glassine.onnxio.outline import describe

    source, outline = _outline(given)
    if (edited := overridden(source, options)) is not source:
        source, outline = _outline(edited)
    described = describe(outline)
    return source, _compile(source, outline, compile_options(options, _size_names(described))), described


def _outline(given: Any) -> tuple[Path | bytes, ModelProto]:
    """Return the local source and its parsed file, without the weights."""
    from glassine.onnxio import resolve
    from glassine.onnxio.outline import read_outline

    try:
        source = resolve(given)
    except GlassineError as problem:
        raise error(InvalidProtobuf if os.path.isdir(given) else NoSuchFile, problem) from problem
    try:
        return source, read_outline(source)
    except OSError as problem:
        raise error(Fail, f"cannot read {problem.filename}: {problem.strerror}") from problem
    except GlassineError as problem:
        name = source if isinstance(source, Path) else "the model"
        raise error(InvalidProtobuf if source else InvalidArgument, f"cannot read {name}: {problem}") from problem


def _compile(source: Path | bytes, outline: ModelProto, options: dict[str, Any]) -> glassine.Model:
    try:
        return glassine.compile(source, **options)
    except GlassineError as problem:
        from glassine.ir.op import find
        from glassine.onnxio.proto import domain_of

        nodes = outline.graph.node if outline.graph else ()
        unknown = (node.op_type for node in nodes if not domain_of(node) and find(node.op_type, "") is None)
        is_invalid = isinstance(problem, SchemaError) or any(name in str(problem) for name in unknown)
        kind = InvalidGraph if is_invalid else InvalidArgument if isinstance(problem, GraphError) else Fail
        raise error(kind, problem) from problem


def _save_optimized(source: Path | bytes, path: str) -> None:
    try:
        glassine.save(glassine.optimize(glassine.load(source)), path)
    except GlassineError as problem:
        raise error(Fail, problem) from problem
