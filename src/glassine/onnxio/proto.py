"""The messages of an ONNX file, under ONNX's names and numbers. Fields that are not listed are skipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.onnxio.wire import BULK, BYTES, FLOAT, INT, TEXT, Message, field

ML = "ai.onnx.ml"
NEWEST = {"": 29, ML: 5, "ai.onnx.preview": 1}
"""The opset of each standard domain that the graph's operators follow."""

CONTROL_EDGES = "glassine.control_edges"
"""The key, in a graph's metadata, of a JSON list of [before, after], each "node:NAME" or "value:NAME"."""

DOC_STRING = "doc_string"
"""The key under which a node's metadata holds its documentation."""


class Entry(Message):
    """A key and a value."""

    key: str = field(1, TEXT)
    value: str = field(2, TEXT)


class Opset(Message):
    """The version of one domain."""

    domain: str = field(1, TEXT)
    version: int = field(2, INT)


class TensorProto(Message):
    """A tensor. Between reading and writing, `array` stands for all the fields that hold data."""

    dims: Sequence[int] = field(1, INT, repeated=True)
    data_type: int = field(2, INT)
    float_data: Sequence[tuple[int, int]] = field(4, BULK)
    int32_data: Sequence[tuple[int, int]] = field(5, BULK)
    string_data: Sequence[str] = field(6, TEXT, repeated=True)
    int64_data: Sequence[tuple[int, int]] = field(7, BULK)
    name: str = field(8, TEXT)
    raw_data: Any = field(9, BULK)  # spans when read, and the bytes themselves when written
    double_data: Sequence[tuple[int, int]] = field(10, BULK)
    uint64_data: Sequence[tuple[int, int]] = field(11, BULK)
    external_data: Sequence[Entry] = field(13, "Entry", repeated=True)
    data_location: int = field(14, INT)
    array: np.ndarray


class SparseTensorProto(Message):
    """A tensor that is zero except at `indices`."""

    values: TensorProto | None = field(1, "TensorProto")
    indices: TensorProto | None = field(2, "TensorProto")
    dims: Sequence[int] = field(3, INT, repeated=True)


class Dimension(Message):
    """A size: a number, a name or neither."""

    dim_value: int = field(1, INT)
    dim_param: str = field(2, TEXT)
    denotation: str = field(3, TEXT)


class ShapeProto(Message):
    """The sizes of a tensor."""

    dim: Sequence[Dimension] = field(1, "Dimension", repeated=True)


class TensorTypeProto(Message):
    """The type of a tensor."""

    elem_type: int = field(1, INT)
    shape: ShapeProto | None = field(2, "ShapeProto")


class ContainerTypeProto(Message):
    """The type of a sequence or an optional."""

    elem_type: TypeProto | None = field(1, "TypeProto")


class MapTypeProto(Message):
    """The type of a map."""

    key_type: int = field(1, INT)
    value_type: TypeProto | None = field(2, "TypeProto")


class TypeProto(Message):
    """A type of any kind."""

    tensor_type: TensorTypeProto | None = field(1, "TensorTypeProto")
    sequence_type: ContainerTypeProto | None = field(4, "ContainerTypeProto")
    map_type: MapTypeProto | None = field(5, "MapTypeProto")
    denotation: str = field(6, TEXT)
    opaque_type: bytes = field(7, BYTES)
    sparse_tensor_type: TensorTypeProto | None = field(8, "TensorTypeProto")
    optional_type: ContainerTypeProto | None = field(9, "ContainerTypeProto")


class ValueInfoProto(Message):
    """The declaration of a value."""

    name: str = field(1, TEXT)
    type: TypeProto | None = field(2, "TypeProto")
    doc_string: str = field(3, TEXT)
    metadata_props: Sequence[Entry] = field(4, "Entry", repeated=True)


class AttributeProto(Message):
    """An attribute. In a function's body, `ref_attr_name` makes it stand for an attribute of the call."""

    name: str = field(1, TEXT)
    f: float = field(2, FLOAT)
    i: int = field(3, INT)
    s: str = field(4, TEXT)
    t: TensorProto | None = field(5, "TensorProto")
    g: GraphProto | None = field(6, "GraphProto")
    floats: Sequence[float] = field(7, FLOAT, repeated=True)
    ints: Sequence[int] = field(8, INT, repeated=True)
    strings: Sequence[str] = field(9, TEXT, repeated=True)
    tensors: Sequence[TensorProto] = field(10, "TensorProto", repeated=True)
    graphs: Sequence[GraphProto] = field(11, "GraphProto", repeated=True)
    tp: TypeProto | None = field(14, "TypeProto")
    type_protos: Sequence[TypeProto] = field(15, "TypeProto", repeated=True)
    type: int = field(20, INT)
    ref_attr_name: str = field(21, TEXT)
    sparse_tensor: SparseTensorProto | None = field(22, "SparseTensorProto")
    sparse_tensors: Sequence[SparseTensorProto] = field(23, "SparseTensorProto", repeated=True)


class NodeProto(Message):
    """One call of an operator or a function."""

    input: Sequence[str] = field(1, TEXT, repeated=True)
    output: Sequence[str] = field(2, TEXT, repeated=True)
    name: str = field(3, TEXT)
    op_type: str = field(4, TEXT)
    attribute: Sequence[AttributeProto] = field(5, "AttributeProto", repeated=True)
    doc_string: str = field(6, TEXT)
    domain: str = field(7, TEXT)
    overload: str = field(8, TEXT)
    metadata_props: Sequence[Entry] = field(9, "Entry", repeated=True)


class GraphProto(Message):
    """A graph. Its `value_info` is large and rarely needed, so it is left encoded."""

    node: Sequence[NodeProto] = field(1, "NodeProto", repeated=True)
    name: str = field(2, TEXT)
    initializer: Sequence[TensorProto] = field(5, "TensorProto", repeated=True)
    doc_string: str = field(10, TEXT)
    input: Sequence[ValueInfoProto] = field(11, "ValueInfoProto", repeated=True)
    output: Sequence[ValueInfoProto] = field(12, "ValueInfoProto", repeated=True)
    value_info: Sequence[bytes] = field(13, BYTES, repeated=True)
    sparse_initializer: Sequence[SparseTensorProto] = field(15, "SparseTensorProto", repeated=True)
    metadata_props: Sequence[Entry] = field(16, "Entry", repeated=True)


class FunctionProto(Message):
    """An operator defined by a body."""

    name: str = field(1, TEXT)
    input: Sequence[str] = field(4, TEXT, repeated=True)
    output: Sequence[str] = field(5, TEXT, repeated=True)
    attribute: Sequence[str] = field(6, TEXT, repeated=True)
    node: Sequence[NodeProto] = field(7, "NodeProto", repeated=True)
    doc_string: str = field(8, TEXT)
    opset_import: Sequence[Opset] = field(9, "Opset", repeated=True)
    domain: str = field(10, TEXT)
    attribute_proto: Sequence[AttributeProto] = field(11, "AttributeProto", repeated=True)
    value_info: Sequence[bytes] = field(12, BYTES, repeated=True)
    overload: str = field(13, TEXT)
    metadata_props: Sequence[Entry] = field(14, "Entry", repeated=True)


class ModelProto(Message):
    """A whole file."""

    ir_version: int = field(1, INT)
    producer_name: str = field(2, TEXT)
    producer_version: str = field(3, TEXT)
    domain: str = field(4, TEXT)
    model_version: int = field(5, INT)
    doc_string: str = field(6, TEXT)
    graph: GraphProto | None = field(7, "GraphProto")
    opset_import: Sequence[Opset] = field(8, "Opset", repeated=True)
    metadata_props: Sequence[Entry] = field(14, "Entry", repeated=True)
    functions: Sequence[FunctionProto] = field(25, "FunctionProto", repeated=True)


def domain_of(message: NodeProto | FunctionProto | Opset) -> str:
    """Return the domain of `message`. The default domain has two spellings."""
    return "" if message.domain == "ai.onnx" else message.domain


def versions_of(imports: Sequence[Opset]) -> dict[str, int]:
    """Return the version of each imported domain."""
    return {domain_of(opset): opset.version for opset in imports}


def to_dict(entries: Sequence[Entry]) -> dict[str, str]:
    """Return metadata as a dict."""
    return {entry.key: entry.value for entry in entries}


def metadata_of(node: NodeProto) -> dict[str, str]:
    """Return the metadata of `node`, with its documentation."""
    return to_dict(node.metadata_props) | ({DOC_STRING: node.doc_string} if node.doc_string else {})


def to_entries(metadata: dict[str, str]) -> list[Entry]:
    """Return a dict as metadata."""
    return [Entry(key=str(key), value=str(value)) for key, value in metadata.items()]
