"""Kernels that cut a oneDNN operation into tasks for our pool. Sizes alone decide the cuts, never the threads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.jit import Tensor, at_least, at_most, kernel, number, parallel
from glassine.lower.onednn.calls import execute
from glassine.ops.nn.window import Window


@dataclass(frozen=True)
class Operand:
    """An operand in the shape that oneDNN expects. It is dense, with stride 0 on broadcast axes."""

    role: str
    """As in `Operation.roles`, or "" for the operand of a post-op."""
    tensor: Tensor
    order: tuple[int, ...] = ()
    """That of a task's part of it, if not row-major."""

    @property
    def is_parameter(self) -> bool:
        """Whether every band needs the whole of it."""
        return self.role in ("weights", "bias")


def _execute(operands: tuple[Operand, ...], parts: list[Tensor], padding: tuple[Any, ...] = ()) -> None:
    for operand in operands:
        if operand.role == "dst":
            operand.tensor.mark_written()
    execute([_unexpanded(part) for part in parts], padding)


def _unexpanded(x: Tensor) -> Tensor:
    shape = (1 if isinstance(stride, int) and stride == 0 else size for size, stride in zip(x.shape, x.strides))
    return replace(x, shape=tuple(shape))


@kernel
def onednn_rows(operands: tuple[Operand, ...], batch: dims.Shape, rows: Dim, height: Dim, cost: Dim) -> None:
    """Run an operation whose rows are independent, on bands of them. Each operand is `[*batch, row, ...]`."""
    for _, *index, band in parallel(1, *batch, dims.ceildiv(rows, height), cost=cost):
        first = band * number(height)
        count = at_most(number(rows) - first, height)
        items = [operand.tensor[tuple(index)] for operand in operands]
        _execute(operands, [x if of.is_parameter else x.sliced(0, first, count) for x, of in zip(items, operands)])


@kernel
def onednn_convolution(operands: tuple[Operand, ...], images: Dim, window: Window, height: Dim, cost: Dim) -> None:
    """Convolve bands of output rows. Each reads the input rows that it needs, and is padded only where the image is."""
    rows, stride, begin = window.output[0], window.strides[0], window.begins[0]
    for image, band in parallel(images, dims.ceildiv(rows, height), cost=cost):
        first = band * number(height)
        count = at_most(number(rows) - first, height)
        start = first * stride - begin
        stop = start + (count - 1) * stride + window.extents[0]
        low, high = at_least(start, 0), at_most(stop, operands[0].tensor.shape[2])
        spans = [(low, high - low) if operand.role == "src" else (first, count) for operand in operands]
        parts = [
            operand.tensor if operand.is_parameter else operand.tensor.sliced(0, image, 1).sliced(2, *span)
            for operand, span in zip(operands, spans)
        ]
        _execute(operands, parts, (low - start, *window.begins[1:], stop - high, *window.ends[1:]))


@kernel
def onednn_images(operands: tuple[Operand, ...], images: Dim, window: Window, cost: Dim) -> None:
    """Run a windowed operation on each whole image."""
    for image in parallel(images, cost=cost):
        parts = [operand.tensor if operand.is_parameter else operand.tensor.sliced(0, image, 1) for operand in operands]
        _execute(operands, parts, (*window.begins, *window.ends))
