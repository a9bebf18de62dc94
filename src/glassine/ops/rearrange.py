"""Rearrangements that can be spelled in the simpler ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, i64
from glassine.errors import RunError, ShapeError
from glassine.ir import Op, Value, agree, fresh, op
from glassine.ir.sizes import normalize_axes, require_at_most, require_equal
from glassine.ops.arithmetic import Less, Where
from glassine.ops.cast import Cast
from glassine.ops.common import INDICES, Axes, block, elements, require_choice, require_least_rank, require_rank, zero
from glassine.ops.gather import Gather, GatherElements
from glassine.ops.movement import Concat, Expand, Pad
from glassine.ops.shapes import Identity, Shape, Transpose, Unsqueeze
from glassine.ops.spelling import extents, positions, quotient, ranked, reshape, vector


def _sizes(t: TensorType, count: int, what: str) -> list[dims.Dim | None]:
    """Demand that `t` list `count` numbers, none negative, and return those that are known."""
    require_equal(t.size, count, f"it has {{}} {what}, but needs {{}}")
    listed = elements(t) or [None] * count
    for size in listed:
        if size is not None:
            require_at_most(0, size, f"one of its {what} is {{}}", size)
    return listed


@op(dtypes={"repeats": INDICES})
def Tile(x: TensorType, repeats: TensorType) -> TensorType:
    """x repeated as a whole along each axis."""
    counts = _sizes(repeats, x.rank, "repeat counts")
    return x.with_shape(tuple(fresh() if count is None else size * count for size, count in zip(x.shape, counts)))


Tile.reference(Tile.symbolic(lambda x, repeats: np.tile(x, tuple(map(int, repeats.flat)))))


@Tile.decomposition
@ranked
def _(x: Value, repeats: Value) -> Value | None:
    if (known := repeats.tensor.sizes) is None:
        return None
    counts = [n if isinstance(n, int) else Gather(Cast(repeats, to=i64), [axis]) for axis, n in enumerate(known)]
    repeated = [axis for axis, count in enumerate(known) if count != 1]
    if not repeated:
        return Identity(x)
    spread = Unsqueeze(x, [axis + earlier for earlier, axis in enumerate(repeated)])
    target = [size for axis, count in enumerate(counts) for size in ((count, 1) if axis in repeated else (1,))]
    return reshape(Expand(spread, vector(*target)), *(size * count for size, count in zip(extents(x), counts)))


def _to_space(shape: Sequence[Any], side: int, mode: str) -> tuple[Any, Axes, Any]:
    """Return DepthToSpace as a shape, a permutation of it and a final shape. The sizes may be of any kind."""
    n, c, h, w = shape
    c = quotient(c, side * side)
    split, perm = ((side, side, c), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((c, side, side), (0, 1, 4, 2, 5, 3))
    return (n, *split, h, w), perm, (n, c, h * side, w * side)


def _to_depth(shape: Sequence[Any], side: int, mode: str) -> tuple[Any, Axes, Any]:
    """Return SpaceToDepth in the same form."""
    n, c, h, w = shape
    h, w = quotient(h, side), quotient(w, side)
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return (n, c, h, side, w, side), perm, (n, c * side * side, h, w)


def _block_shuffle(name: str, doc: str, steps: Any, divided: dict[int, int]) -> Op:
    """Define an operator from its `steps`. That power of the block size must divide each axis in `divided`."""

    def rule(x: TensorType, *, blocksize: int, mode: str = "DCR") -> TensorType:
        require_choice("mode", mode, ("DCR", "CRD"))
        require_rank(x, "its input", 4)
        if blocksize < 1:
            raise ShapeError(f"its block size is {blocksize}")
        for axis, power in divided.items():
            size, unit = x.shape[axis], blocksize**power
            require_equal(size % unit, 0, f"axis {axis} has size {{}}, which is no multiple of {unit}", size)
        return x.with_shape(steps(x.shape, blocksize, mode)[-1])

    def reference(x: np.ndarray, *, blocksize: int, mode: str) -> np.ndarray:
        split, perm, joined = steps(x.shape, blocksize, mode)
        return x.reshape(split).transpose(perm).reshape(joined)

    def decomposition(x: Value, *, blocksize: int, mode: str) -> Value:
        split, perm, joined = steps(extents(x), blocksize, mode)
        return reshape(Transpose(reshape(x, *split), perm=perm), *joined)

    rule.__doc__ = doc
    defined = op(rule, name=name)
    defined.reference(reference)
    defined.decomposition(ranked(decomposition))
    return defined


DepthToSpace = _block_shuffle("DepthToSpace", "An image with channels moved into square blocks.", _to_space, {1: 2})
SpaceToDepth = _block_shuffle(
    "SpaceToDepth", "An image with square blocks moved into channels.", _to_depth, {2: 1, 3: 1}
)


@op(dtypes={"lengths": INDICES})
def ReverseSequence(x: TensorType, lengths: TensorType, *, batch_axis: int = 1, time_axis: int = 0) -> TensorType:
    """x with the first `lengths` steps of each batch entry reversed."""
    require_least_rank(x, "its input", 2)
    require_rank(lengths, "the list of lengths", 1)
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError(f"its batch and time axes must be 0 and 1, not {batch_axis} and {time_axis}")
    agree((x.shape[batch_axis], lengths.shape[0]), "the batch sizes")
    return x


@ReverseSequence.reference
def _(x: np.ndarray, lengths: np.ndarray, *, batch_axis: int, time_axis: int) -> np.ndarray:
    result = x.copy()
    for steps, length in zip(np.moveaxis(result, batch_axis, 0), lengths.tolist()):
        if not 0 <= length <= len(steps):
            raise RunError(f"length {length} is out of range for axis {time_axis}, which has size {len(steps)}")
        steps[:length] = steps[:length][::-1]
    return result


@ReverseSequence.decomposition
@ranked
def _(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    size = extents(x)[time_axis]
    steps = positions(x, size, x.rank - 1 - time_axis)
    lengths = Unsqueeze(Cast(lengths, to=i64), [axis for axis in range(x.rank) if axis != batch_axis])
    sources = Where(Less(steps, lengths), lengths - 1 - steps, steps)
    sources = Where(Less(lengths, 0), size, sources)  # a negative length must fail, as one too large does
    return GatherElements(x, Expand(sources, Shape(x)), axis=time_axis)


@op(dtypes={"shape": INDICES})
def CenterCropPad(x: TensorType, shape: TensorType, *, axes: Axes | None = None) -> TensorType:
    """x cropped or padded with zeros about its centre, so that `axes` have the sizes `shape`."""
    chosen = range(x.rank) if axes is None else normalize_axes(axes, x.rank)
    wanted = dict(enumerate(x.shape)) | dict(zip(chosen, _sizes(shape, len(chosen), "sizes")))
    return x.with_shape(tuple(fresh() if size is None else size for size in wanted.values()))


@CenterCropPad.reference
def _(x: np.ndarray, shape: np.ndarray, *, axes: Axes | None) -> np.ndarray:
    def middle(size: int, other: int) -> slice:
        start = max(size - other, 0) // 2
        return slice(start, start + other)

    sizes = list(x.shape)
    for axis, size in zip(range(x.ndim) if axes is None else axes, shape.ravel().tolist()):
        sizes[axis] = size
    result = np.full(sizes, zero(x.dtype))
    result[block(map(middle, sizes, x.shape))] = x[block(map(middle, x.shape, sizes))]
    return result


@CenterCropPad.decomposition
@ranked
def _(x: Value, shape: Value, *, axes: Axes | None) -> Value:
    chosen = list(range(x.rank) if axes is None else axes)
    growth = Cast(shape, to=i64) - Gather(Shape(x), chosen)
    before = growth / 2
    return Pad(x, Concat(before, growth - before, axis=0), None, None if axes is None else chosen)
