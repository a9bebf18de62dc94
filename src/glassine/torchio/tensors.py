"""Tensors as arrays and arrays as tensors, sharing their memory."""

from __future__ import annotations

import numpy as np
import torch

from glassine.dtypes import DType, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8
from glassine.errors import UnsupportedError

_DTYPES = {getattr(torch, dtype.numpy_name): dtype for dtype in (f32, f64, f16, bf16, i64, i32, i16, i8, u8, boolean)}


def stored_dtype(dtype: torch.dtype) -> DType:
    """Return our name for one of PyTorch's element types."""
    if dtype not in _DTYPES:
        raise UnsupportedError(f"its elements are {dtype}")
    return _DTYPES[dtype]


def computed_dtype(dtype: torch.dtype) -> DType:
    """Return the type that holds such elements inside a graph, where floats of 16 bits are widened."""
    stored = stored_dtype(dtype)
    return f32 if stored in (f16, bf16) else stored


class _Memory:
    """Shows NumPy the bytes of a storage, and keeps it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        data = torch._C._data_address(tensor), True
        self.__array_interface__ = {"version": 3, "shape": (self.storage.nbytes(),), "typestr": "|u1", "data": data}


def storage_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a read-only array over the whole storage of `tensor`."""
    return np.asarray(_Memory(tensor)) if torch._C._data_address(tensor) else np.empty(0, np.uint8)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a read-only array over the memory of `tensor`.

    `Tensor.numpy` would count as a write to the tensor, and would forbid resizing it ever after.
    """
    dtype, item = stored_dtype(tensor.dtype).numpy, tensor.element_size()
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    tensor = tensor.resolve_neg()
    strides = [stride * item for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, storage_bytes(tensor), tensor.storage_offset() * item, strides)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a tensor over the memory of `array`."""
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
