"""`OrtValue`, and the values that ONNX Runtime takes as inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.api import Port
from glassine.dtypes import DType, MapType, OptionalType, SequenceType, TensorType, Type, string
from glassine.errors import UnsupportedError
from glassine.ort.errors import InvalidArgument, error
from glassine.ort.interface import type_name
from glassine.ort.providers import require_cpu


class OrtValue:
    """A value in CPU memory. A tensor shares its NumPy array's memory."""

    def __init__(self, value: Any, type: Type | None = None) -> None:
        self._value = value
        self._type = TensorType(DType.of(value.dtype), None) if isinstance(value, np.ndarray) else type

    @classmethod
    def ortvalue_from_numpy(cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """Wrap an array. One that is not contiguous is copied."""
        require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Make a tensor of zeros. `element_type` is a NumPy type or ONNX's number for one."""
        require_cpu(device_type)
        return cls(np.zeros(shape, DType.of(element_type).numpy))

    def numpy(self) -> np.ndarray:
        """Return the tensor, without a copy."""
        if not self.is_tensor():
            raise error(RuntimeError, f"this value is {self.data_type()}, not a tensor")
        return self._value

    def update_inplace(self, data: Any) -> None:
        """Overwrite the elements with as many others of the same type."""
        array, new = self.numpy(), np.asarray(data.numpy() if _is_wrapped(data) else data)
        if (new.size, new.dtype) != (array.size, array.dtype):
            raise error(RuntimeError, f"{TensorType.of(array)} cannot be overwritten with {TensorType.of(new)}")
        array[...] = new.reshape(array.shape)

    def shape(self) -> list[int]:
        """Return the size of each axis."""
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """Return a name such as "tensor(float)"."""
        return type_name(self._type)

    def element_type(self) -> int:
        """Return ONNX's number for the type of the elements."""
        return DType.of(self.numpy().dtype).code

    def data_ptr(self) -> int:
        """Return the address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """Return the bytes that the elements take."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Return "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """Say whether this is anything but an empty optional."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Say whether this is a tensor."""
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Say whether this is a sequence of tensors."""
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def is_sparse_tensor(self) -> bool:
        """Say no: glassine makes every tensor dense."""
        return False


def _is_wrapped(value: Any) -> bool:
    """Say whether `value` is an `OrtValue`, ours or the real package's."""
    return hasattr(value, "is_sparse_tensor")


def unwrap(value: Any) -> Any:
    """Return what an `OrtValue` holds, or any other value as it is."""
    if isinstance(value, OrtValue):
        return value._value
    return value.numpy() if _is_wrapped(value) else value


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
