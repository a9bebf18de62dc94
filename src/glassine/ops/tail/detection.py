"""Boxes and regions of interest."""

from __future__ import annotations

import itertools
import math

import numpy as np

from glassine.dtypes import TensorType, i64
from glassine.errors import RunError, SchemaError
from glassine.ir import agree, fresh, op
from glassine.ir.sizes import require_equal
from glassine.ops.common import require_choice
from glassine.ops.nn.arrays import wide
from glassine.ops.tail._common import shape_of_rank


@op
def NonMaxSuppression(
    boxes: TensorType,
    scores: TensorType,
    max_output_boxes_per_class: TensorType | None = None,
    iou_threshold: TensorType | None = None,
    score_threshold: TensorType | None = None,
    *,
    center_point_box: int = 0,
) -> TensorType:
    """Rows of (image, class, box): best first, each box that overlaps no better one of its class too much."""
    images, count, numbers = shape_of_rank(boxes, 3, "the boxes")
    scored_images, _, scored = shape_of_rank(scores, 3, "the scores")
    require_equal(numbers, 4, "a box has {} numbers, not {}")
    agree((images, scored_images), "the batch sizes of boxes and scores")
    agree((count, scored), "the numbers of boxes and scores")
    return i64[fresh(), 3]


@NonMaxSuppression.reference
def _(
    boxes: np.ndarray,
    scores: np.ndarray,
    limit: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: int,
) -> np.ndarray:
    most, overlap = (0 if x is None or not x.size else x.item() for x in (limit, iou_threshold))
    floor = None if score_threshold is None or not score_threshold.size else score_threshold.item()
    a, b = boxes[..., :2], boxes[..., 2:]
    lows, highs = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas = (highs - lows).prod(-1)
    chosen: list[tuple[int, int, int]] = []
    for image, label in np.ndindex(scores.shape[:2]):
        score, low, high, area = scores[image, label], lows[image], highs[image], areas[image]
        waiting = np.arange(len(score)) if floor is None else np.flatnonzero(score > floor)
        waiting = waiting[np.argsort(-score[waiting], kind="stable")]
        end = len(chosen) + most
        while waiting.size and len(chosen) < end:
            best, rest = waiting[0], waiting[1:]
            chosen.append((image, label, best))
            shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(-1)
            waiting = rest[~(shared / (area[best] + area[rest] - shared) > overlap)]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _image(x: np.ndarray, index: float) -> np.ndarray:
    if not 0 <= index < len(x):
        raise RunError(f"a region lies in image {index:g}, but the batch has {len(x)}")
    return x[int(index)]


def _pooled(x: TensorType, rois: TensorType, numbers: int, height: int, width: int) -> TensorType:
    channels = shape_of_rank(x, 4, "the input")[1]
    count, given = shape_of_rank(rois, 2, "the regions")
    require_equal(given, numbers, "a region has {} numbers, not {}")
    if min(height, width) < 1:
        raise SchemaError(f"the output must be at least 1 by 1, not {height} by {width}")
    return x.with_shape((count, channels, height, width))


@op
def RoiAlign(
    x: TensorType,
    rois: TensorType,
    batch_indices: TensorType,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> TensorType:
    """Pool each region (x1, y1, x2, y2) to a fixed size, from bilinear samples on a regular grid in each cell."""
    require_choice("mode", mode, ("avg", "max"))
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    result = _pooled(x, rois, 4, output_height, output_width)
    agree((rois.shape[0], batch_indices.size), "the numbers of regions and batch indices")
    return result


def _cell_taps(start: float, extent: float, cells: int, ratio: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: for each cell, the pixels on either side of each of its samples, and their weights."""
    samples = ratio if ratio > 0 else max(math.ceil(extent / cells), 0)
    at = start + (np.arange(cells)[:, None] + (np.arange(samples) + 0.5) / samples) * (extent / cells)
    inside, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
    below = at.astype(np.intp)
    pixels = np.hstack([below, np.minimum(below + 1, size - 1)])
    return pixels, np.hstack([(1 - (at - below)) * inside, (at - below) * inside])


@RoiAlign.reference
def _(
    x: np.ndarray,
    rois: np.ndarray,
    batch_indices: np.ndarray,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> np.ndarray:
    x, centred = wide(x), coordinate_transformation_mode == "half_pixel"
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for out, corners, index in zip(y, wide(rois) * spatial_scale - 0.5 * centred, batch_indices.flat):
        width, height = np.maximum(corners[2:] - corners[:2], -np.inf if centred else 1)
        rows, row_weights = _cell_taps(corners[1], height, output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _cell_taps(corners[0], width, output_width, sampling_ratio, x.shape[3])
        weights = np.multiply.outer(row_weights, column_weights).astype(x.dtype)
        terms = _image(x, index)[:, rows[:, :, None, None], columns] * weights
        if terms.size:
            out[...] = terms.max((2, 4)) if mode == "max" else 4 * terms.mean((2, 4))
    return y


@op
def MaxRoiPool(
    x: TensorType, rois: TensorType, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0
) -> TensorType:
    """Pool each region (image, x1, y1, x2, y2) to a fixed size, by the greatest pixel of each cell."""
    height, width = pooled_shape
    return _pooled(x, rois, 5, height, width)


def _cell_spans(first: int, last: int, cells: int) -> list[slice]:
    edges = np.arange(cells + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(cells))
    return [slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0)) for a, b in itertools.pairwise(edges)]


@MaxRoiPool.reference
def _(x: np.ndarray, rois: np.ndarray, *, pooled_shape: tuple[int, ...], spatial_scale: float) -> np.ndarray:
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for out, roi in zip(y, wide(rois)):
        image, corners = _image(x, roi[0]), roi[1:] * spatial_scale
        left, top, right, bottom = map(int, corners + np.copysign(0.5, corners))
        for i, rows in enumerate(_cell_spans(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(_cell_spans(left, right, pooled_shape[1])):
                if (cell := image[:, rows, columns]).size:
                    out[:, i, j] = cell.max((1, 2))
    return y
