"""Sampling images on grids, and windows that are located or put back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from glassine import dims, ops
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.formats import Float32
from glassine.kernels.perception.deformation import sample_windows
from glassine.kernels.perception.grids import Sampling, affine_grid, sample_grid
from glassine.kernels.perception.windows import add_windows, locate_maxima
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, channels_last, contiguous_channels, dense
from glassine.lower.layout import Operands
from glassine.lower.native.matmul import Weights, multiply
from glassine.lower.native.perception.obstacles import not_floats
from glassine.lower.obstacles import data_dependent, extra_outputs, is_empty, not_computable, not_f32
from glassine.lower.weights import is_constant
from glassine.ops.nn.window import sliding_window

_MANY_CHANNELS = 4
"""From this many channels on, reading them as one vector beats gathering a vector of points."""

_MOST_AXES = 3


def _across_channels(x: Tensor) -> bool:
    return x.strides[1] == 1 and dims.estimate(x.shape[1]) >= _MANY_CHANNELS


def _sampled_order(node: Node, operands: Operands) -> Order:
    return channels_last(node) if _across_channels(operands.input(0)) else range(node.output.rank)


def _sampling_reads(node: Node, operands: Operands) -> Mapping[int, Order]:
    """The grid must be dense, and the image must not run backwards, since a negative offset stands for padding."""
    runs_forwards = all(dims.is_at_most(0, stride) for stride in operands.input(0).strides[2:])
    return (dense(1) if runs_forwards else dense(0, 1))(node, operands)


def _many_axes(node: Node) -> str | None:
    return f"it has more than {_MOST_AXES} spatial axes" if node.output.rank - 2 > _MOST_AXES else None


@candidate(
    "grid sampling", ops.GridSample, unless=(not_floats(0, 1), _many_axes), reads=_sampling_reads, writes=_sampled_order
)
def _sample(node: Node, builder: Builder) -> None:
    x, grid, y, given = builder.input(0), builder.input(1), builder.output(), node.attributes
    points = dims.prod(y.shape[2:])
    grid, y = grid.viewed_as(grid.shape[0], points, x.rank - 2), y.viewed_as(*y.shape[:2], points)
    how = Sampling(given["mode"], given["padding_mode"], bool(given["align_corners"]))
    builder.launch(sample_grid.launch(x, grid, Destination(y), how, _across_channels(x)))


@candidate("affine grid", ops.AffineGrid, unless=(not_floats(0), data_dependent))
def _affine_grid(node: Node, builder: Builder) -> None:
    builder.launch(affine_grid.launch(builder.input(0), builder.output(), bool(node.attributes["align_corners"])))


def _no_indices(node: Node) -> str | None:
    return None if extra_outputs(node) else "its indices are not used"


@candidate(
    "max pooling with indices", ops.MaxPool, unless=(not_computable, _no_indices), reads=contiguous_channels,
    writes=channels_last,
)  # fmt: skip
def _locate_maxima(node: Node, builder: Builder) -> None:
    x, y, indices = builder.input(0), builder.output(0), builder.output(1)
    window = sliding_window(x.shape[2:], **node.attributes)
    geometry = window.kernel, window.strides, window.dilations, window.begins
    launch = locate_maxima.launch(x, y, indices, *geometry, bool(node.attributes["storage_order"]))
    builder.launch(launch, y.size * dims.prod(window.kernel))


def _unusual_blocks(node: Node) -> str | None:
    return "it adds booleans" if node.output.dtype.kind == "bool" else data_dependent(node)


@candidate("overlap and add", ops.Col2Im, unless=(not_computable, _unusual_blocks), reads=dense(0))
def _add_windows(node: Node, builder: Builder) -> None:
    y = builder.output()
    window = sliding_window(y.shape[2:], node.input(2).tensor.sizes, **node.attributes)
    x = builder.input(0).viewed_as(*y.shape[:2], *window.kernel, *window.output)
    builder.launch(add_windows.launch(x, y, window.strides, window.dilations, window.begins), x.size)


def _deformed_reads(node: Node, operands: Operands) -> Mapping[int, Order]:
    weights = {} if is_constant(node.input(1)) else {1: channels_last(node)}
    return {**contiguous_channels(node, operands), **weights}


def _unusual_filters(node: Node) -> str | None:
    if not node.input(1).tensor.is_static or is_empty(node.input(1)):
        return "its weights are empty or of no fixed shape"
    return "its image is empty" if is_empty(node.input(0)) else None


@candidate(
    "sampled windows, then GEMM", ops.DeformConv, unless=(not_f32, _many_axes, _unusual_filters), takes_epilogue=True,
    reads=_deformed_reads, writes=channels_last,
)  # fmt: skip
def _deform(node: Node, builder: Builder) -> None:
    x, w, order, groups = builder.input(0), node.input(1), channels_last(node), node.attributes["group"]
    window, y = sliding_window(x.shape[2:], w.shape[2:], **node.attributes), builder.destination().transposed(*order)
    (*places, filters), taps, depth = y.shape, math.prod(dims.fixed(w.shape[2:])), w.shape[1]
    if (bias := builder.optional_input(3)) is not None:
        y = y.after("Add", bias)
    columns = builder.temporary(x.dtype, groups, *places, taps, depth)
    geometry = window.kernel, window.strides, window.dilations, window.begins
    launch = sample_windows.launch(
        x, builder.input(2), builder.optional_input(4), columns, node.attributes["offset_group"], *geometry
    )
    builder.launch(launch)
    packed = Weights.filters(w, groups, taps, order).pack(Float32(), builder)
    for group in range(groups):
        rows = columns.viewed_as(groups, *places, taps * depth)[group]
        part = y.sliced(len(places), group * (filters // groups), filters // groups)
        multiply(rows, replace(packed, panels=packed.panels[group]), part, builder)


CANDIDATES = _deform, _sample, _affine_grid, _locate_maxima, _add_windows
