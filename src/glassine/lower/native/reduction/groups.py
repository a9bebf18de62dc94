"""Group and instance normalisation."""

from __future__ import annotations

from glassine import dims
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.tensor import split_axis
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.movement.copy import copy_through
from glassine.kernels.reduction.moments import PIECE, merge_moments, moments_of_pieces
from glassine.kernels.reduction.reduce import standardize
from glassine.kernels.traversal import Fibres
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, channels_last, like_input
from glassine.lower.operators import StandardizeGroups


@candidate("group normalisation", StandardizeGroups, takes_epilogue=True, writes=like_input)
def groups(node: Node, builder: Builder) -> None:
    """Standardise each group by itself if it lies in one piece, and else find the moments of all in one pass."""
    x, y = builder.input(0), builder.destination()
    count, epsilon = node.attributes["groups"], node.attributes["epsilon"]
    pixels = x.transposed(*channels_last(node)).reshaped(x.shape[0], dims.prod(x.shape[2:]), x.shape[1])
    if pixels is not None and x.strides[1] == 1 and x.shape[1] > 1:
        builder.launch(copy_through(x, _standardizing(y, pixels, count, epsilon, builder)), 7 * x.size)
        return
    fibres, (x, *tensors) = Fibres.arrange([_split(each, 1, count) for each in (x, *y.tensors)], range(2, x.rank + 1))
    builder.launch(standardize.launch(x, y.over(tensors), fibres, epsilon, True), 7 * x.size)


def _standardizing(y: Destination, x: Tensor, count: int, epsilon: float, builder: Builder) -> Destination:
    """Find the moments of `x[image, pixel, channel]`, and return the destination that first applies them."""
    images, pixels, channels = x.shape
    means, squares = (builder.temporary(f32, images, dims.ceildiv(pixels, PIECE), channels) for _ in range(2))
    centres, scales = (builder.temporary(f32, images, channels, *[1] * (y.y.rank - 2)) for _ in range(2))
    builder.launch(moments_of_pieces.launch(x, means, squares))
    means, squares, shape = _split(means, 2, count), _split(squares, 2, count), (images, count, channels // count)
    builder.launch(
        merge_moments.launch(means, squares, centres.viewed_as(*shape), scales.viewed_as(*shape), pixels, epsilon)
    )
    return y.after("Mul", scales).after("Sub", centres)


def _split(x: Tensor, axis: int, parts: int) -> Tensor:
    """View an axis as two, of which the first has so many `parts`."""
    return split_axis(x, axis, parts, x.shape[axis] // parts)
