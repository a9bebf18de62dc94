"""What a written graph says about its inputs and outputs."""

from __future__ import annotations

from glassine.dims import Dim
from glassine.dtypes import TensorType, Type
from glassine.errors import GraphError
from glassine.ir import Graph
from glassine.onnxio.attributes import number_or_name, number_or_nothing, read_type, write_type
from glassine.onnxio.proto import Dimension, TypeProto, ValueInfoProto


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
        written = value.type and write_type(value.type, write_size)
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
    inferred.denotation = declared.denotation or None  # type: ignore[assignment]
    if keeps_names and len(ours.shape.dim) == len(theirs.shape.dim):
        pairs = zip(ours.shape.dim, theirs.shape.dim)
        ours.shape.dim = [old if old.dim_param or old.dim_value == new.dim_value > 0 else new for new, old in pairs]
    return inferred


def _retyped(old: ValueInfoProto | None, name: str, written: TypeProto | None) -> ValueInfoProto:
    return ValueInfoProto(**(vars(old) if old else {}) | {"name": name, "type": written})


def _sizes(written: TypeProto | None) -> list[Dimension] | None:
    shape = written and written.tensor_type and written.tensor_type.shape
    return list(shape.dim) if shape else None
