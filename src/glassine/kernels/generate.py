"""Tensors made from a few numbers."""

from __future__ import annotations

from glassine.dims import Dim
from glassine.dtypes import DType
from glassine.jit import Number, Tensor, kernel, lanes, number
from glassine.kernels.formula import Destination
from glassine.kernels.traversal import spans


def scalar(x: Tensor | Dim, dtype: DType) -> Number:
    """Return a size, or the one element of a tensor."""
    return number(x[(0,) * x.rank] if isinstance(x, Tensor) else x, dtype)


@kernel
def progression(start: Tensor | Dim, step: Tensor | Dim, y: Destination, dtype: DType) -> None:
    """y[i] = start + i · step."""
    for _, first, count in spans(y.shape, y.cycles + 4):
        origin, stride = scalar(start, dtype), scalar(step, dtype)
        for i in lanes(count):
            y[i + first] = origin + (i + first).indices.to(dtype) * stride
