"""Fourier transforms."""

from __future__ import annotations

from dataclasses import replace

from glassine import ops
from glassine.dims import Dim
from glassine.dtypes import DType
from glassine.ir import Node
from glassine.kernels.perception.fourier import Tables, fill_tables, fixed_tables, transform
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate
from glassine.lower.native.perception.obstacles import not_floats
from glassine.lower.obstacles import data_dependent


def _tables(length: Dim, dtype: DType, builder: Builder) -> Tables:
    if isinstance(length, int):
        return Tables(length, *(builder.constant(table.astype(dtype.numpy)) for table in fixed_tables(length)))
    roots, chirp, response = (builder.temporary(dtype, size, 2) for size in (4 * length, length, 4 * length))
    builder.launch(fill_tables.launch(length, roots, chirp, response))
    return Tables(length, roots, chirp, response)


def _scalar(node: Node, port: int, default: Dim) -> Dim:
    """Return the one element of an input, which is known as a size, or `default` if the input is left out."""
    given = node.optional_input(port)
    return default if given is None or not given.tensor.sizes else given.tensor.sizes[0]


def _unknown_settings(node: Node) -> str | None:
    given = filter(None, map(node.optional_input, (1, 2) if node.op is ops.DFT else (1, 3)))
    if not all(x.tensor.sizes for x in given) or (node.op is ops.DFT and not isinstance(_scalar(node, 2, -2), int)):
        return "its length, step or axis depends on data"
    x = node.input(0)
    is_plain = (node.op is ops.STFT and x.rank == 2) or isinstance(x.shape[-1], int)
    return data_dependent(node) if is_plain else "only the run knows whether its signal is complex"


@candidate("FFT", ops.DFT, unless=(not_floats(0), _unknown_settings))
def _dft(node: Node, builder: Builder) -> None:
    x, y, axis = builder.input(0), builder.output(), _scalar(node, 2, -2)
    assert isinstance(axis, int)
    axis %= x.rank
    order = (*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1)
    tables = _tables(_scalar(node, 1, (y if y.shape[-1] == 1 else x).shape[axis]), x.dtype, builder)
    x, y = x.transposed(*order), y.transposed(*order)
    builder.launch(transform.launch(x, None, y, tables, bool(node.attributes["inverse"])))


@candidate("FFT of frames", ops.STFT, unless=(not_floats(0, 2), _unknown_settings))
def _stft(node: Node, builder: Builder) -> None:
    x, window, y = builder.input(0), builder.optional_input(2), builder.output()
    x = x.unsqueezed(2) if x.rank == 2 else x
    length = _scalar(node, 3, x.shape[1]) if window is None else window.shape[0]
    strides = x.strides[0], x.strides[1] * _scalar(node, 1, 1), *x.strides[1:]
    frames = replace(x, shape=(*y.shape[:2], length, x.shape[2]), strides=strides)
    builder.launch(transform.launch(frames, window, y, _tables(length, x.dtype, builder), False))


CANDIDATES = _dft, _stft
