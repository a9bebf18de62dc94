"""What a file says about its model, without the cost of its weights or its graph."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from glassine.onnxio import wire
from glassine.onnxio.proto import Dimension, ModelProto, ValueInfoProto, to_dict
from glassine.onnxio.source import _decode, _open, load


def read_outline(source: Path | bytes) -> ModelProto:
    """Return the parsed file. Its tensors hold no data."""
    with ExitStack() as closing:
        try:
            return _decode(_open(source, closing)[0] if isinstance(source, Path) else source, [])
        except wire.Malformed:
            pass
    return load(source)[0]  # which converts another format, or explains what the file is


def describe(model: ModelProto | None) -> dict[str, Any]:
    """Return a file's metadata and the shapes that it declares, as values that JSON holds. `None` says nothing."""
    graph = model and model.graph
    return {
        "producer_name": model.producer_name if model else "",
        "graph_name": graph.name if graph else "",
        "domain": model.domain if model else "",
        "description": model.doc_string if model else "",
        "graph_description": graph.doc_string if graph else "",
        "version": model.model_version if model and model.has("model_version") else None,
        "metadata": to_dict(model.metadata_props) if model else {},
        "inputs": {info.name: _declared_sizes(info) for info in graph.input} if graph else {},
        "outputs": {info.name: _declared_sizes(info) for info in graph.output} if graph else {},
    }


def _declared_sizes(info: ValueInfoProto) -> list[int | str | None] | None:
    """Return the shape that the file gives a tensor, if it gives one."""
    declared = info.type.optional_type.elem_type if info.type and info.type.optional_type else info.type
    shape = declared and declared.tensor_type and declared.tensor_type.shape
    return [_declared_size(dim) for dim in shape.dim] if shape else None


def _declared_size(dim: Dimension) -> int | str | None:
    return dim.dim_value if dim.has("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
