"""`InferenceSession`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import glassine
from glassine.dtypes import OptionalType, TensorType
from glassine.errors import GlassineError, GraphError, InputError, RunError, SchemaError, did_you_mean
from glassine.ir.op import find
from glassine.onnxio import resolve
from glassine.onnxio.outline import read_outline
from glassine.onnxio.proto import ModelProto, domain_of
from glassine.ort.binding import IOBinding
from glassine.ort.errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, error
from glassine.ort.interface import ModelMetadata, NodeArg, declared_sizes, metadata, node_arg
from glassine.ort.options import SessionOptions, compile_options, run_observers
from glassine.ort.providers import CPU, ProviderOptions, Providers, check_providers
from glassine.ort.trace import Trace
from glassine.ort.values import OrtValue, as_input


class InferenceSession:
    """A model compiled by glassine, behind the interface of ONNX Runtime's class of this name."""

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
        try:
            check_providers(providers, provider_options)
        except ValueError as problem:  # ONNX Runtime, too, says so and goes on with the CPU
            warnings.warn(f"{problem}; using {CPU}", stacklevel=2)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = SessionOptions() if sess_options is None else sess_options

        source, outline = _outline(path_or_bytes)
        assert outline.graph is not None
        inputs, outputs = ({info.name: info for info in infos} for infos in (outline.graph.input, outline.graph.output))
        names = {size for info in inputs.values() for size in declared_sizes(info) or () if isinstance(size, str)}
        self._model = model = _compile(source, outline, compile_options(options, names))
        self._metadata = metadata(outline)
        self._inputs = [node_arg(x, inputs[x.name], names) for x in model.inputs if x.default is None]
        self._initializers = [node_arg(x, inputs[x.name], names) for x in model.inputs if x.default is not None]
        self._outputs = [node_arg(x, outputs[x.name], names) for x in model.outputs]
        self._ports = {port.name: port for port in model.inputs}
        self._dtypes = {x.name: x.type.dtype.numpy for x in model.inputs if isinstance(x.type, TensorType)}
        self._output_types = {port.name: port.type for port in model.outputs}

        if options.optimized_model_filepath:
            _save_optimized(source, options.optimized_model_filepath)
        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._tracing = model.attach(self._trace) if self._trace else None

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Return a list of the outputs that are named, or of all if none is."""
        if output_names:
            self._check_outputs(output_names)
        feed, dtypes = input_feed, self._dtypes
        for name, value in input_feed.items():
            if type(value) is not np.ndarray or value.dtype is not dtypes.get(name):
                feed = self._convert(input_feed)
                break
        observers = None if run_options is None else run_observers(run_options)
        try:
            outputs = self._execute(feed, observers)
        except GlassineError as problem:
            self._check_complete(feed)
            is_misuse = isinstance(problem, InputError) or (
                type(problem) is RunError and "out of range" in str(problem)
            )
            raise error(InvalidArgument if is_misuse else Fail, problem) from problem
        return [outputs[name] for name in output_names] if output_names else list(outputs.values())

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        """Do `run`, and wrap each output."""
        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(x, self._output_types[name]) for name, x in zip(output_names or self._output_types, outputs)]

    def io_binding(self) -> IOBinding:
        """Return an empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs and fill the bound outputs."""
        iobinding._run(self, run_options)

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
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back on."""

    def enable_fallback(self) -> None:
        """Do nothing: there is no other provider to fall back on."""

    def end_profiling(self) -> str:
        """Stop profiling, write the trace and return its file's name, which is empty if there is no trace."""
        trace, self._trace = self._trace, None
        if trace is None or self._tracing is None:
            return ""
        self._model.detach(self._tracing)
        return trace.write()

    def _execute(self, feed: Mapping[str, Any], observers: Any) -> dict[str, Any]:
        return self._model.run(feed, observers=observers)

    def _convert(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self._check_complete(feed)
        return {name: as_input(x, self._ports[name]) if name in self._ports else x for name, x in feed.items()}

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


def _outline(given: Any) -> tuple[Path | bytes, ModelProto]:
    """Return the local source and its parsed file, without the weights."""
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
