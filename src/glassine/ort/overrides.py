"""Apply the session options that change the model itself: its weights, and its sizes by denotation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassine.dtypes import TensorType
from glassine.ort.errors import Fail, InvalidArgument, error
from glassine.ort.options import calls_to
from glassine.ort.values import unwrap

if TYPE_CHECKING:
    import onnx


def overrides_weights(options: Any) -> bool:
    """Say whether `options` replace any of a model's weights."""
    methods = "add_initializer", "add_external_initializers", "add_external_initializers_from_files_in_memory"
    return any(calls_to(options, method) for method in methods)


def overridden(source: Path | bytes, options: Any) -> Path | bytes:
    """Return the model with the overrides of `options` in it, or `source` itself if they have none."""
    shared = dict(calls_to(options, "add_initializer"))
    external = dict(pair for call in calls_to(options, "add_external_initializers") for pair in zip(*call))
    files = {
        Path(name): memoryview(buffer).cast("B")[:length]
        for call in calls_to(options, "add_external_initializers_from_files_in_memory")
        for name, buffer, length in zip(*call)
    }
    sizes = {name.lower(): size for name, size in calls_to(options, "add_free_dimension_override_by_denotation")}
    if not (shared or external or files or sizes):
        return source
    import onnx  # slow to import, and few sessions come here
    from google.protobuf.message import Error as ProtobufError

    try:
        model = onnx.load_from_string(source.read_bytes() if isinstance(source, Path) else source)
        if unknown := external.keys() - {tensor.name for tensor in model.graph.initializer}:
            raise ValueError(f'the model has no initializer "{min(unknown)}"')
        for tensor in model.graph.initializer:
            if (value := external.get(tensor.name, shared.get(tensor.name))) is not None:
                _replace(tensor, value)
            elif tensor.data_location == tensor.EXTERNAL:
                _read_from_memory(tensor, files)
        if isinstance(source, Path):
            onnx.load_external_data_for_model(model, str(source.parent))
        for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
            if dim.denotation.lower() in sizes and not dim.HasField("dim_value"):
                dim.dim_value = sizes[dim.denotation.lower()]
        return model.SerializeToString()
    except (OSError, ValueError, ProtobufError, onnx.checker.ValidationError) as problem:
        raise error(Fail, f"cannot apply the session's options to the model: {problem}") from problem


def _replace(tensor: onnx.TensorProto, value: Any) -> None:
    from onnx import numpy_helper

    new = numpy_helper.from_array(array := unwrap(value), tensor.name)
    if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
        found = TensorType.of(array)
        raise error(InvalidArgument, f'initializer "{tensor.name}" was given {found}, which is not its type and shape')
    tensor.CopyFrom(new)


def _read_from_memory(tensor: onnx.TensorProto, files: dict[Path, memoryview]) -> None:
    from onnx.external_data_helper import ExternalDataInfo

    place = ExternalDataInfo(tensor)
    if (contents := files.get(Path(place.location))) is not None:
        tensor.raw_data = bytes(contents[place.offset :][: place.length])
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
