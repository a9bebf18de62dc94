"""One convolution, and the views of its operands that the kernels want."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import u8
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.movement.copy import copy, fill
from glassine.kernels.movement.transpose import interleave_bytes
from glassine.lower.builder import Builder
from glassine.lower.candidate import channels_last
from glassine.lower.native.matmul import with_slack
from glassine.ops.nn.window import Window, sliding_window

_TYPICAL_SIZE = 256
_TYPICAL_SAMPLES = 8192
"""Of a signal that the model shortens step by step, such as a recording. One that it cuts into frames at once may be
a short piece of a stream."""
_MOST_PLANES = 4
_FAR_APART, _SAMPLES = 4, 32


def unusual_weights(node: Node) -> str | None:
    """An obstacle: the weights are empty, or their shape is symbolic."""
    if not node.input(1).tensor.is_static:
        return "the shape of its weights is not fixed"
    return "its weights are empty" if 0 in node.input(1).shape else None


@dataclass(frozen=True)
class Convolution:
    """A convolution of the first input of `node`: the node's own, or one that it is made of.

    An image of bytes is padded with the node's third input, and any other with zeros.
    """

    node: Node
    weights: Value
    groups: int
    window: Window
    destination: Callable[[Builder], Destination]
    """Gives the output as `[image, *space, channel]`, with any bias in its formula."""

    @staticmethod
    def of(node: Node) -> Convolution:
        """Describe a Conv or a ByteConv."""
        image, weights = node.input(0), node.input(1)
        window = sliding_window(image.shape[2:], weights.shape[2:], **node.attributes)

        def destination(builder: Builder) -> Destination:
            y = builder.destination().transposed(*channels_last(node))
            return y.after("Add", builder.input(2)) if image.dtype is not u8 and node.optional_input(2) else y

        return Convolution(
            node, weights, node.attributes["group"], replace(window, output=node.output.shape[2:]), destination
        )

    @property
    def image(self) -> Value:
        """The input."""
        return self.node.input(0)

    @property
    def filters(self) -> int:
        """The output channels."""
        return dims.fixed(self.weights.shape)[0]

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return dims.fixed(self.weights.shape)[1]

    @property
    def taps(self) -> tuple[int, ...]:
        """The size of the window on each axis."""
        return dims.fixed(self.window.kernel)

    @property
    def padded(self) -> tuple[bool, ...]:
        """For each axis, whether the window may reach outside the image."""
        margins = zip(self.window.begins, self.window.ends)
        return tuple(not dims.is_at_most(dims.maximum(begin, end), 0) for begin, end in margins)

    def typical(self, places: Dim) -> int:
        """Return how many there are in a typical run, of `places` in each image."""
        size = _TYPICAL_SIZE
        if len(self.taps) == 1 and dims.estimate(self.image.shape[2], size) in range(3, size // 2):
            size = _TYPICAL_SAMPLES
        return dims.estimate(self.image.shape[0], 1) * dims.estimate(places, size)

    @property
    def real_share(self) -> float:
        """The part of a typical run's taps that is left once those are skipped which are padding for a whole tile."""
        share, window = 1.0, self.window
        for axis, taps in enumerate(self.taps):
            sizes = self.image.shape[axis + 2], window.output[axis], window.begins[axis]
            size, outputs, begin = (dims.estimate(each, _TYPICAL_SIZE) for each in sizes)
            if window.dilations[axis] >= _FAR_APART or window.output[axis] == 1:
                starts = np.linspace(0, max(outputs - 1, 0), _SAMPLES)[:, np.newaxis] * window.strides[axis] - begin
                reads = starts + np.arange(taps) * window.dilations[axis]
                share *= np.mean((reads >= 0) & (reads < size))
        return float(share)

    def flops(self, y: Destination) -> Dim:
        """Return the arithmetic of the direct sum."""
        return 2 * y.y.size * self.channels * math.prod(self.taps)

    def pixels(self, builder: Builder) -> Tensor:
        """Return the image as `[image, *space, channel]`."""
        x = builder.input(0).transposed(*channels_last(self.node))
        return replace(x, shape=(*x.shape[:-1], self.groups * self.channels))

    def by_group(self, x: Tensor) -> Tensor:
        """Split the last axis, and bring the groups to the front."""
        each = x.shape[-1] // self.groups
        return replace(x, shape=(self.groups, *x.shape[:-1], each), strides=(x.strides[-1] * each, *x.strides))

    @property
    def fixed_padding(self) -> np.ndarray | None:
        """The element that the image is padded with, if it is known."""
        return self.node.input(2).constant if self.image.dtype is u8 else np.zeros((), self.image.dtype.numpy)

    def margin(self, count: int, builder: Builder) -> Tensor:
        """Return a row of so many elements of padding."""
        if (element := self.fixed_padding) is not None:
            return builder.constant(np.full(count, element, self.image.dtype.numpy))
        row = builder.temporary(self.image.dtype, count)
        builder.launch(copy(builder.input(2), row))
        return row

    def with_margins(self, axes: Sequence[int], builder: Builder) -> tuple[Tensor, Shape]:
        """Return a dense copy of the pixels, padded on these spatial axes, and where windows begin in it."""
        x, window = self.pixels(builder), self.window
        before, after = (
            [dims.maximum(size, 0) if axis in axes else 0 for axis, size in enumerate(side)]
            for side in (window.begins, window.ends)
        )
        sizes = [sum(parts) for parts in zip(before, x.shape[1:], after)]
        whole = inner = with_slack(builder, x.dtype, x.shape[0], *sizes, x.shape[-1])
        margins = []
        for axis, (start, size, end) in enumerate(zip(before, x.shape[1:], after), 1):
            margins += [inner.sliced(axis, at, count) for at, count in ((0, start), (start + size, end)) if count != 0]
            inner = inner.sliced(axis, start, size)
        for margin in margins:
            builder.launch(copy(builder.input(2), margin) if x.dtype is u8 else fill(margin))
        is_planar = x.dtype is u8 and x.strides[-2] == 1 and x.shape[-1] in range(2, _MOST_PLANES + 1)
        builder.launch(interleave_bytes.launch(x, inner) if is_planar else copy(x, inner))
        return whole, tuple(begin - size for begin, size in zip(window.begins, before))
