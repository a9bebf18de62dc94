"""Resize."""

from __future__ import annotations

from typing import Any

from glassine import dims, ops
from glassine.dims import Dim
from glassine.dtypes import DType, f64, i64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.movement.copy import as_bits, copy_through
from glassine.kernels.movement.resize import (
    Filter,
    FloatLine,
    Line,
    Taps,
    resample,
    resample_axis,
    tabulate,
    tabulate_nearest,
    tabulate_stretched,
)
from glassine.kernels.traversal import coalesce_around, memory_order
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, like_input
from glassine.lower.obstacles import data_dependent, not_computable, not_movable
from glassine.ops.nn.resize import PIXEL_CENTRES, ROUNDS_UP_ABOVE, axis_scales, picks_in_float32, stored_scales

_MOST_READS = 16
"""Axes are resampled together while an element of the result takes no more reads than this, and else in turn."""

_MOST_REACH = 32
_MOST_TERM = 1 << 28
"""Greater terms in a scale could overflow a coordinate."""


def _scales(node: Node) -> Any:
    x, _, scales, sizes = (value and value.tensor for value in (*node.inputs, None, None, None)[:4])
    assert x is not None
    return axis_scales(x, node.output.tensor, scales, sizes, **node.attributes)


def _filter(node: Node, p: Any, q: Any) -> Filter | None:
    attributes = node.attributes
    if attributes["mode"] == "nearest":
        return None
    cubic = float(attributes["cubic_coeff_a"]) if attributes["mode"] == "cubic" else None
    return Filter(cubic, p / q if attributes["antialias"] and 0 < p < q else 1.0, bool(attributes["exclude_outside"]))


def _is_stretched_far(node: Node, p: Dim, q: Dim) -> bool:
    """Say whether the antialiasing filter of an axis that grows by p / q has no small, fixed width."""
    is_small = isinstance(p, int) and isinstance(q, int) and q <= p * _MOST_REACH // 2
    return bool(node.attributes["antialias"]) and node.attributes["mode"] != "nearest" and not is_small


def _line(node: Node, size: Dim, output: Dim, p: Dim, q: Dim) -> Line:
    """Return where each position of an axis that grows by p / q comes from. For "nearest", rounding is built in."""
    rise, base, run = {
        "half_pixel": (2 * q, q - p, 2 * p),
        "half_pixel_symmetric": (2 * q, q - p + size * p - output * q, 2 * p),
        "pytorch_half_pixel": (2 * q, dims.if_zero(output - 1, 0, q - p), 2 * p),
        "align_corners": (2 * size - 2, 0, 2 * dims.maximum(output - 1, 1)),
        "asymmetric": (2 * q, 0, 2 * p),
        "tf_half_pixel_for_nn": (2 * q, dims.if_zero(p - q, 0, q), 2 * p),
    }[node.attributes["coordinate_transformation_mode"]]
    if node.attributes["mode"] == "nearest":
        shifts = {"round_prefer_floor": run // 2 - 1, "round_prefer_ceil": run // 2, "floor": 0, "ceil": run - 1}
        base += shifts[node.attributes["nearest_mode"]]
    return Line(rise, base, dims.maximum(run, 1))


def _growth(node: Node, stored: dict[int, float]) -> Dim:
    """Return a size that is zero if the `stored` scales are too close to 1 to change the shape. Resize then copies."""
    if not stored:
        return 1
    x, y = node.input(0), node.output
    if any(scale <= 0.5 or scale >= 2 for scale in stored.values()):
        return 1
    return sum((y.shape[axis] - x.shape[axis]) * (1 if scale > 1 else -1) for axis, scale in stored.items())


def _tabulate(node: Node, axis: int, taps: Taps, shape: Filter | None, p: Dim, q: Dim) -> Launch:
    """Return the launch that fills the tables of an axis that grows by p / q."""
    size, output, attributes = node.input(0).shape[axis], node.output.shape[axis], node.attributes
    scales = node.optional_input(2)
    stored = stored_scales(scales and scales.constant, node.output.rank, attributes["axes"])
    moves = _growth(node, stored)
    if not stored or not picks_in_float32(stored[axis], **attributes):
        line = _line(node, size, output, dims.if_zero(moves, 1, p), dims.if_zero(moves, 1, q))
        return tabulate.launch(taps, size, line, shape)
    transformation = attributes["coordinate_transformation_mode"]
    if transformation == "pytorch_half_pixel":
        moves = dims.if_zero(output - 1, 0, moves)  # a lone position reads the first element
    is_centred, threshold = transformation == "half_pixel_symmetric", ROUNDS_UP_ABOVE[attributes["nearest_mode"]]
    rounded = FloatLine(stored[axis], *PIXEL_CENTRES[transformation], is_centred, threshold)
    return tabulate_nearest.launch(taps, size, rounded, moves)


def _unusual(node: Node) -> str | None:
    if node.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return "it has no kernel for tf_crop_and_resize"
    if (scales := _scales(node)) is None:
        return "its scales depend on data"
    if any(isinstance(term, int) and term > _MOST_TERM for ratio in scales.values() for term in ratio):
        return "its scales are too fine"
    if node.attributes["mode"] == "nearest":
        return None
    if node.output.dtype.is_integer and node.output.dtype.bits == 64:
        return "it interpolates integers of 64 bits"
    return not_computable(node)


@candidate(
    "resampling", ops.Resize, unless=(not_movable, data_dependent, _unusual), takes_epilogue=True, writes=like_input,
    writes_gaps=True,
)  # fmt: skip
def resize(node: Node, builder: Builder) -> None:
    """Tabulate where each position of each axis reads, then resample."""
    x, scales = as_bits(builder.input(0)), _scales(node)
    order = memory_order(x)
    y = builder.destination().transposed(*order).viewed(as_bits)
    x, reads = x.transposed(*order), 1
    dtype, wide = x.dtype, x.dtype if x.dtype.is_float else f64
    tables: dict[int, Taps] = {}
    is_stretched = False
    for place, axis in enumerate(order):
        if axis not in scales:
            continue
        output, (p, q), stretches = y.shape[place], scales[axis], _is_stretched_far(node, *scales[axis])
        shape = _filter(node, 1, 1) if stretches else _filter(node, p, q)
        count = 1 if shape is None else 2 * shape.reach
        if tables and (reads * count > _MOST_READS or stretches or is_stretched):
            between = builder.temporary(wide, *y.shape[:place], *x.shape[place:])
            _resample(x, tables, Destination(between), wide, is_stretched, builder)
            x, tables, reads = between, {}, 1
        reads, is_stretched = reads * count, stretches
        height = 2 * dims.ceildiv(count // 2 * dims.maximum(p, q), dims.maximum(p, 1)) if stretches else count
        weights = builder.temporary(wide, height, output) if shape else None
        tables[place] = taps = Taps(builder.temporary(i64, height, output), weights)
        if shape and stretches:
            size = x.shape[place]
            builder.launch(tabulate_stretched.launch(taps, size, _line(node, size, output, p, q), shape, p, q))
        else:
            builder.launch(_tabulate(node, axis, taps, shape, p, q))
    if tables:
        _resample(x, tables, y, dtype, is_stretched, builder)
    else:
        builder.launch(copy_through(x, y))
    builder.describe(f"{node.attributes['mode']} resampling")


def _resample(
    x: Tensor, tables: dict[int, Taps], y: Destination, dtype: DType, is_stretched: bool, builder: Builder
) -> None:
    (x, *tensors), axes = coalesce_around([x, *y.tensors], tables)
    if is_stretched:
        ((axis, taps),) = tables.items()
        builder.launch(resample_axis.launch(x, axes.index(axis), taps, y.over(tensors), dtype))
    else:
        builder.launch(resample.launch(x, tuple(map(tables.get, axes)), y.over(tensors), dtype))
