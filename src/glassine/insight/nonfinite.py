"""Follow NaNs and infinities through a run, to the node that made the first one that matters.

One matters if it reaches an output, or if an operator quietly turns it into a number, as Relu or ArgMax may. So these
are not findings: an infinity that the model spells out, a minus infinity that a softmax or an exponential absorbs, as
those of attention masks are, and anything that the model tests for or selects away.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from glassine.api.replay import owners_of
from glassine.dtypes import DType
from glassine.ir import Constant, Graph, Input, Node, Value

_SPELLING = {Constant.name, Input.name, "ConstantOfShape"}
_TESTING = {"Where", "IsNaN", "IsInf", "Equal", "Shape", "Size", "Slice", "Split", "Compress", "Trilu"}
_TESTING |= {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "If", "Loop", "Scan"}
_NORMALIZING = {"Softmax", "LogSoftmax"}


class _Severity(IntEnum):
    FINITE, MINUS_INFINITY, INFINITY, NAN = range(4)


@dataclass(frozen=True)
class Onset:
    """A value in which a NaN or an infinity first appeared."""

    number: int
    value: Value
    turn: int
    is_nan: bool
    had_finite_inputs: bool


class NonFiniteTracker:
    """Visits the nodes of a run in order, and keeps the `first` NaN or infinity that matters."""

    def __init__(self, graph: Graph) -> None:
        self.first: Onset | None = None
        self._graph, self._owners, self._numbers = graph, owners_of(graph), itertools.count()
        self._worst: dict[Value, _Severity] = {}
        self._causes: dict[Value, Onset | None] = {}
        self._leaving: dict[Graph, Onset] = {}

    def visit(self, node: Node, operands: Sequence[Any], results: Sequence[Any], turn: int) -> None:
        """Take note of one run of one node."""
        given = max((self._worst[value] for value in _read(node) if value is not None), default=_Severity.FINITE)
        made = list(map(_worst, results))
        cause = self._inherited(node)
        if cause and not any(made) and given >= _Severity.INFINITY and node.op.name not in _TESTING:
            self._blame(cause)
        if node.op.name in _NORMALIZING and given is _Severity.MINUS_INFINITY:
            cause = None  # a mask did its work; if it left a row empty, the NaN is this node's
        for value, worst in zip(node.outputs, made):
            onset = cause if worst else None
            if worst and not onset and _is_to_blame(node, operands, given, worst):
                onset = Onset(next(self._numbers), value, turn, worst is _Severity.NAN, given is _Severity.FINITE)
            self._worst[value], self._causes[value] = worst, onset
            if onset and value.exports and node.graph is self._graph:
                self._blame(onset)
            elif onset and value.exports and node.graph is not None:
                self._leaving.setdefault(node.graph, onset)

    def _inherited(self, node: Node) -> Onset | None:
        """Return the onset behind the worst of what `node` was given."""
        if node.op is Input and node.graph in self._owners:
            return self._leaving.get(node.graph) or self._behind(self._owners[node.graph].inputs)
        return next(filter(None, map(self._leaving.get, node.regions)), None) or self._behind(_read(node))

    def _behind(self, values: Iterable[Value | None]) -> Onset | None:
        known = [(value, cause) for value in values if value is not None and (cause := self._causes[value])]
        ranked = sorted(known, key=lambda pair: (self._worst[pair[0]] < _Severity.INFINITY, pair[1].number))
        return ranked[0][1] if ranked else None

    def _blame(self, onset: Onset) -> None:
        if self.first is None or onset.number < self.first.number:
            self.first = onset


def _read(node: Node) -> Sequence[Value | None]:
    """Return the inputs whose elements matter. CastLike and its kin take only a type or a shape from their last."""
    return node.inputs[:-1] if node.op.name.endswith("Like") else node.inputs


def _is_to_blame(node: Node, operands: Sequence[Any], given: _Severity, made: _Severity) -> bool:
    """Say whether a node that inherits no blame did more than pass on an infinity that the model spells out."""
    if node.op.name in _SPELLING or (node.regions and made is not _Severity.NAN):
        return False
    # A whole tensor with a plus infinity in it is no bound and no mask, but a damaged weight or input.
    is_damaged = any(_worst(x) is _Severity.INFINITY for x in operands if isinstance(x, np.ndarray) and x.size > 1)
    return made is _Severity.NAN or given is _Severity.FINITE or (is_damaged and node.op.name not in _TESTING)


def _worst(held: Any) -> _Severity:
    if isinstance(held, list):
        return max(map(_worst, held), default=_Severity.FINITE)
    if not isinstance(held, np.ndarray) or not DType.of(held.dtype).is_float or np.isfinite(held).all():
        return _Severity.FINITE
    if np.isnan(held).any():
        return _Severity.NAN
    return _Severity.INFINITY if (held == np.inf).any() else _Severity.MINUS_INFINITY
