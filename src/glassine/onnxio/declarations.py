"""What a file declares about inputs and outputs: how much to believe when reading, and what to say when writing."""

from __future__ import annotations

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import TensorType, Type
from glassine.errors import GraphError, ModelError
from glassine.ir import Graph
from glassine.onnxio.attributes import number_or_name, number_or_nothing, read_type, write_type
from glassine.onnxio.proto import Dimension, ShapeProto, TensorTypeProto, TypeProto, ValueInfoProto


def input_type(info: ValueInfoProto, default: np.ndarray | None) -> Type | None:
    """Return the type of an input of the main graph. A `default` that does not fit the declaration overrules it."""
    declared = read_type(info.type, info.name)
    if default is None:
        if declared is None and not (info.type and info.type.has("opaque_type")):
            raise ModelError(f'its input "{info.name}" has no type')
        return declared
    actual = TensorType.of(default).with_shape(default.shape)
    if not isinstance(declared, TensorType) or declared.dtype is not actual.dtype or declared.known_shape is None:
        return actual
    fits = declared.rank == default.ndim and all(
        a == b for a, b in zip(declared.shape, default.shape) if isinstance(a, int)
    )
    return declared if fits else actual


def rank_only(info: ValueInfoProto) -> Type | None:
    """Return the declared type without its sizes, which are often stale."""
    tensor = info.type and info.type.tensor_type
    if tensor and tensor.shape:
        unsized = ShapeProto(dim=[Dimension() for _ in tensor.shape.dim])
        return read_type(TypeProto(tensor_type=TensorTypeProto(elem_type=tensor.elem_type, shape=unsized)), info.name)
    return read_type(info.type, info.name)


def declare(name: str, given: Type | None, with_shape: bool = True) -> ValueInfoProto:
    """Declare a value inside a model, without naming its sizes."""
    if isinstance(given, TensorType) and not with_shape:
        given = given.with_shape(None)
    return ValueInfoProto(name=name, type=given and write_type(given, number_or_nothing))


def declare_interface(graph: Graph) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    """Declare the inputs and outputs of a main graph, in the words of its file as far as those are still true."""
    inputs, is_unchanged = [], True
    for value in graph.inputs:
        old = graph.info.get("inputs", {}).get(value.name)
        if old is not None and read_type(old.type, value.name) == value.type:
            inputs.append(old)
        elif value.type is None:
            raise GraphError(f'the input "{value.name}" has no type, which a file must give')
        else:
            inputs.append(_retyped(old, value.name, write_type(value.type, number_or_name)))
            is_unchanged = False
    named = {size.dim_param for info in inputs for size in _sizes(info.type) or ()}

    def write_size(size: Dim) -> Dimension:
        written = number_or_name(size)
        return written if written.dim_param in named else number_or_nothing(size)

    outputs = []
    for name, value in graph.outputs.items():
        old = graph.info.get("outputs", {}).get(name)
        written = write_type(value.type, write_size) if value.type else None
        outputs.append(_retyped(old, name, _merge(written, old and old.type, is_unchanged)))
    return inputs, outputs


def _merge(inferred: TypeProto | None, declared: TypeProto | None, keeps_names: bool) -> TypeProto | None:
    """Fill in an inferred type from the declared one, whose numbers may be stale but whose names are the user's."""
    if inferred is None or declared is None:
        return inferred or declared
    ours, theirs = inferred.tensor_type, declared.tensor_type
    if ours is None or theirs is None or theirs.shape is None or ours.elem_type != theirs.elem_type:
        return inferred
    if ours.shape is None:
        return declared
    if declared.denotation:
        inferred.denotation = declared.denotation
    if keeps_names and len(ours.shape.dim) == len(theirs.shape.dim):
        pairs = zip(ours.shape.dim, theirs.shape.dim)
        ours.shape.dim = [new if _refutes(new, old) else old for new, old in pairs]
    return inferred


def _refutes(inferred: Dimension, declared: Dimension) -> bool:
    is_known = inferred.has("dim_value") or inferred.has("dim_param")
    return is_known and declared.has("dim_value") and vars(inferred).get("dim_value") != declared.dim_value


def _retyped(old: ValueInfoProto | None, name: str, written: TypeProto | None) -> ValueInfoProto:
    return ValueInfoProto(**(vars(old) if old else {}) | {"name": name, "type": written})


def _sizes(written: TypeProto | None) -> list[Dimension] | None:
    shape = written and written.tensor_type and written.tensor_type.shape
    return list(shape.dim) if shape else None
