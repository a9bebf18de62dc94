"""Element types, and the types of values built from them. `f32["batch", 3]` is a tensor type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.errors import ShapeError, UnsupportedError

__all__ = [
    "DType", "MapType", "OptionalType", "SequenceType", "TensorType", "bf16", "boolean", "c64", "c128", "f4e2m1",
    "f6e2m3", "f6e3m2", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "f8e8m0", "f16", "f32", "f64", "i2", "i4",
    "i8", "i16", "i32", "i64", "string", "u2", "u4", "u8", "u16", "u32", "u64",
]  # fmt: skip

_BY_CODE: dict[int, DType] = {}
_BY_NUMPY_NAME: dict[str, DType] = {}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, so compare with `is` or `==`.

    In memory an element takes whole bytes, as in NumPy: the kinds under 8 `bits` are packed only in files.
    """

    name: str
    code: int  # ONNX's number for it
    kind: str  # "float", "int", "uint", "bool", "complex" or "string"
    bits: int
    numpy_name: str

    def __post_init__(self) -> None:
        _BY_CODE[self.code] = _BY_NUMPY_NAME[self.numpy_name] = self

    @staticmethod
    def of(described: Any) -> DType:
        """Return the element type for a `DType`, an ONNX number or a NumPy dtype."""
        if isinstance(described, DType):
            return described
        if isinstance(described, int):
            found = _BY_CODE.get(described)
        else:
            try:
                described = np.dtype(described)
            except TypeError:
                raise UnsupportedError(f"unknown element type {described!r}") from None
            found = string if described.kind in "OUST" else _BY_NUMPY_NAME.get(described.type.__name__)
            found = found or _BY_NUMPY_NAME.get(described.name)
        if found is None:
            raise UnsupportedError(f"unknown element type {described}")
        return found

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype. Strings are object arrays of `str`."""
        if self is string or hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # slow to import, and most models never need it

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    @property
    def itemsize(self) -> int:
        """Bytes of one element in memory."""
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        """Whether this is a real floating-point type."""
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        """Whether this is a signed or unsigned integer type."""
        return self.kind in ("int", "uint")

    def __getitem__(self, shape: Dim | str | tuple[Dim | str, ...]) -> TensorType:
        sizes = shape if isinstance(shape, tuple) else (shape,)
        return TensorType(self, tuple(map(_as_size, sizes)))

    __iter__ = None  # indexing builds a type; it does not make this a sequence

    def __reduce__(self) -> tuple[Any, ...]:
        return DType.of, (self.code,)

    def __repr__(self) -> str:
        return self.name


def _as_size(given: Any) -> Dim:
    if isinstance(given, str | dims.Expr):
        return dims.symbol(given) if isinstance(given, str) else given
    if not isinstance(given, int | np.integer) or given < 0:
        raise ShapeError(f"a size is a whole number, zero or more, or a name; not {given!r}")
    return int(given)


f32 = DType("f32", 1, "float", 32, "float32")
u8 = DType("u8", 2, "uint", 8, "uint8")
i8 = DType("i8", 3, "int", 8, "int8")
u16 = DType("u16", 4, "uint", 16, "uint16")
i16 = DType("i16", 5, "int", 16, "int16")
i32 = DType("i32", 6, "int", 32, "int32")
i64 = DType("i64", 7, "int", 64, "int64")
string = DType("string", 8, "string", 64, "object")
boolean = DType("bool", 9, "bool", 8, "bool")
f16 = DType("f16", 10, "float", 16, "float16")
f64 = DType("f64", 11, "float", 64, "float64")
u32 = DType("u32", 12, "uint", 32, "uint32")
u64 = DType("u64", 13, "uint", 64, "uint64")
c64 = DType("c64", 14, "complex", 64, "complex64")
c128 = DType("c128", 15, "complex", 128, "complex128")
bf16 = DType("bf16", 16, "float", 16, "bfloat16")
f8e4m3fn = DType("f8e4m3fn", 17, "float", 8, "float8_e4m3fn")
f8e4m3fnuz = DType("f8e4m3fnuz", 18, "float", 8, "float8_e4m3fnuz")
f8e5m2 = DType("f8e5m2", 19, "float", 8, "float8_e5m2")
f8e5m2fnuz = DType("f8e5m2fnuz", 20, "float", 8, "float8_e5m2fnuz")
u4 = DType("u4", 21, "uint", 4, "uint4")
i4 = DType("i4", 22, "int", 4, "int4")
f4e2m1 = DType("f4e2m1", 23, "float", 4, "float4_e2m1fn")
f8e8m0 = DType("f8e8m0", 24, "float", 8, "float8_e8m0fnu")
u2 = DType("u2", 25, "uint", 2, "uint2")
i2 = DType("i2", 26, "int", 2, "int2")
f6e2m3 = DType("f6e2m3", 27, "float", 6, "float6_e2m3fn")
f6e3m2 = DType("f6e3m2", 28, "float", 6, "float6_e3m2fn")


@dataclass(frozen=True, repr=False)
class TensorType:
    """What is known about a tensor before it is computed.

    `known_shape` is `None` if even the rank depends on data. `contents` is the tensor itself if it is a constant or,
    for a small integer or boolean tensor computed from sizes, an object array of `Dim` with `None` for each unknown
    element. Contents take no part in `==`.
    """

    dtype: DType
    known_shape: Shape | None
    contents: np.ndarray | None = field(default=None, compare=False)

    @staticmethod
    def of(array: np.ndarray) -> TensorType:
        """Return the type of the constant `array`."""
        return TensorType(DType.of(array.dtype), array.shape, array)

    @property
    def shape(self) -> Shape:
        """The size of each axis. Raises `UnknownRank` if the rank depends on data."""
        if self.known_shape is None:
            raise UnknownRank(f"the rank of a {self.dtype} tensor is known only at run time")
        return self.known_shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return dims.prod(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether every size is a number."""
        return self.known_shape is not None and dims.Expr not in map(type, self.known_shape)

    @property
    def constant(self) -> np.ndarray | None:
        """The tensor itself, if it is the same in every run."""
        symbolic = self.contents is not None and self.contents.dtype.hasobject and self.dtype is not string
        return None if symbolic else self.contents

    @property
    def sizes(self) -> Shape | None:
        """The elements of an integer or boolean tensor as a flat tuple, if each is known at least symbolically."""
        if self.contents is None or not (self.dtype.is_integer or self.dtype is boolean):
            return None
        elements = self.contents.ravel().tolist()
        if any(element is None for element in elements):
            return None
        return tuple(element if isinstance(element, dims.Expr) else int(element) for element in elements)

    def with_shape(self, shape: Shape | None) -> TensorType:
        """Return the type with this dtype, that shape and unknown contents."""
        return TensorType(self.dtype, None if shape is None else tuple(shape))

    def with_dtype(self, dtype: DType) -> TensorType:
        """Return the type with this shape, that dtype and unknown contents."""
        return TensorType(dtype, self.known_shape)

    def with_contents(self, contents: np.ndarray | None) -> TensorType:
        """Return this type with `contents`, which become a constant if no element is symbolic or unknown."""
        if contents is not None and contents.dtype == object and self.dtype is not string:
            elements = contents.ravel().tolist()
            if all(element is None for element in elements) and elements:
                contents = None
            elif not any(element is None or isinstance(element, dims.Expr) for element in elements):
                wrapped = np.array([int(element) % 2**64 for element in elements], np.uint64)
                contents = wrapped.astype(self.dtype.numpy).reshape(contents.shape)
        return TensorType(self.dtype, self.known_shape, contents)

    def substitute(self, known: Mapping[Any, Dim]) -> TensorType:
        """Return this type with the atoms in `known` replaced."""
        if self.known_shape is None:
            return self
        result = TensorType(self.dtype, tuple(dims.substitute(dim, known) for dim in self.known_shape), self.contents)
        if self.contents is None or self.constant is not None:
            return result
        elements = [None if dim is None else dims.substitute(dim, known) for dim in self.contents.flat]
        return result.with_contents(np.array(elements, object).reshape(self.contents.shape))

    def __repr__(self) -> str:
        return f"{self.dtype}[{'...' if self.known_shape is None else ', '.join(map(str, self.known_shape))}]"


@dataclass(frozen=True, repr=False)
class SequenceType:
    """A Python list of values. Their shapes may differ, so a tensor `element` has only sizes that all share."""

    element: Type

    def __repr__(self) -> str:
        return f"sequence<{self.element}>"


@dataclass(frozen=True, repr=False)
class OptionalType:
    """A value or `None`."""

    element: Type

    def __repr__(self) -> str:
        return f"optional<{self.element}>"


@dataclass(frozen=True, repr=False)
class MapType:
    """A Python dict."""

    key: DType
    element: Type

    def __repr__(self) -> str:
        return f"map<{self.key}, {self.element}>"


Type: TypeAlias = TensorType | SequenceType | OptionalType | MapType


class UnknownRank(ShapeError):
    """A shape was asked for whose rank depends on data. Inference catches it and gives up on the shapes alone."""
