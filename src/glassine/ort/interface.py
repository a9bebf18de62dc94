"""A model's inputs, outputs and metadata, spelled as ONNX Runtime spells them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.api import Port
from glassine.dtypes import DType, MapType, OptionalType, SequenceType, TensorType, Type

_NO_VERSION = 2**63 - 1
_SPELLINGS = {"float32": "float", "float64": "double", "object": "string", "float4_e2m1fn": "float4e2m1"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. Each size is a number, a name, or `None`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata(described: Mapping[str, Any]) -> ModelMetadata:
    """Return the metadata in what `onnxio.outline.describe` gave."""
    texts = ("producer_name", "graph_name", "domain", "description", "graph_description")
    version = _NO_VERSION if described["version"] is None else described["version"]
    return ModelMetadata(
        **{name: described[name] for name in texts}, version=version, custom_metadata_map=dict(described["metadata"])
    )


def type_name(described: Type | None) -> str:
    """Return a name such as "tensor(float)"."""
    match described:
        case TensorType(dtype):
            return f"tensor({_dtype_name(dtype)})"
        case SequenceType(element):
            return f"seq({type_name(element)})"
        case OptionalType(element):
            return f"optional({type_name(element)})"
        case MapType(key, element):
            return f"map({_dtype_name(key)},{type_name(element)})"
    return "unknown"


def _dtype_name(dtype: DType) -> str:
    return _SPELLINGS.get(dtype.numpy_name, dtype.numpy_name.replace("_", "").replace("e8m0fnu", "e8m0"))


def node_arg(port: Port, declared: list[int | str | None] | None, size_names: set[str]) -> NodeArg:
    """Describe `port`. A size is the inferred number, else what the file declares, else an input's name for it."""
    inferred = port.type.known_shape if isinstance(port.type, TensorType) else None
    if inferred is None:
        return NodeArg(port.name, type_name(port.type), declared or [])
    if declared is None or len(declared) != len(inferred):
        declared = [None] * len(inferred)
    shape: list[int | str | None] = []
    for size, written in zip(inferred, declared):
        symbol = dims.as_symbol(size)
        name = symbol.name if symbol and symbol.name in size_names else None
        shape.append(size if isinstance(size, int) else name if written is None else written)
    return NodeArg(port.name, type_name(port.type), shape)
