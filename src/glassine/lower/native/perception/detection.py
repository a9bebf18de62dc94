"""Boxes and regions of interest."""

from __future__ import annotations

from collections.abc import Mapping

from glassine import dims, ops
from glassine.dtypes import i32, i64
from glassine.ir import Node
from glassine.kernels.perception.regions import align, pool_regions
from glassine.kernels.perception.suppression import add_counts, list_boxes, suppress
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, channels_last, contiguous_channels, dense
from glassine.lower.layout import Operands
from glassine.lower.native.perception.obstacles import not_floats


def _listed_settings(node: Node) -> str | None:
    settings = filter(None, map(node.optional_input, (2, 3, 4)))
    return "a limit or a threshold is a list" if any(dims.bounds(x.tensor.size)[0] > 1 for x in settings) else None


@candidate("greedy suppression", ops.NonMaxSuppression, unless=(not_floats(0, 1), _listed_settings), reads=dense(1))
def _suppress(node: Node, builder: Builder) -> None:
    boxes, scores = builder.input(0), builder.input(1)
    limit, iou, floor = map(builder.optional_input, (2, 3, 4))
    images, classes, room = scores.shape
    if (given := node.optional_input(2)) is not None and given.constant is not None and given.constant.size:
        room = dims.minimum(room, min(max(int(given.constant.item()), 0), dims.MAX_SIZE))
    dtype = i32 if dims.is_at_most(scores.shape[2], 2**31 - 1) else i64
    chosen, counts = builder.stash(dtype, images, classes, room), builder.stash(i64, images, classes)
    total, centred = builder.stash(i64, 1), bool(node.attributes["center_point_box"])
    builder.launch(suppress.launch(boxes, scores, limit, iou, floor, chosen, counts, centred))
    builder.launch(add_counts.launch(counts, total))
    builder.bind(node.symbols, total, "greedy suppression")
    builder.reread(chosen, counts)
    builder.launch(list_boxes.launch(chosen, counts, builder.output()))
    builder.describe("list of boxes")


def _align_reads(node: Node, operands: Operands) -> Mapping[int, Order]:
    return {**contiguous_channels(node, operands), **dense(2)(node, operands)}


@candidate(
    "bilinear pooling", ops.RoiAlign, unless=(not_floats(0, 1),), takes_epilogue=True, reads=_align_reads,
    writes=channels_last,
)  # fmt: skip
def _align(node: Node, builder: Builder) -> None:
    (x, rois, images), order, given = map(builder.input, range(3)), channels_last(node), node.attributes
    launch = align.launch(
        x.transposed(*order), rois, images.viewed_as(images.size), builder.destination().transposed(*order),
        float(given["spatial_scale"]), max(given["sampling_ratio"], 0),
        given["coordinate_transformation_mode"] == "half_pixel", given["mode"] == "max",
    )  # fmt: skip
    builder.launch(launch)


@candidate(
    "max pooling of regions", ops.MaxRoiPool, unless=(not_floats(0, 1),), takes_epilogue=True,
    reads=contiguous_channels, writes=channels_last,
)  # fmt: skip
def _pool(node: Node, builder: Builder) -> None:
    order, scale = channels_last(node), float(node.attributes["spatial_scale"])
    x, y = builder.input(0).transposed(*order), builder.destination().transposed(*order)
    builder.launch(pool_regions.launch(x, builder.input(1), y, scale))


CANDIDATES = _suppress, _align, _pool
