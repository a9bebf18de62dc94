"""`OrtValue`, and the values that ONNX Runtime takes as inputs."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.api import Port
from glassine.api.appending import Cache
from glassine.dtypes import DType, MapType, OptionalType, SequenceType, TensorType, Type, string
from glassine.errors import UnsupportedError
from glassine.ort.absent import SPARSE, absent, unsupported
from glassine.ort.devices import require_cpu
from glassine.ort.errors import InvalidArgument, error
from glassine.ort.interface import type_name
from glassine.ort.real import imported_package, real_package


class OrtValue:
    """A value in CPU memory. A tensor shares its NumPy array's memory."""

    def __init__(self, value: Any, type: Type | None = None) -> None:
        self._held = value
        self._type = TensorType(DType.of(self._peek().dtype), None) if self.is_tensor() else type

    @property
    def _value(self) -> Any:
        """What a user may see. A cache that runs append to becomes an array of its own, which they no longer do."""
        if isinstance(held := self._held, Cache):
            self._held = vars(self).setdefault("_shown", held.array())  # another thread may have been quicker
        return self._held

    def _peek(self) -> np.ndarray:
        """Return the tensor, for its shape and type alone."""
        return held.contents if isinstance(held := self._held, Cache) else self.numpy()

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wrap an array. One that is not contiguous is copied."""
        require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """Wrap an array whose bits are those of another type of the same width, such as bfloat16 in uint16."""
        array, dtype = np.asarray(data, order="C"), _unpacked(onnx_element_type)
        if dtype is string or array.dtype.hasobject or array.itemsize != dtype.itemsize:
            raise error(RuntimeError, f"an array of {array.dtype} cannot be read as {dtype}")
        return cls(array.view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        """Make a tensor of zeros. `element_type` is a NumPy type or ONNX's number for one."""
        require_cpu(device_type if memory_info is None else memory_info.name)
        return cls(np.zeros(shape, DType.of(element_type).numpy))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Share the memory of another library's contiguous tensor, or of a DLPack capsule."""
        try:
            array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        except (BufferError, RuntimeError, TypeError, ValueError) as problem:
            raise error(RuntimeError, f"cannot take this {type(data).__name__} through DLPack: {problem}") from None
        if not array.flags.c_contiguous:
            raise error(RuntimeError, "a tensor that is shared through DLPack must be contiguous")
        if not (array.flags.writeable or isinstance(data, np.ndarray)):
            # NumPy takes all that comes in DLPack's older form to be read-only, but an output may be bound to it.
            array = at_address(array.ctypes.data, array.dtype, array.shape, owner=array)
        return cls(array)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._value, self._type)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        """Return the tensor, without a copy."""
        if not self.is_tensor():
            raise error(RuntimeError, f"this value is {self.data_type()}, not a tensor")
        return self._value

    def update_inplace(self, data: Any) -> None:
        """Overwrite the elements with as many others of the same type."""
        array, new = self.numpy(), np.asarray(unwrap(data))
        if (new.size, new.dtype) != (array.size, array.dtype):
            raise error(RuntimeError, f"{TensorType.of(array)} cannot be overwritten with {TensorType.of(new)}")
        array[...] = new.reshape(array.shape)

    def shape(self) -> list[int]:
        """Return the size of each axis."""
        return list(self._peek().shape)

    def data_type(self) -> str:
        """Return a name such as "tensor(float)"."""
        return type_name(self._type)

    def element_type(self) -> int:
        """Return ONNX's number for the type of the elements."""
        return DType.of(self._peek().dtype).code

    def data_ptr(self) -> int:
        """Return the address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """Return the bytes that the elements take."""
        return self._peek().nbytes

    def device_name(self) -> str:
        """Return "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """Say whether this is anything but an empty optional."""
        return self._held is not None

    def is_tensor(self) -> bool:
        """Say whether this is a tensor."""
        return isinstance(self._held, np.ndarray | Cache)

    def is_tensor_sequence(self) -> bool:
        """Say whether this is a sequence of tensors."""
        return isinstance(self._held, list) and all(isinstance(item, np.ndarray) for item in self._held)

    def is_sparse_tensor(self) -> bool:
        """Say no: glassine makes every tensor dense."""
        return False

    as_sparse_tensor = absent("as_sparse_tensor", SPARSE)
    ort_value_from_sparse_tensor = absent("ort_value_from_sparse_tensor", SPARSE)

    # What the real package reads from a value, so that its sessions, bindings and options take ours.
    _session, _is_webgpu_buffer = None, False

    @functools.cached_property
    def _ortvalue(self) -> Any:
        array, native = self.numpy(), real_package().capi.onnxruntime_pybind11_state.OrtValue
        if _unpacked(array.dtype) is string:
            raise error(RuntimeError, "ONNX Runtime takes strings as an array, not as an OrtValue")
        return native.ortvalue_from_numpy_with_onnx_type(array, self.element_type())

    def _get_c_value(self) -> Any:
        return self._ortvalue


class _Capsule:
    """A bare DLPack capsule, in the form that NumPy takes."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def wrap(value: Any, type: Type | None = None) -> OrtValue:
    """Return an `OrtValue` that, if the real package is imported, is an instance of its class as well."""
    real = imported_package()
    return (OrtValue if real is None else _joined(real.OrtValue))(value, type)


@functools.cache
def _joined(real: type) -> type[OrtValue]:
    return type("OrtValue", (OrtValue, real), {"__module__": __name__})


def copy_tensors(src: Sequence[Any], dst: Sequence[Any], stream: Any = None) -> None:
    """Copy each `OrtValue` of `src` into its partner in `dst`."""
    if len(src) != len(dst):
        raise error(RuntimeError, f"{len(src)} tensors cannot be copied into {len(dst)}")
    for source, target in zip(src, dst):
        target.update_inplace(source)


def at_address(address: int, element_type: Any, shape: Sequence[int], owner: Any = None) -> np.ndarray:
    """Return an array over the memory at `address`, which keeps `owner` alive."""
    dtype, count = _unpacked(element_type), math.prod(shape)
    if dtype is string or min(shape, default=0) < 0 or (count and address <= 0):
        raise error(RuntimeError, f"there can be no {dtype}{list(shape)} at address {address}")
    if not count:
        return np.empty(shape, dtype.numpy)
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    vars(memory)["owner"] = owner
    return np.ndarray(tuple(shape), dtype.numpy, memoryview(memory))


def _unpacked(element_type: Any) -> DType:
    """Return the type, unless ONNX Runtime lays it out otherwise than we do: it packs several elements in a byte."""
    dtype = DType.of(element_type)
    if dtype is not string and dtype.kind != "bool" and dtype.bits < 8:
        raise unsupported(f"sharing memory of type {dtype}", "packed inputs or outputs")
    return dtype


def _is_wrapped(value: Any) -> bool:
    """Say whether `value` is an `OrtValue`, ours or the real package's."""
    return hasattr(value, "is_sparse_tensor")


def unwrap(value: Any) -> Any:
    """Return what an `OrtValue` holds, or any other value as it is."""
    if isinstance(value, OrtValue):
        return value._value
    if not _is_wrapped(value):
        return value
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise unsupported(f"an OrtValue of type {value.data_type()} from ONNX Runtime", "way to read one")
    require_cpu(value.device_name())
    if value.element_type() == string.code:
        return value.numpy()
    # By address, because its own `numpy` refuses bfloat16 and float8.
    shape = value.shape()
    return at_address(value.data_ptr() if math.prod(shape) else 0, value.element_type(), shape, owner=value)


def unseen_cache(value: Any, dtype: np.dtype[Any]) -> Cache | None:
    """Return the cache of this type in an `OrtValue`, if no user has seen its memory."""
    held = value._held if isinstance(value, OrtValue) else None
    return held if isinstance(held, Cache) and held.contents.dtype == dtype else None


def as_input(value: Any, port: Port) -> Any:
    """Apply ONNX Runtime's rules, which are not glassine's: an array is never cast, and a list always is."""
    value, expected = unwrap(value), port.type
    if isinstance(expected, OptionalType):
        if value is None:
            return None
        expected = expected.element
    if isinstance(expected, SequenceType) and isinstance(value, list):
        return [as_input(item, Port(port.name, expected.element)) for item in value]
    if isinstance(expected, MapType) and isinstance(value, list) and len(value) == 1:
        return value[0]
    if not isinstance(expected, TensorType):
        return value
    if isinstance(value, list):
        try:
            return np.array(value, str if expected.dtype is string else expected.dtype.numpy)
        except (ValueError, TypeError, OverflowError) as problem:
            raise error(RuntimeError, f"the list for input {port}, is no such tensor: {problem}") from None
    if not isinstance(value, np.ndarray):
        raise error(RuntimeError, f"input {port}, takes an array, a list or an OrtValue, not {type(value).__name__}")
    try:
        found = DType.of(value.dtype)
    except UnsupportedError as problem:
        raise error(RuntimeError, f'input "{port.name}" has an {problem}') from None
    if found is not expected.dtype:
        raise error(InvalidArgument, f"input {port}, was given {TensorType.of(value)}; cast it with .astype")
    return value
