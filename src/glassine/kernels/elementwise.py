"""Maps: a formula at every position of its output. A strided copy is the simplest of them."""

from __future__ import annotations

from dataclasses import replace

from glassine import dims
from glassine.dtypes import DType, u8, u16, u32, u64
from glassine.jit import Out, Tensor, at_most, kernel, lanes, number, parallel, target
from glassine.jit.launch import Launch
from glassine.jit.numbers import is_native
from glassine.jit.tensor import coalesce
from glassine.kernels.formula import Destination, Literal, Load
from glassine.kernels.transpose import FEW_CHANNELS, interleave, transpose

_SPAN = 2048
"""Long rows are cut into pieces of this many elements, for threads to share."""

LARGE = 4096
"""What to take a symbol for when comparing strides. A small guess would make a size such as `n // 128` vanish."""

_BITS = {1: u8, 2: u16, 4: u32, 8: u64}


def is_movable(dtype: DType) -> bool:
    """Say whether kernels can copy elements of `dtype`, though perhaps not compute with them."""
    return dtype.kind != "string" and dtype.itemsize in _BITS


def as_bits(x: Tensor) -> Tensor:
    """View `x` as a type that kernels know, for moving it."""
    return x if is_native(x.dtype) else replace(x, dtype=_BITS[x.dtype.itemsize])


def memory_order(x: Tensor) -> tuple[int, ...]:
    """Return the axes of `x` from the outermost in memory to the innermost. Those that do not step stay in place."""
    stepping = [axis for axis in range(x.rank) if x.shape[axis] != 1 and x.strides[axis] != 0]
    ranked = iter(sorted(stepping, key=lambda axis: -abs(dims.estimate(x.strides[axis], LARGE))))
    return tuple(next(ranked) if axis in stepping else axis for axis in range(x.rank))


@kernel
def elementwise(y: Destination) -> None:
    """Evaluate the formula of `y` everywhere."""
    *outer, width = y.shape
    whole = dims.is_at_most(width, 2 * _SPAN)
    cost = 4 + dims.minimum(width, _SPAN) * (y.cycles + len(y.tensors)) // target().lanes
    for *row, piece in parallel(*outer, 1, 1 if whole else dims.ceildiv(width, _SPAN), cost=cost):
        for j in lanes(width if whole else at_most(width - piece * _SPAN, _SPAN)):
            y[(*row[:-1], j + piece * _SPAN)] = None


@kernel
def write_sizes(y: Out, sizes: dims.Shape) -> None:
    """Store symbolic sizes as data."""
    for index, size in enumerate(sizes):
        y[index] = number(size)


def evaluate(y: Destination) -> Launch:
    """Launch a map in the order that `y` lies in memory."""
    return elementwise.launch(y.transposed(*memory_order(y.y)).coalesced())


def copy(x: Tensor, y: Tensor) -> Launch:
    """Launch y = x, broadcasting x."""
    order = memory_order(y)
    x, y = coalesce([as_bits(x).expanded(y.shape).transposed(*order), as_bits(y).transposed(*order)])
    last = x.rank - 1
    if 1 in x.strides[:last] and x.strides[last] not in (0, 1) and y.strides[last] == 1:
        inner = x.strides.index(1)
        if inner == last - 1 and x.shape[last] in range(FEW_CHANNELS + 1) and y.strides[inner] == x.shape[last]:
            return interleave.launch(x, y)
        if min(dims.estimate(x.shape[inner]), dims.estimate(x.shape[last])) >= 8:
            outer = [axis for axis in range(last) if axis != inner]
            return transpose.launch(x.transposed(*outer, last, inner), y.transposed(*outer, inner, last))
    return elementwise.launch(Destination(y, (x,), (Load(0),)))


def fill(y: Tensor, value: float = 0) -> Launch:
    """Launch y = value."""
    return evaluate(Destination(as_bits(y), (), (Literal(value, as_bits(y).dtype),)))
