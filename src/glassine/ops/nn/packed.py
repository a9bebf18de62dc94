"""DequantizePacked: the block formats of GGUF files. Each decoder takes all the blocks at once, one to a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassine.dtypes import DType, TensorType, f32, u8
from glassine.errors import ShapeError, UnsupportedError
from glassine.ir import op
from glassine.ops.common import FLOATS, require_choice
from glassine.ops.nn.checks import require_count, require_shape

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def _number(b: np.ndarray, at: int, dtype: str = "<f2") -> np.ndarray:
    return b[:, at : at + np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _fields(b: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """Unpack fields of `bits`. Each `run` of bytes gives all its lowest fields, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return ((b.reshape(len(b), -1, 1, run) >> shifts) & (2**bits - 1)).reshape(len(b), -1).astype(np.int16)


def _scaled(d: np.ndarray, scales: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Multiply each equal part of a block by `d` times its own scale."""
    return np.repeat(d * scales.astype(np.float32), q.shape[1] // scales.shape[1], axis=1) * q.astype(np.float32)


def _five_bits(b: np.ndarray) -> np.ndarray:
    return _fields(b[:, :4], 1) * 16 + _fields(b[:, 4:], 4, 16)


def _affine(d: np.ndarray, scales: np.ndarray, q: np.ndarray, m: np.ndarray, minima: np.ndarray) -> np.ndarray:
    return _scaled(d, scales, q) - _scaled(m, minima, np.ones_like(q))


def _six_bit_scales(b: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Finish a Q4_K or Q5_K block, whose twelve bytes after the two factors hold eight scales and eight minima."""
    nibbles = _fields(b[:, 12:16], 4, 4)
    scales = np.hstack([b[:, 4:8] & 63, nibbles[:, :4] + (b[:, 4:8] >> 6) * 16])
    minima = np.hstack([b[:, 8:12] & 63, nibbles[:, 4:] + (b[:, 8:12] >> 6) * 16])
    return _affine(_number(b, 0), scales, q, _number(b, 2), minima)


def _q2_k(b: np.ndarray) -> np.ndarray:
    return _affine(_number(b, 80), b[:, :16] & 15, _fields(b[:, 16:80], 2, 32), _number(b, 82), b[:, :16] >> 4)


def _q3_k(b: np.ndarray) -> np.ndarray:
    scales = _fields(b[:, 96:104], 4, 8) + _fields(b[:, 104:108], 2, 4) * 16 - 32
    return _scaled(_number(b, 108), scales, _fields(b[:, 32:96], 2, 32) + _fields(b[:, :32], 1, 32) * 4 - 4)


def _q6_k(b: np.ndarray) -> np.ndarray:
    q = _fields(b[:, :128], 4, 64) + _fields(b[:, 128:192], 2, 32) * 16 - 32
    return _scaled(_number(b, 208), b[:, 192:208].astype(np.int8), q)


def _iq4_xs(b: np.ndarray) -> np.ndarray:
    scales = _fields(b[:, 4:8], 4) + _fields(b[:, 2:4], 2) * 16 - 32
    return _scaled(_number(b, 0), scales, _NONLINEAR[_fields(b[:, 8:], 4, 16)])


def _tq1_0(b: np.ndarray) -> np.ndarray:
    """Each byte is a fraction of 256 whose leading digits in base 3 are elements."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    digits = [run.astype(np.int16) * 3**place % 256 * 3 // 256 for run, places in runs for place in range(places)]
    return _number(b, 52) * (np.hstack(digits) - 1)


def _mxfp4(b: np.ndarray) -> np.ndarray:
    return np.ldexp(_TWICE_E2M1[_fields(b[:, 1:], 4, 16)].astype(np.float32), b[:, :1].astype(np.int32) - 128)


def _nvfp4(b: np.ndarray) -> np.ndarray:
    codes = b[:, :4].astype(np.int32)
    exponents, fractions = codes >> 3 & 15, codes & 7
    scales = np.where(codes == 127, 0, np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 11))
    return _scaled(np.ones(1, np.float32), scales, _TWICE_E2M1[_fields(b[:, 4:], 4, 8)])


class _Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[np.ndarray], np.ndarray]


_FORMATS = {
    "gguf:q1_0": _Format(128, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 1) * 2 - 1)),
    "gguf:q2_0": _Format(64, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 2) - 1)),
    "gguf:q4_0": _Format(32, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda b: _number(b, 0) * _fields(b[:, 4:], 4, 16) + _number(b, 2)),
    "gguf:q5_0": _Format(32, 22, lambda b: _number(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda b: _number(b, 0) * _five_bits(b[:, 4:]) + _number(b, 2)),
    "gguf:q8_0": _Format(32, 34, lambda b: _number(b, 0) * b[:, 2:].astype(np.int8)),
    "gguf:q8_1": _Format(32, 36, lambda b: _number(b, 0) * b[:, 4:].astype(np.int8)),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b: _six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": _Format(
        256, 176, lambda b: _six_bit_scales(b, _fields(b[:, 48:], 4, 32) + _fields(b[:, 16:48], 1, 32) * 16)
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: _number(b, 0, "<f4") * b[:, 4:260].astype(np.int8)),
    "gguf:iq4_nl": _Format(32, 18, lambda b: _number(b, 0) * _NONLINEAR[_fields(b[:, 2:], 4, 16)].astype(np.int8)),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, lambda b: _number(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
    "gguf:nvfp4": _Format(64, 36, _nvfp4),
}


@op(dtypes={"x": (u8,)})
def DequantizePacked(
    x: TensorType, *, format: str, shape: tuple[int, ...], output_dtype: DType | None = None
) -> TensorType:
    """Decode the bytes of one tensor that is stored in a block `format`."""
    if format.startswith(("gguf:iq1", "gguf:iq2", "gguf:iq3")):
        raise UnsupportedError(f'format "{format}" needs a code book that glassine lacks; try "gguf:q2_k" or wider')
    require_choice("format", format, _FORMATS)
    require_choice("output_dtype", output_dtype or f32, FLOATS)
    shape, block = tuple(require_count(size, "each of shape", 0, 2**48) for size in shape), _FORMATS[format]
    if not shape or shape[-1] % block.elements:
        raise ShapeError(f"the last size of {list(shape)} must be a multiple of {block.elements}")
    require_shape(x, "its input", math.prod(shape) // block.elements * block.bytes)
    return TensorType(output_dtype or f32, shape)


@DequantizePacked.reference
def _(x: np.ndarray, *, format: str, shape: tuple[int, ...], output_dtype: DType | None) -> np.ndarray:
    block = _FORMATS[format]
    return block.decode(x.reshape(-1, block.bytes)).reshape(shape) if x.size else np.zeros(shape)
