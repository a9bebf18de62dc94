"""Types and attributes between their messages and their Python forms."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, MapType, OptionalType, SequenceType, TensorType, Type
from glassine.errors import ModelError, UnsupportedError
from glassine.ir.op import Op
from glassine.onnxio import proto
from glassine.onnxio.proto import AttributeProto, Dimension, GraphProto, SparseTensorProto, TensorProto, TypeProto
from glassine.onnxio.tensors import MAX_RANK, densify
from glassine.onnxio.wire import MAX_NESTING

ELEMENT_TYPES = frozenset({"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision"})
"""The attributes of built-in operators that hold a `DType`."""

FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, TENSORS, GRAPHS, SPARSE, SPARSES, TYPE, TYPES = range(1, 15)
_FIELDS = {
    FLOAT: "f", INT: "i", STRING: "s", TENSOR: "t", GRAPH: "g", SPARSE: "sparse_tensor", TYPE: "tp",
    FLOATS: "floats", INTS: "ints", STRINGS: "strings", TENSORS: "tensors", GRAPHS: "graphs",
    SPARSES: "sparse_tensors", TYPES: "type_protos",
}  # fmt: skip
_LISTS = {FLOAT: FLOATS, INT: INTS, STRING: STRINGS, TENSOR: TENSORS, GRAPH: GRAPHS, SPARSE: SPARSES, TYPE: TYPES}
_LITERALS = {"float": np.float32, "int": np.int64, "string": object}
_ANNOTATIONS = {
    "int": INT, "Axes": INTS, "Ints": INTS, "Sequence[int]": INTS, "tuple[int, ...]": INTS,
    "float": FLOAT, "Floats": FLOATS, "Sequence[float]": FLOATS, "tuple[float, ...]": FLOATS,
    "str": STRING, "Strings": STRINGS, "Sequence[str]": STRINGS, "tuple[str, ...]": STRINGS,
}  # fmt: skip
_PYTHON_TYPES: dict[int, tuple[Any, str]] = {
    INT: (int, "an integer"), FLOAT: (int | float, "a number"), STRING: (str, "a string"),
    INTS: (int, "a list of integers"), FLOATS: (int | float, "a list of numbers"), STRINGS: (str, "a list of strings"),
}  # fmt: skip


class _Empty(tuple[()]):
    """An empty list that remembers its kind, for an operator whose schema cannot tell the writer."""

    kind: int


def read_type(declared: TypeProto | None, owner: str, depth: int = 0) -> Type | None:
    """Return the type `declared` for the value `owner`, with a symbol of its own for each size that is no number."""
    if depth > MAX_NESTING:
        raise ModelError(f'the type of "{owner}" nests more than {MAX_NESTING} levels deep')
    if declared is None:
        return None
    if tensor := declared.tensor_type or declared.sparse_tensor_type:
        if not tensor.elem_type:
            return None
        if tensor.shape and len(tensor.shape.dim) > MAX_RANK:
            raise ModelError(f'"{owner}" has {len(tensor.shape.dim)} axes, and the limit is {MAX_RANK}')
        shape = tuple(_read_size(dim, owner, i) for i, dim in enumerate(tensor.shape.dim)) if tensor.shape else None
        return TensorType(DType.of(tensor.elem_type), shape)
    if container := declared.sequence_type or declared.optional_type:
        element = read_type(container.elem_type, owner, depth + 1)
        return element and (SequenceType(element) if declared.sequence_type else OptionalType(element))
    if declared.map_type:
        element = read_type(declared.map_type.value_type, owner, depth + 1)
        return element and MapType(DType.of(declared.map_type.key_type), element)
    return None


def _read_size(dim: Dimension, owner: str, axis: int) -> Dim:
    if dim.dim_value > dims.MAX_SIZE:
        raise ModelError(f'axis {axis} of "{owner}" has the impossible size {dim.dim_value}')
    if dim.has("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    name = "" if dim.dim_param in ("?", "-1") else dim.dim_param
    return dims.symbol(name or f"{owner}_{axis}", tag=f"{owner}.{axis}")


def write_type(given: Type, write_size: Callable[[Dim], Dimension]) -> TypeProto:
    """Return the message for the type `given`."""
    if isinstance(given, TensorType):
        shape = None if given.known_shape is None else proto.ShapeProto(dim=[write_size(dim) for dim in given.shape])
        return TypeProto(tensor_type=proto.TensorTypeProto(elem_type=given.dtype.code, shape=shape))
    element = write_type(given.element, write_size)
    if isinstance(given, MapType):
        return TypeProto(map_type=proto.MapTypeProto(key_type=given.key.code, value_type=element))
    kind = "sequence_type" if isinstance(given, SequenceType) else "optional_type"
    return TypeProto(**{kind: proto.ContainerTypeProto(elem_type=element)})


def number_or_nothing(dim: Dim) -> Dimension:
    """Write a size without naming it."""
    return Dimension(dim_value=dim) if isinstance(dim, int) else Dimension()


def number_or_name(dim: Dim) -> Dimension:
    """Write a size, under its name if it is a symbol of the user's."""
    symbol = dims.as_symbol(dim)
    return Dimension(dim_param=symbol.name) if symbol and symbol.name != "?" else number_or_nothing(dim)


def read_attribute(attribute: AttributeProto) -> Any:
    """Return the value of `attribute`. Graphs and sparse tensors stay messages."""
    kind = attribute.type or next((kind for kind, name in _FIELDS.items() if attribute.has(name)), 0)
    held = getattr(attribute, _FIELDS[kind]) if kind in _FIELDS else None
    if held is None:
        raise ModelError(f'its attribute "{attribute.name}" has no value')
    if kind == GRAPHS:
        raise UnsupportedError(f'its attribute "{attribute.name}" is a list of graphs')
    if kind in _LISTS:
        return _read_element(held)
    if held or kind == INTS:
        return tuple(held) if kind in (INTS, FLOATS, STRINGS) else tuple(map(_read_element, held))
    empty = _Empty()
    empty.kind = kind
    return empty


def _read_element(held: Any) -> Any:
    if isinstance(held, TypeProto):
        return read_type(held, "type") or held
    return held.array if isinstance(held, TensorProto) else held


def read_literal(attributes: dict[str, Any]) -> np.ndarray:
    """Return the tensor of a Constant node, which has eight ways to give it."""
    if len(attributes) != 1:
        raise ModelError(f"it must have exactly one attribute, but has {len(attributes)}")
    ((name, held),) = attributes.items()
    if isinstance(held, np.ndarray | SparseTensorProto):
        return held if isinstance(held, np.ndarray) else densify(held)
    dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
    if any(isinstance(x, str) != (dtype is object) for x in (held if isinstance(held, tuple) else (held,))):
        raise ModelError(f'its attribute "{name}" is of another kind than its name says')
    return np.array(held, dtype)


def has_default(op: Op, name: str, value: Any) -> bool:
    """Say whether `value` is what the attribute `name` of `op` means when it is left out."""
    default = op.schema.defaults.get(name) if op.schema else None
    if value is None or value is default:
        return True
    return isinstance(value, int | float | str | tuple) and isinstance(default, type(value)) and value == default


@functools.lru_cache(4096)
def kind_of(op: Op, name: str) -> int:
    """Return the kind of numbers or text that `op` declares for an attribute, or 0 if it declares none."""
    signatures = (op.schema and op.schema.infer, op.decompose)  # a composite operator is declared by its body
    annotations = (getattr(function, "__annotations__", {}).get(name) for function in signatures)
    declared = next(filter(None, annotations), None) or type(op.schema and op.schema.defaults.get(name))
    return _ANNOTATIONS.get(str(declared.__name__ if type(declared) is type else declared).removesuffix(" | None"), 0)


def check_kinds(op: Op, attributes: dict[str, Any]) -> None:
    """Refuse an attribute of another kind than `op` declares, which a type rule may let through to a kernel."""
    for name, held in attributes.items():
        if (kind := kind_of(op, name)) and held is not None:
            allowed, description = _PYTHON_TYPES[kind]
            is_list = isinstance(held, tuple)
            if is_list == (kind in _LISTS) or not all(isinstance(x, allowed) for x in (held if is_list else (held,))):
                raise ModelError(f'its attribute "{name}" must be {description}')


def write_attribute(name: str, value: Any, kind: int = 0) -> AttributeProto:
    """Return the message for an attribute. `kind` is what the operator's schema asks for, if that is known."""
    is_list = isinstance(value, tuple | list)
    written = [_write_element(name, element) for element in (value if is_list else (value,))]
    found = min((found for found, _ in written), default=INT)  # floats among integers make a list of floats
    if not kind or (kind in _LISTS) == is_list or (written and found not in (INT, FLOAT)):
        kind = getattr(value, "kind", _LISTS[found]) if is_list else found
    held = [int(element) if kind in (INT, INTS) else element for _, element in written]
    return AttributeProto(name=name, type=kind, **{_FIELDS[kind]: held if is_list else held[0]})


def _write_element(name: str, value: Any) -> tuple[int, Any]:
    match value:
        case DType():
            return INT, value.code
        case int() | np.integer() | np.bool_():
            return INT, int(value)
        case numbers.Real():
            return FLOAT, float(value)
        case str():
            return STRING, value
        case bytes():
            return STRING, value.decode("utf-8", "surrogateescape")
        case np.ndarray():
            return TENSOR, TensorProto(array=value)
        case GraphProto():
            return GRAPH, value
        case SparseTensorProto():
            return SPARSE, value
        case TypeProto():
            return TYPE, value
        case TensorType() | SequenceType() | OptionalType() | MapType():
            return TYPE, write_type(value, number_or_name)
    raise UnsupportedError(f'its attribute "{name}" is a {type(value).__name__}, which ONNX cannot hold')
