"""Small codes packed into words, least significant first."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, u8, u32
from glassine.errors import SchemaError
from glassine.ir import fresh, op
from glassine.ir.sizes import normalize_axis, require_at_most, require_equal
from glassine.ops.common import INDICES, replaced, require_choice, scalar


class _Code(NamedTuple):
    """Each `group` codes are the digits, in base `radix`, of a number that takes `width` bits."""

    radix: int
    group: int
    width: int

    @staticmethod
    def of(bits: int | None, radix: int | None, group_size: int | None) -> _Code:
        """Return the code that the attributes describe."""
        if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
            return _Code(2**bits, 1, bits)
        if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63:
            if radix**group_size < 2**63:
                return _Code(radix, group_size, (radix**group_size - 1).bit_length())
            raise SchemaError(f"{group_size} codes in radix {radix} do not fit in 63 bits")
        raise SchemaError('it needs either "bits" from 1 to 8, or a "radix" from 2 to 256 and a "group_size" below 63')

    def words(self, count: Dim, storage: DType) -> Any:
        """Return how many words hold `count` codes."""
        return dims.ceildiv(dims.ceildiv(count, self.group) * self.width, storage.bits)

    @property
    def weights(self) -> np.ndarray:
        """What each digit of a group counts for."""
        return self.radix ** np.arange(self.group, dtype=np.int64)


def _rows(x: np.ndarray, count: int, length: int) -> np.ndarray:
    """Cut the last axis of `x` into `count` rows of `length`, dropping what is over and filling up with zeros."""
    result = np.zeros((*x.shape[:-1], count * length), x.dtype)
    result[..., : x.shape[-1]] = x[..., : count * length]
    return result.reshape(*x.shape[:-1], count, length)


def _regroup(x: np.ndarray, width: int, count: int, new_width: int) -> np.ndarray:
    """Read the last axis of `x`, numbers of `width` bits, as `count` numbers of `new_width` bits."""
    octets = np.ascontiguousarray(x[..., None], "<u8").view(np.uint8)
    stream = np.unpackbits(octets, -1, width, "little").reshape(*x.shape[:-1], x.shape[-1] * width)
    octets = _rows(np.packbits(_rows(stream, count, new_width), -1, "little"), 1, 8)
    return octets.view("<i8")[..., 0, 0]


@op(dtypes={"x": (u8,)})
def Pack(
    x: TensorType,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: DType | int = u8,
) -> TensorType:
    """The codes along `axis` packed into words: `bits` for each, or `group_size` at a time as digits in `radix`."""
    storage, axis = DType.of(output_type), normalize_axis(axis, x.rank)
    require_choice("output_type", storage, (u8, u32))
    return storage[replaced(x.shape, axis, _Code.of(bits, radix, group_size).words(x.shape[axis], storage))]


@Pack.reference
def _(x: np.ndarray, *, axis: int, output_type: DType | int, **spelling: int | None) -> np.ndarray:
    code, storage, count = _Code.of(**spelling), DType.of(output_type), x.shape[axis]
    groups = _rows(np.moveaxis(x, axis, -1), -(-count // code.group), code.group) @ code.weights
    words = _regroup(groups, code.width, code.words(count, storage), storage.bits)
    return np.moveaxis(words.astype(storage.numpy), -1, axis)


@op(dtypes={"x": (u8, u32), "count": INDICES})
def Unpack(
    x: TensorType,
    count: TensorType,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> TensorType:
    """The `count` codes that Pack stored along `axis`."""
    code, axis = _Code.of(bits, radix, group_size), normalize_axis(axis, x.rank)
    if (size := scalar(count, "the count")) is None:
        return u8[replaced(x.shape, axis, fresh())]
    require_at_most(0, size, "the count is {}", size)
    require_equal(x.shape[axis], code.words(size, x.dtype), "it has {} words, but its codes take {}")
    return u8[replaced(x.shape, axis, size)]


@Unpack.reference
def _(x: np.ndarray, count: np.ndarray, *, axis: int, **spelling: int | None) -> np.ndarray:
    code, size = _Code.of(**spelling), count.item()
    groups = _regroup(np.moveaxis(x, axis, -1), 8 * x.itemsize, -(-size // code.group), code.width)
    digits = (groups[..., None] // code.weights % code.radix).astype(np.uint8)
    return np.moveaxis(digits.reshape(*groups.shape[:-1], groups.shape[-1] * code.group)[..., :size], -1, axis)
