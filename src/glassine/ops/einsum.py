"""Einstein summation, and its spelling as matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import TensorType
from glassine.errors import ShapeError
from glassine.ir import Value, agree, broadcast, op
from glassine.ir.sizes import common_dtype
from glassine.ops.common import NUMBERS, widened
from glassine.ops.gather import Gather
from glassine.ops.reduce import ReduceSum
from glassine.ops.shapes import Identity, Squeeze, Transpose
from glassine.ops.spelling import extents, in_float32, positions, ranked, reshape

Labels = list[int]
"""A label for each axis: a letter's code or, for the axes of an ellipsis, a negative number counted from their end."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand and of the result."""

    def labels(term: str, ellipsis: int) -> Labels:
        if not (match := _TERM.fullmatch(term)):
            raise ShapeError(f'"{term}" in the equation "{equation}" is not letters with at most one ellipsis')
        return [*map(ord, match[1]), *range(-ellipsis if match[2] else 0, 0), *map(ord, match[3])]

    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise ShapeError(f'the equation "{equation}" has {len(terms)} operands, but there are {len(ranks)} inputs')
    operands = [labels(term, rank - len(labels(term, 0))) for term, rank in zip(terms, ranks)]
    for term, operand, rank in zip(terms, operands, ranks):
        if len(operand) != rank:
            raise ShapeError(f'"{term}" in the equation "{equation}" does not fit an input of rank {rank}')
    uses = Counter(label for operand in operands for label in operand)
    if not arrow:
        return operands, sorted(label for label, count in uses.items() if label < 0 or count == 1)
    result = labels(right, sum(label < 0 for label in uses))
    if len(set(result)) < len(result) or not uses.keys() >= set(result):
        raise ShapeError(f'the result of "{equation}" repeats a letter, or has one that no operand has')
    return operands, result


@op(inputs=(1, None), dtypes={"operands": NUMBERS})
def Einsum(*operands: TensorType, equation: str) -> TensorType:
    """The sums of products that `equation` describes, as in NumPy."""
    terms, result = _parse(equation, [operand.rank for operand in operands])
    found: dict[int, list[Dim]] = {}
    for term, operand in zip(terms, operands):
        for label in dict.fromkeys(term):
            repeated = [size for other, size in zip(term, operand.shape) if other == label]
            found.setdefault(label, []).append(agree(repeated, "the sizes of a diagonal"))
    sizes = {
        label: broadcast(*([size] for size in column))[0]
        if label < 0
        else agree([size for size in column if size != 1] or [1], f'the sizes of "{chr(label)}"')
        for label, column in found.items()
    }
    return TensorType(common_dtype(operands), tuple(sizes[label] for label in result))


@Einsum.reference
@widened
def _(*operands: np.ndarray, equation: str) -> np.ndarray:
    terms, result = _parse(equation, [operand.ndim for operand in operands])
    numbers = {label: number for number, label in enumerate(dict.fromkeys(label for term in terms for label in term))}
    pairs = [part for x, term in zip(operands, terms) for part in (x, [numbers[label] for label in term])]
    total = np.einsum(*pairs, [numbers[label] for label in result], optimize=operands[0].dtype.kind == "f")
    return np.asarray(total, operands[0].dtype)


class _Factor(NamedTuple):
    """A value with a label for each axis."""

    value: Value
    labels: Labels

    def arranged(self, labels: Labels) -> Value:
        """Return the value with its axes in the order `labels`."""
        perm = [self.labels.index(label) for label in labels]
        return self.value if labels == self.labels else Transpose(self.value, perm=perm)

    def without(self, dropped: Labels, remove: Any, **attributes: int) -> _Factor:
        """Return what is left when the operator `remove` takes the axes `dropped` away."""
        if not dropped:
            return self
        value = remove(self.value, [self.labels.index(label) for label in dropped], **attributes)
        return _Factor(value, [label for label in self.labels if label not in dropped])

    def summed(self, needed: Labels) -> _Factor:
        """Return the sum over every axis that is not `needed`."""
        return self.without([label for label in self.labels if label not in needed], ReduceSum, keepdims=0)

    def diagonal(self) -> _Factor:
        """Return the elements whose indices agree wherever a label repeats."""
        label = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if label is None:
            return self
        pair = [axis for axis, other in enumerate(self.labels) if other == label][:2]
        rest = [axis for axis in range(len(self.labels)) if axis not in pair]
        *sizes, n, _ = extents(moved := Transpose(self.value, perm=rest + pair))
        picked = Gather(reshape(moved, *sizes, n * n), positions(moved, n) * (n + 1), axis=-1)
        return _Factor(picked, [*(self.labels[axis] for axis in rest), label]).diagonal()


def _contract(a: _Factor, b: _Factor, needed: Labels) -> _Factor:
    """Multiply two factors, summing over the labels that are not `needed`."""
    a, b = a.summed(needed + b.labels), b.summed(needed + a.labels)
    # The axes of an ellipsis may broadcast, which they can only do as batch axes.
    batch = [label for label in a.labels if label in b.labels and (label in needed or label < 0)]
    inner = [label for label in a.labels if label in b.labels and label not in batch]
    rows, columns = ([label for label in x.labels if label not in batch + inner] for x in (a, b))
    left, right = a.arranged(batch + rows + inner), b.arranged(batch + inner + columns)
    if len(inner) == len(columns) == 1 and (len(rows) == 1 or not batch):
        return _Factor(left @ right, batch + rows + columns)
    first, lefts, rights = len(batch), extents(left), extents(right)
    heights, widths = lefts[first : first + len(rows)], rights[first + len(inner) :]
    depth = math.prod(lefts[first + len(rows) :])
    left = reshape(left, *lefts[:first], math.prod(heights), depth)
    product = left @ reshape(right, *rights[:first], depth, math.prod(widths))
    return _Factor(reshape(product, *extents(product)[:first], *heights, *widths), batch + rows + columns)


@Einsum.decomposition
@ranked
@in_float32
def _(*operands: Value, equation: str) -> Value:
    terms, result = _parse(equation, [operand.rank for operand in operands])
    factors = [_Factor(operand, term).diagonal() for operand, term in zip(operands, terms)]
    wide = {label for x in factors for label, size in zip(x.labels, x.value.shape) if size != 1}
    product, *others = (
        x.without([label for label, size in zip(x.labels, x.value.shape) if size == 1 and label in wide], Squeeze)
        for x in factors
    )
    while others:
        factor = others.pop(0)
        product = _contract(product, factor, result + [label for later in others for label in later.labels])
    total = product.summed(result).arranged(result)
    return Identity(total) if total is operands[0] else total
