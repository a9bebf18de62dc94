"""Sliding windows: the one description of padding and striding that type rules, references and kernels share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.errors import SchemaError, UnsupportedError
from glassine.ir.sizes import require_at_most
from glassine.ops.common import require_choice
from glassine.ops.nn.checks import per_axis, require_count

Ints: TypeAlias = Sequence[int] | None

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes of a tensor. Each field has one entry for each such axis.

    At output position `o`, tap `k` reads input position `o*stride + k*dilation - begin`; outside the input is padding.
    With `ceil_mode` the last window may reach past `ends`. In a transposed window the roles swap: input position `i`
    adds to output position `i*stride + k*dilation - begin`, and a negative end lengthens the output.

    The kernel is symbolic only if it is the shape of weights whose own sizes are.
    """

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: Shape
    ends: Shape
    output: Shape

    @property
    def extents(self) -> Shape:
        """The distance from the first tap to the last, both included."""
        return _extents(self.kernel, self.dilations)


def sliding_window(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim] | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> Window:
    """Resolve a convolution's or a pool's attributes, all of which may be passed, over the spatial `sizes`.

    `kernel` is the spatial shape of the weights, if there are any.
    """
    kernel, steps, gaps, margins = _geometry(len(sizes), kernel, kernel_shape, strides, dilations, pads, auto_pad)
    axes = []
    for size, extent, stride, (begin, end) in zip(sizes, _extents(kernel, gaps), steps, margins):
        if auto_pad.startswith("SAME"):
            output = dims.ceildiv(size, stride)
            begin, end = _halves(dims.maximum((output - 1) * stride + extent - size, 0), auto_pad)
        elif ceil_mode:  # round up, but start no window in the padding at the end
            output = (size + begin + dims.minimum(end - extent + stride, 0) + stride - 1) // stride
        else:
            output = (size + begin + end - extent) // stride + 1
        axes.append((begin, end, output))
    return Window(kernel, steps, gaps, *zip(*axes))


def transposed_window(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim] | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
    **_: Any,
) -> Window:
    """Resolve a transposed convolution's attributes over its input's spatial `sizes`. `ends` has `output_padding`."""
    rank = len(sizes)
    kernel, steps, gaps, margins = _geometry(rank, kernel, kernel_shape, strides, dilations, pads, auto_pad)
    extras = per_axis(output_padding, "output_padding", rank, 0)
    if output_shape and len(output_shape) == rank + 2:  # some exporters include the batch and the channels
        output_shape = output_shape[2:]
    wanted = per_axis(output_shape, "output_shape", rank, 0)
    axes = []
    for axis, (size, extent, stride, (begin, end)) in enumerate(zip(sizes, _extents(kernel, gaps), steps, margins)):
        reach = (size - 1) * stride + extent
        if output_shape or auto_pad.startswith("SAME"):
            output = wanted[axis] if output_shape else size * stride
            begin = _halves(dims.maximum(reach + extras[axis] - output, 0), auto_pad)[0]
        else:
            output = reach + extras[axis] - begin - end
        axes.append((begin, reach - begin - output, output))
    return Window(kernel, steps, gaps, *zip(*axes))


def checked_output(window: Window) -> Shape:
    """For a type rule: demand that `window` fit its input, and return its output sizes."""
    for axis, (taps, size) in enumerate(zip(window.kernel, window.output), 2):
        require_at_most(1, taps, f"its kernel is empty on axis {axis}")
        require_at_most(0, size, f"its input is too small on axis {axis}: the output would have size {{}}", size)
    return window.output


def taps(x: np.ndarray, window: Window, fill: float | np.generic = 0) -> Iterator[np.ndarray]:
    """Yield, for each tap in row-major order, what it reads from the last axes of `x` at every output position."""
    margins = [(0, 0)] * (x.ndim - len(window.kernel)) + _margins(window, x.shape, window.output)
    padded = np.pad(x, margins, constant_values=fill) if any(map(any, margins)) else x
    return (padded[where] for where in _slices(window, window.output))


def spread(columns: np.ndarray, window: Window, counts: tuple[int, ...], sizes: tuple[Any, ...]) -> np.ndarray:
    """Undo `taps` by adding: from `[batch, channels, taps, *counts]` to `[batch, channels, *sizes]`."""
    margins = _margins(window, sizes, counts)
    padded = tuple(begin + size + end for size, (begin, end) in zip(sizes, margins))
    total = np.zeros(columns.shape[:2] + padded, columns.dtype)
    for tap, where in enumerate(_slices(window, counts)):
        total[where] += columns[:, :, tap]
    inside: list[Any] = [slice(begin, begin + size) for size, (begin, _) in zip(sizes, margins)]
    return total[(..., *inside)]


def _geometry(
    rank: int, kernel: Sequence[Dim] | None, shape: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> tuple[Shape, tuple[int, ...], tuple[int, ...], list[tuple[Dim, Dim]]]:
    """Check the attributes; return the kernel, the strides, the dilations and each axis's explicit padding."""
    require_choice("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    if shape:
        kernel = per_axis(shape, "kernel_shape", rank, 1)
    if not kernel or len(kernel) != rank:
        raise SchemaError(f"its kernel has {len(kernel or ())} axes, but its input has {rank} spatial ones")
    for taps in kernel:
        if isinstance(taps, int):
            require_count(taps, "each size of its kernel")
    margins = per_axis(pads if auto_pad in ("", "NOTSET") else None, "pads", 2 * rank, 0)
    steps, gaps = per_axis(strides, "strides", rank, 1), per_axis(dilations, "dilations", rank, 1)
    return tuple(kernel), steps, gaps, list(zip(margins[:rank], margins[rank:]))


def _extents(kernel: Shape, dilations: tuple[int, ...]) -> Shape:
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations))


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _margins(window: Any, shape: tuple[int, ...], counts: Any) -> list[tuple[int, int]]:
    """Return the padding that lets `counts` windows fit on each of the last axes of `shape`."""
    sizes = shape[-len(counts) :]
    axes = zip(sizes, counts, window.strides, window.extents, window.begins)
    margins = [(begin, max((count - 1) * step + extent - begin - n, 0)) for n, count, step, extent, begin in axes]
    padded = math.prod(n + sum(margin) for n, margin in zip(sizes, margins))
    # Attributes cost a file nothing, and must not buy unbounded work for a small input and a small output.
    if max(padded, math.prod(window.kernel)) > 2**20 + 256 * (math.prod(sizes) + math.prod(counts)):
        raise UnsupportedError(f"its kernel or its padding is out of all proportion to an image of {list(sizes)}")
    return margins


def _slices(window: Any, counts: Any) -> Iterator[tuple[Any, ...]]:
    """Yield, for each tap, the index of its `counts` positions in the padded tensor."""
    axes = zip(window.kernel, window.dilations, window.strides, counts)
    choices = [[slice(k * gap, k * gap + count * step, step) for k in range(taps)] for taps, gap, step, count in axes]
    return ((..., *where) for where in itertools.product(*choices))
