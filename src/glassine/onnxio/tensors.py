"""Convert tensors between their forms in a file and NumPy arrays."""

from __future__ import annotations

import io
import math
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from glassine.dims import MAX_SIZE
from glassine.dtypes import DType, boolean, c64, c128, f32, f64, i64, string, u32, u64
from glassine.errors import GlassineError, ModelError
from glassine.external_data import check_location, locate
from glassine.onnxio.proto import SparseTensorProto, TensorProto, to_dict
from glassine.onnxio.wire import unpack_varints

MAX_RANK = 32
MAX_SPARSE_BYTES = 1 << 31
"""What a sparse tensor may take once it is dense."""

EXTERNAL = 1
_ALIGNMENT = 64
_LARGE = 1024  # bytes from which a tensor is aligned for vectors and read without passing through the mapping
_TYPED_FIELDS = {
    f32: "float_data", c64: "float_data", f64: "double_data", c128: "double_data",
    i64: "int64_data", u32: "uint64_data", u64: "uint64_data",
}  # fmt: skip


class Loader:
    """Gives each tensor of one model its `array`, which is read-only and owns its memory.

    External data is found beside `path`, or in `in_memory`, which holds the contents of files by their locations.
    """

    def __init__(
        self,
        data: Any,
        file: BinaryIO | None,
        path: Path | None,
        closing: ExitStack,
        in_memory: Mapping[str, bytes] = {},
    ) -> None:
        self.data, self.file, self.path, self.in_memory, self.closing = data, file, path, in_memory, closing
        self.external: dict[Path, BinaryIO] = {}
        self._located: dict[str, Path] = {}
        self._ranges: dict[tuple[Path, int, int], np.ndarray] = {}
        self._taken: Counter[Path] = Counter()

    def load(self, tensor: TensorProto) -> None:
        """Replace the fields of `tensor` that locate its data by the data."""
        try:
            array = self._array(tensor)
        except GlassineError as error:
            raise type(error)(f'tensor "{tensor.name}": {error}') from None
        array.flags.writeable = False
        tensor.__dict__ = {"name": tensor.name, "array": array}

    def _array(self, tensor: TensorProto) -> np.ndarray:
        dtype, count = DType.of(tensor.data_type), _count(tensor.dims)
        needed = (count * dtype.bits + 7) // 8

        def expect(found: int, wanted: int, unit: str) -> None:
            if found != wanted:
                raise ModelError(f"it holds {found:,} {unit}, but {dtype}{list(tensor.dims)} takes {wanted:,}")

        if dtype is string:
            expect(len(tensor.string_data), count, "strings")
            return np.array(tensor.string_data, object).reshape(tensor.dims)
        typed = _TYPED_FIELDS.get(dtype, "int32_data")
        if tensor.data_location == EXTERNAL:
            where = to_dict(tensor.external_data)
            expect(_number(where, "length") or needed, needed, "bytes")
            octets = self._read_external(where.get("location", ""), _number(where, "offset"), needed)
        elif (is_raw := any(end > start for start, end in tensor.raw_data)) or typed in ("float_data", "double_data"):
            spans = tensor.raw_data[-1:] if is_raw else getattr(tensor, typed)
            expect(sum(end - start for start, end in spans), needed, "bytes")
            octets = self._read_spans(spans, needed)
        else:
            numbers = unpack_varints(b"".join(self.data[start:end] for start, end in getattr(tensor, typed)))
            # One number holds a byte's worth of the 4-bit and 2-bit kinds, but only one element of the 6-bit kinds.
            expect(numbers.size, needed if dtype.bits in (2, 4) else count, "numbers")
            octets = _allocate(numbers.size * dtype.itemsize)
            octets.view(f"u{dtype.itemsize}")[:] = numbers
            if dtype.bits == 6:
                return (octets & 63).view(dtype.numpy).reshape(tensor.dims)
        if dtype.bits < 8:
            octets = _unpack(octets, dtype.bits, count)
        elif dtype is boolean:
            np.minimum(octets, 1, out=octets)  # native code takes a boolean to be 0 or 1
        return octets.view(dtype.numpy).reshape(tensor.dims)

    def _read_spans(self, spans: Sequence[tuple[int, int]], size: int) -> np.ndarray:
        if len(spans) == 1 and size >= _LARGE and self.file is not None:
            return _read(self.file, spans[0][0], size)
        octets, at = _allocate(size), 0
        with memoryview(self.data) as source, memoryview(octets) as target:  # type: ignore[arg-type]
            for start, end in spans:
                target[at : at + end - start] = source[start:end]
                at += end - start
        return octets

    def _read_external(self, location: str, offset: int, size: int) -> np.ndarray:
        if location not in self._located:
            self._located[location] = self._open_external(location)
        path = self._located[location]
        available = self.external[path].seek(0, os.SEEK_END)
        if offset + size > available:
            raise ModelError(
                f'its data should end at byte {offset + size:,} of "{location}", which has only {available:,}; '
                "that file is truncated or belongs to another export, so fetch it again"
            )
        if (path, offset, size) not in self._ranges:
            self._taken[path] += size
            if self._taken[path] > 2 * available:
                raise ModelError(f'the tensors in "{location}" overlap: together they are over twice its size')
            self._ranges[path, offset, size] = _read(self.external[path], offset, size)
        return self._ranges[path, offset, size]

    def _open_external(self, location: str) -> Path:
        """Open the file that `location` names, and return its key in `external`."""
        if location in self.in_memory:
            self.external[Path(location)] = io.BytesIO(self.in_memory[location])
            return Path(location)
        if self.path is None:
            check_location(location)
            raise ModelError(f'its data is in the file "{location}"; pass the model\'s path, so that it can be found')
        path = locate(self.path, location)
        if path not in self.external:
            self.external[path] = self.closing.enter_context(open_unchanging(path))
        return path


@contextmanager
def open_unchanging(path: Path) -> Iterator[BinaryIO]:
    """Open a file, and raise at the end of the block if it was written to meanwhile: what was read may be a mixture."""
    with path.open("rb", buffering=0) as file:
        before = os.fstat(file.fileno())
        yield file
        after = os.fstat(file.fileno())
        if stat.S_ISREG(before.st_mode) and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise ModelError(f"{path.name} was written to while it was being read; try again when it is complete")


def densify(sparse: SparseTensorProto) -> np.ndarray:
    """Return the dense form of `sparse`."""
    if sparse.values is None:
        raise ModelError("a sparse tensor has no values")
    values, count, what = sparse.values.array, _count(sparse.dims), f'sparse tensor "{sparse.values.name}"'
    indices = np.zeros(0, np.int64) if sparse.indices is None else sparse.indices.array
    if count * values.itemsize > MAX_SPARSE_BYTES // (64 if values.dtype == object else 1):
        raise ModelError(f"{what} of shape {list(sparse.dims)} is too large to be made dense")
    limits = sparse.dims if indices.ndim == 2 else (count,)
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(limits))):
        raise ModelError(f"{what} has values of shape {list(values.shape)}, which its indices do not fit")
    if not limits or ((indices < 0) | (indices >= np.array(limits))).any():
        raise ModelError(f"{what} has an index outside its shape {list(sparse.dims)}")
    dense = np.full(sparse.dims, "", object) if values.dtype == object else np.zeros(sparse.dims, values.dtype)
    dense.reshape(limits)[tuple(indices.T) if indices.ndim == 2 else indices] = values
    dense.flags.writeable = False
    return dense


def store(tensor: TensorProto) -> None:
    """Fill in the fields of `tensor` from its `array`, sharing the memory where the layouts agree."""
    array, dtype = tensor.array, DType.of(tensor.array.dtype)
    tensor.dims, tensor.data_type = array.shape, dtype.code
    if dtype is string:
        tensor.string_data = [x.decode("utf-8", "surrogateescape") if isinstance(x, bytes) else x for x in array.flat]
        return
    octets = np.ascontiguousarray(array, dtype.numpy).reshape(-1).view(np.uint8)
    tensor.raw_data = [(_pack(octets, dtype.bits) if dtype.bits < 8 else octets).data]


def _count(shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise ModelError(f"it has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(size < 0 for size in shape) or math.prod(size or 1 for size in shape) > MAX_SIZE:
        raise ModelError(f"its shape {list(shape)} is impossible")
    return math.prod(shape)


def _number(where: dict[str, str], key: str) -> int:
    text = where.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise ModelError(f"the {key} of its external data is {text[:40]!r}, not a number of bytes")
    return int(text)


def _allocate(size: int) -> np.ndarray:
    if size < _LARGE:
        return np.empty(size, np.uint8)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.__array_interface__["data"][0] % _ALIGNMENT :][:size]


def _read(file: Any, offset: int, size: int) -> np.ndarray:
    octets, done = _allocate(size), 0
    file.seek(offset)
    while done < size:
        if not (arrived := file.readinto(octets[done:])):
            raise ModelError("its file shrank while it was being read")
        done += arrived
    return octets


def _groups(bits: int) -> tuple[int, int]:
    """Return the least number of elements that fill whole bytes, and how many bytes."""
    return math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8


def _unpack(octets: np.ndarray, bits: int, count: int) -> np.ndarray:
    return _regroup(octets, 8, bits, *_groups(bits)[::-1])[:count]


def _pack(elements: np.ndarray, bits: int) -> np.ndarray:
    return _regroup(elements, bits, 8, *_groups(bits))[: (elements.size * bits + 7) // 8]


def _regroup(source: np.ndarray, bits: int, new_bits: int, group: int, new_group: int) -> np.ndarray:
    """Cut a stream of `bits`-wide numbers, lowest bit first, into `new_bits`-wide ones."""
    rows = np.pad(source, (0, -source.size % group)).reshape(-1, group)
    words: np.ndarray = np.zeros(len(rows), np.uint8 if bits * group == 8 else np.uint32)
    for place in range(group):
        words |= (rows[:, place] & (1 << bits) - 1).astype(words.dtype) << bits * place
    result = _allocate(len(rows) * new_group)
    for place in range(new_group):
        result[place::new_group] = words >> new_bits * place & (1 << new_bits) - 1
    return result
