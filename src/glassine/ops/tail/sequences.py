"""Sequences, which are lists at run time, and optionals, which are a value or `None`."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import DType, OptionalType, SequenceType, TensorType, Type, boolean, f32, i64
from glassine.errors import RunError, SchemaError, ShapeError
from glassine.ir import Graph, fresh, infer_region, op, run_region
from glassine.ir.sizes import common_dtype, normalize_axis, require_at_most, require_equal
from glassine.ops.tail._common import scalar, scalar_size


def _element(sequence: Type) -> TensorType:
    if not isinstance(sequence, SequenceType) or not isinstance(sequence.element, TensorType):
        raise ShapeError(f"it takes a sequence of tensors, not {sequence}")
    return sequence.element


def _sequence_of(*tensors: TensorType) -> SequenceType:
    """Return the type of a sequence whose elements have any of these types."""
    shapes = {tensor.known_shape for tensor in tensors}
    return SequenceType(TensorType(common_dtype(tensors), shapes.pop() if len(shapes) == 1 else None))


def _place(position: np.ndarray, length: int, last: int) -> int:
    index = int(position.item())
    if not -length <= index <= last:
        raise RunError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@op
def SequenceEmpty(*, dtype: DType | None = None) -> SequenceType:
    """A sequence with no elements."""
    return SequenceType(TensorType(dtype or f32, None))


@SequenceEmpty.reference
def _(**_: Any) -> list[np.ndarray]:
    return []


@op(inputs=(1, None))
def SequenceConstruct(*tensors: TensorType) -> SequenceType:
    """The sequence of `tensors`."""
    return _sequence_of(*tensors)


@SequenceConstruct.reference
def _(*tensors: np.ndarray) -> list[np.ndarray]:
    return list(tensors)


@op
def SequenceInsert(sequence: SequenceType, tensor: TensorType, position: TensorType | None = None) -> SequenceType:
    """`sequence` with `tensor` at `position`, by default the end."""
    return _sequence_of(_element(sequence), tensor)


@SequenceInsert.reference
def _(sequence: list[np.ndarray], tensor: np.ndarray, position: np.ndarray | None = None) -> list[np.ndarray]:
    index = len(sequence) if position is None else _place(position, len(sequence), len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@op
def SequenceErase(sequence: SequenceType, position: TensorType | None = None) -> SequenceType:
    """`sequence` without the element at `position`, by default the last."""
    return SequenceType(_element(sequence))


@SequenceErase.reference
def _(sequence: list[np.ndarray], position: np.ndarray | None = None) -> list[np.ndarray]:
    index = _place(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@op
def SequenceAt(sequence: SequenceType, position: TensorType) -> TensorType:
    """The element at `position`."""
    scalar(position, "the position")
    return _element(sequence)


@SequenceAt.reference
def _(sequence: list[np.ndarray], position: np.ndarray) -> np.ndarray:
    return sequence[_place(position, len(sequence), len(sequence) - 1)]


@op
def SequenceLength(sequence: SequenceType) -> TensorType:
    """The number of elements."""
    _element(sequence)
    return i64[()]


@SequenceLength.reference
def _(sequence: list[np.ndarray]) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@op
def SplitToSequence(
    x: TensorType, split: TensorType | None = None, *, axis: int = 0, keepdims: int = 1
) -> SequenceType:
    """Cut `x` along `axis`: into single slices, into pieces of one length, or into pieces of the listed lengths.

    A length of 1 gives single slices, so `keepdims` applies. PyTorch exports `unbind` that way, for ONNX Runtime.
    """
    uneven = SequenceType(x.with_shape(None))
    if x.known_shape is None:
        return uneven
    axis = normalize_axis(axis, x.rank)
    before, total, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if split is None or (split.known_shape == () and split.sizes == (1,)):
        return SequenceType(x.with_shape((*before, *[1] * bool(keepdims), *after)))
    if split.known_shape is None or split.sizes is None:
        return uneven
    if split.rank == 0:
        length = scalar_size(split, "the length of a piece", least=1)
        even = length is not None and total % length == 0 and (bool(keepdims) or dims.is_at_most(2, length))
    else:
        for size in split.sizes:
            require_at_most(0, size, "a piece cannot have length {}", size)
        require_equal(sum(split.sizes), total, "the pieces add up to {}, but the axis has size {}")
        even = len(set(split.sizes)) == 1
    return SequenceType(x.with_shape((*before, split.sizes[0], *after))) if even else uneven


@SplitToSequence.reference
def _(x: np.ndarray, split: np.ndarray | None = None, *, axis: int, keepdims: int) -> list[np.ndarray]:
    if split is not None and split.ndim:
        ends = np.cumsum(split).tolist()
        spans = list(zip([0, *ends], ends))
    else:
        length = 1 if split is None else int(split)
        spans = [(start, start + length) for start in range(0, x.shape[axis], length)]
    pieces = [x[(*[slice(None)] * (axis % x.ndim), slice(*span))] for span in spans]
    are_slices = split is None or (split.ndim == 0 and split == 1)
    return [piece.squeeze(axis) for piece in pieces] if are_slices and not keepdims else pieces


@op
def ConcatFromSequence(sequence: SequenceType, *, axis: int, new_axis: int = 0) -> TensorType:
    """Join the elements along `axis`, or stack them on a new one."""
    element = _element(sequence)
    if element.known_shape is None:
        return element
    axis = normalize_axis(axis, element.rank + bool(new_axis))
    return element.with_shape((*element.shape[:axis], fresh(), *element.shape[axis + (not new_axis) :]))


@ConcatFromSequence.reference
def _(sequence: list[np.ndarray], *, axis: int, new_axis: int) -> np.ndarray:
    if not sequence:
        raise RunError("the sequence is empty, so the result has no shape")
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@op
def SequenceMap(sequence: SequenceType, *others: Type, body: Graph, outputs: int = 1) -> tuple[SequenceType, ...]:
    """Run `body` on each element. Other sequences are walked in step; tensors are passed whole each time."""
    own = len(others) - body.captures
    walked = [given.element if isinstance(given, SequenceType) else given for given in others[:own]]
    results = infer_region(body, [_element(sequence), *walked, *others[own:]])
    varying = {found for node in body.walk() for found in node.symbols}
    has_assumptions = any(guard.assumed for node in body.walk() for guard in node.guards)

    def collected(result: Type | None) -> SequenceType:
        if not isinstance(result, TensorType):
            raise ShapeError(f"its body must give tensors, not {result or 'values of unknown type'}")
        shared = not has_assumptions and varying.isdisjoint(dims.symbols_of(*(result.known_shape or ())))
        return SequenceType(result.with_shape(result.known_shape if shared else None))

    return tuple(map(collected, results))


@SequenceMap.reference
def _(*inputs: Any, body: Graph, outputs: int) -> tuple[list[np.ndarray], ...]:
    own, length = len(inputs) - body.captures, len(inputs[0])
    columns = [given if isinstance(given, list) else [given] * length for given in inputs[:own]]
    if any(len(column) != length for column in columns):
        raise RunError(f"SequenceMap is given sequences of different lengths: {[len(column) for column in columns]}")
    rows = [run_region(body, [*row, *inputs[own:]]) for row in zip(*columns)]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))


@op
def Optional(x: Type | None = None, *, type: Type | None = None) -> OptionalType:
    """An optional that holds `x`, or an empty one of `type`."""
    element = x or type
    if element is None:
        raise SchemaError('it needs an input or the attribute "type"')
    return OptionalType(element.with_contents(None) if isinstance(element, TensorType) else element)


@Optional.reference
def _(x: object = None, **_: Any) -> object:
    return x


@op
def OptionalHasElement(x: Type | None = None) -> TensorType:
    """Whether `x` holds a value. What is not an optional always does."""
    return boolean[()]


@OptionalHasElement.reference
def _(x: object = None) -> np.ndarray:
    return np.array(x is not None)


@op
def OptionalGetElement(x: Type) -> Type:
    """The value that `x` holds."""
    return x.element if isinstance(x, OptionalType) else x


@OptionalGetElement.reference
def _(x: Any) -> Any:
    if x is None:
        raise RunError("the optional is empty")
    return x
