"""What the lowerings of convolutions share, whatever their arithmetic. Images are kept channels-last."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels.formula import Destination
from glassine.lower.builder import Builder, channels_last
from glassine.lower.table import operands
from glassine.ops.nn.window import Window, sliding_window


@dataclass(frozen=True)
class Convolution:
    """One convolution to be launched, and the views of its operands that the kernels want."""

    builder: Builder
    image: Value
    weights: Value
    groups: int
    window: Window

    @staticmethod
    def of(node: Node, builder: Builder) -> Convolution:
        """Describe a node whose first inputs are an image and weights."""
        image, weights = operands(node)[:2]
        window = sliding_window(image.shape[2:], weights.shape[2:], **node.attributes)
        window = replace(window, output=node.output.shape[2:])
        return Convolution(builder, image, weights, node.attributes["group"], window)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of the image as they lie in memory."""
        return channels_last(self.image.rank)

    @property
    def channels(self) -> Any:
        """The input channels of one group."""
        return self.weights.shape[1]

    @property
    def padded(self) -> tuple[bool, ...]:
        """For each axis, whether the window may reach outside the image."""
        margins = zip(self.window.begins, self.window.ends)
        return tuple(not dims.is_at_most(dims.maximum(begin, end), 0) for begin, end in margins)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matrix product whose rows are the pixels."""
        return self.groups == 1 and {*self.window.kernel, *self.window.strides} == {1} and not any(self.padded)

    def flops(self, y: Destination) -> Dim:
        """Return the arithmetic of the direct sum."""
        return 2 * y.y.size * dims.prod(self.weights.shape[1:])

    def destination(self) -> Destination:
        """Return the step's output as `[image, *space, channel]`."""
        return self.builder.destination(self.order).transposed(*self.order)

    def pixels(self) -> Tensor:
        """Return the image as `[image, *space, channel]` with its channels contiguous."""
        x = self.builder.peek(self.image)
        contiguous = x.strides[1] == 1 or x.shape[1] == 1
        x = self.builder.read(self.image) if contiguous else self.builder.ordered(self.image, self.order)
        return self.by_pixel(x)

    def by_pixel(self, image: Tensor) -> Tensor:
        """View the image as `[image, *space, channel]`, however it lies in memory."""
        x = image.transposed(*self.order)
        return replace(x, shape=(*x.shape[:-1], self.groups * self.channels))

    def cropped(self, pixels: Tensor) -> Tensor:
        """Return those of the pixels that a pointwise convolution reads."""
        for axis, (begin, size) in enumerate(zip(self.window.begins, self.window.output), 1):
            pixels = pixels.sliced(axis, -begin, size)
        return pixels

    def by_tap(self) -> Tensor:
        """Return depthwise weights as `[tap, channel]`."""
        taps_first = (*range(1, self.weights.rank), 0)
        w: Any = self.builder.ordered(self.weights, taps_first).transposed(*taps_first)
        return w.reshaped(dims.prod(self.window.kernel), self.groups)

    def by_group(self, x: Tensor) -> Tensor:
        """Split the last axis, and bring the groups to the front."""
        each = x.shape[-1] // self.groups
        return replace(x, shape=(self.groups, *x.shape[:-1], each), strides=(x.strides[-1] * each, *x.strides))

    def rows_by_group(self, y: Destination) -> Destination:
        """Return `y` as the product over `Patches` wants it."""
        return y.over([self.by_group(tensor) for tensor in coalesce(y.tensors, keep=1)])
