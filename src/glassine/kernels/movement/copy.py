"""Copies between views of any strides."""

from __future__ import annotations

from dataclasses import replace

from glassine import dims
from glassine.dtypes import DType, u8, u16, u32, u64
from glassine.jit import In, Out, Tensor, kernel, lanes, select
from glassine.jit.launch import Launch
from glassine.jit.numbers import is_native
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise.formula import Destination, Literal, Load, Stored
from glassine.kernels.elementwise.maps import elementwise, evaluate
from glassine.kernels.movement.transpose import FEW_CHANNELS, interleave, transpose
from glassine.kernels.traversal import memory_order, spans

_BITS = {1: u8, 2: u16, 4: u32, 8: u64}


def is_movable(dtype: DType) -> bool:
    """Say whether kernels can copy elements of `dtype`, though perhaps not compute with them."""
    return dtype.kind != "string" and dtype.itemsize in _BITS


def as_bits(x: Tensor) -> Tensor:
    """View `x` as a type that kernels know, for moving it."""
    return x if is_native(x.dtype) else replace(x, dtype=_BITS[x.dtype.itemsize])


def copy(x: Tensor, y: Tensor) -> Launch:
    """Launch y = x, broadcasting x."""
    order = memory_order(y)
    x, y = coalesce([as_bits(x).expanded(y.shape).transposed(*order), as_bits(y).transposed(*order)])
    last = x.rank - 1
    if 1 in x.strides[:last] and x.strides[last] not in (0, 1) and y.strides[last] == 1:
        inner = x.strides.index(1)
        if inner == last - 1 and x.shape[last] in range(1, FEW_CHANNELS + 1) and y.strides[inner] == x.shape[last]:
            return interleave.launch(x, y)
        if min(dims.estimate(x.shape[inner]), dims.estimate(x.shape[last])) >= 8:
            outer = [axis for axis in range(last) if axis != inner]
            return transpose.launch(x.transposed(*outer, last, inner), y.transposed(*outer, inner, last))
    return elementwise.launch(Destination(y, (x,), (Load(0),)))


def move(x: Tensor, y: Tensor) -> Launch:
    """Launch y = x for two row-major views of one shape. It does nothing if a run finds them at the same address."""
    return _move.launch(*coalesce([as_bits(x), as_bits(y)]))


@kernel
def _move(x: In, y: Out) -> None:
    for row, start, length in spans(y.shape, 2):
        for j in lanes(select(x.address() == y.address(), 0, length)):
            y[(*row, j + start)] = x[(*row, j + start)]


def fill(y: Tensor, value: float = 0) -> Launch:
    """Launch y = value."""
    return evaluate(Destination(as_bits(y), (), (Literal(value, as_bits(y).dtype),)))


def copy_through(x: Tensor, y: Destination) -> Launch:
    """Launch a copy of `x`, broadcast, through the formula of `y`."""
    if y.is_plain:
        return copy(x, y.y)
    terms = tuple(Load(len(y.operands)) if isinstance(term, Stored) else term for term in y.terms)
    return evaluate(Destination(y.y, (*y.operands, x.expanded(y.shape)), terms))
