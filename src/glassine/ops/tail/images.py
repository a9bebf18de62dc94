"""Decode images, and resample them on grids."""

from __future__ import annotations

import io
import itertools
import math

import numpy as np

from glassine.dtypes import TensorType, u8
from glassine.errors import RunError, ShapeError, UnsupportedError
from glassine.ir import agree, fresh, op
from glassine.ir.sizes import require_at_most, require_equal
from glassine.ops.common import require_choice
from glassine.ops.nn.arrays import wide
from glassine.ops.tail._common import or_fresh, shape_of_rank

# The formats that ONNX names. Pillow knows more, and hands some of those to other programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@op(dtypes={"encoded": (u8,)})
def ImageDecoder(encoded: TensorType, *, pixel_format: str = "RGB") -> TensorType:
    """The pixels of an image file: [height, width, channels]."""
    require_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    return u8[fresh(), fresh(), 1 if pixel_format == "Grayscale" else 3]


@ImageDecoder.reference
def _(encoded: np.ndarray, *, pixel_format: str) -> np.ndarray:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("decoding images needs Pillow: pip install pillow") from error
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except OSError as error:
        raise RunError(f"its {encoded.size} bytes are not a whole image in one of {', '.join(_FORMATS)}") from error
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


@op
def AffineGrid(theta: TensorType, size: TensorType, *, align_corners: int = 0) -> TensorType:
    """For `GridSample`: where the affine maps `theta` send the pixels of images of `size`, (N, C, [D,] H, W)."""
    batch, rows, columns = shape_of_rank(theta, 3, "theta")
    axes = next((n for n in (rows, columns - 1, size.size - 2) if isinstance(n, int)), None)
    if axes is None:
        return theta.with_shape(None)
    if axes not in (2, 3):
        raise ShapeError(f"it makes grids of 2 or 3 axes, not {axes}")
    agree((axes, rows, columns - 1, size.size - 2), "the numbers of spatial axes in theta and the size")
    for extent in size.sizes or ():
        require_at_most(0, extent, "the size must not hold {}", extent)
    extents = size.sizes[2:] if size.sizes else (None,) * axes
    return theta.with_shape((batch, *map(or_fresh, extents), axes))


@AffineGrid.reference
def _(theta: np.ndarray, size: np.ndarray, *, align_corners: int) -> np.ndarray:
    ticks = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / max(n, 1)) for n in size[2:].tolist()]
    places = np.meshgrid(*ticks, indexing="ij")[::-1]
    points = np.stack([*places, np.ones_like(places[0])], -1)
    return np.einsum("...k,njk->n...j", points, theta.astype(np.float64))


@op
def GridSample(
    x: TensorType, grid: TensorType, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> TensorType:
    """Interpolate `x` at the points of `grid`, whose coordinates span [-1, 1] and come last axis first."""
    require_choice("mode", mode, ("linear", "nearest", "cubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.rank < 3:
        raise ShapeError(f"its input must have at least 3 axes, not {x.rank}")
    batch, *extents, coordinates = shape_of_rank(grid, x.rank, "the grid")
    require_equal(coordinates, x.rank - 2, "the grid's points have {} coordinates, but the input has {} spatial axes")
    return x.with_shape((agree((x.shape[0], batch), "the batch sizes"), x.shape[1], *extents))


def _taps(at: np.ndarray, mode: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the pixels that a sample at `at` reads along one axis, each with its weight."""
    if mode == "nearest":
        return [(np.rint(at), np.ones_like(at))]
    below = np.floor(at)
    t = at - below
    if mode == "linear":
        return [(below, 1 - t), (below + 1, t)]
    a = -0.75  # Keys' cubic kernel
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [a * (((d - 5) * d + 8) * d - 4) for d in (1 + t, 2 - t)]
    return [(below - 1, far[0]), (below, near[0]), (below + 1, near[1]), (below + 2, far[1])]


def _padded(pixel: np.ndarray, size: int, padding_mode: str, align_corners: int) -> np.ndarray:
    """Return the index that `pixel` stands for. Under zero padding, index `size` is the zero."""
    if padding_mode == "zeros":
        return np.where((pixel >= 0) & (pixel < size), pixel, size).astype(np.intp)
    if padding_mode == "reflection":
        period = max(2 * (size - 1) if align_corners else 2 * size, 1)
        pixel = pixel % period
        pixel = np.where(pixel < size, pixel, period - pixel - (not align_corners))
    return np.nan_to_num(pixel).clip(0, size - 1).astype(np.intp)


@GridSample.reference
def _(x: np.ndarray, grid: np.ndarray, *, align_corners: int, mode: str, padding_mode: str) -> np.ndarray:
    axes = []
    for size, place in zip(x.shape[2:], np.moveaxis(wide(grid), -1, 0)[::-1]):
        at = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
        at = at.clip(-(2.0**31), 2.0**31)  # an infinite coordinate is only far away
        axes.append([(_padded(pixel, size, padding_mode, align_corners), weight) for pixel, weight in _taps(at, mode)])
    source = np.pad(np.moveaxis(x if mode == "nearest" else wide(x), 1, -1), [(0, 0), *[(0, 1)] * len(axes), (0, 0)])
    images = np.arange(len(x)).reshape(-1, *[1] * len(axes))
    if mode == "nearest":
        return np.moveaxis(source[images, *(taps[0][0] for taps in axes)], -1, 1)
    corners = (zip(*corner) for corner in itertools.product(*axes))
    y = sum(source[images, *pixels] * np.expand_dims(math.prod(weights), -1) for pixels, weights in corners)
    return np.moveaxis(np.asarray(y), -1, 1)
