"""Find where a model can tell how it was rounded. `docs/numbers.md` has the promise that rests on this.

A last-place error is invisible until it meets a *step*, such as Floor or a comparison, or a *pole*, such as a square
root or a divisor near zero. A product or a normalisation on the way hides it again: those round in no fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from glassine.dtypes import TensorType
from glassine.ir import Graph, Node, Origin, Value

PRODUCTS = frozenset(
    (
        "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "DeformConv", "RNN", "GRU", "LSTM", "Attention",
        "FusedAttention", "MultiHeadAttention", "GroupQueryAttention", "FusedMatMul", "FusedConv", "MatMulNBits",
    )
)  # fmt: skip
"""The names of the operators that sum products."""

_NORMALIZATIONS = frozenset(
    (
        "LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization",
        "SimplifiedLayerNormalization", "StandardizeGroups",
    )
)  # fmt: skip
_STEPS = frozenset(
    (
        "Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink", "Range", "OneHot", "Binarizer",
        "TreeEnsemble", "TreeEnsembleRegressor",
    )
)  # fmt: skip
"""Steps whose results are floats. Any operator that makes integers or booleans of floats is a step too."""
_BLIND = frozenset(("Shape", "Size", "IsNaN", "IsInf"))
_POLES = frozenset(("Sqrt", "Log", "Reciprocal", "Acos", "Asin", "Acosh", "Atanh"))

_LONGEST_SEARCH = 2000
"""After so many values with no product among them, a step is assumed. That keeps the passes linear."""

_GRID_BITS = 12

_readers: ContextVar[set[Node] | None] = ContextVar("readers", default=None)


@contextmanager
def noting_readers() -> Iterator[set[Node]]:
    """Collect what `sensitive_reader` finds in this block. A rule that declined for one may apply once it is gone."""
    found: set[Node] = set()
    token = _readers.set(found)
    try:
        yield found
    finally:
        _readers.reset(token)


def sensitive_reader(value: Value, *, poles: bool = True) -> Node | None:
    """Return a step, or with `poles` also a pole, that a rounding error in `value` can reach."""
    reader = _search(value, poles, {})
    if reader is not None and (noted := _readers.get()) is not None:
        noted.add(reader)
    return reader


def _search(value: Value, poles: bool, known: Mapping[Value, Node | None]) -> Node | None:
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current in known:
            if known[current] is not None:
                return known[current]
            continue
        for user, port in current.uses:
            if _is_step(user) or (poles and _is_pole(user, port)) or len(seen) > _LONGEST_SEARCH:
                return user
        owner = current.graph.owner if current.exports and current.graph is not None else None
        if owner is not None and owner.graph is None:
            return owner  # a rule built it and declined, so the region's true readers are unknown
        for carrier in _carriers(current, owner):
            if carrier not in seen and _may_be_float(carrier):
                seen.add(carrier)
                pending.append(carrier)
    return None


def sensitive_origins(graph: Graph) -> dict[Origin, str]:
    """Return the nodes of the user's model whose rounding matters, each with the step or pole that it reaches."""
    known: dict[Value, Node | None] = {}
    found: dict[Origin, str] = {}
    for node in reversed(list(graph.walk())):
        for value in filter(_may_be_float, node.outputs if node.inputs else ()):
            known[value] = _search(value, True, known)
            if known[value] is not None:
                found |= dict.fromkeys(node.origins, str(known[value]))
    return found


def are_whole(filters: np.ndarray) -> bool:
    """Say whether sums over `filters[output, ...]` can be exact in any order, so that a model may rely on it.

    That is so if one output's weights are whole numbers, or if all weights are small multiples of one power of two.
    """
    if not filters.size:
        return False
    firsts = filters.T[(0,) * (filters.ndim - 1)]
    candidates = filters[firsts == np.rint(firsts)]
    rows = candidates.reshape(len(candidates), filters[0].size)
    if ((rows == np.rint(rows)).all(1) & rows.any(1)).any():
        return True
    return _are_on_a_grid(firsts) and _are_on_a_grid(filters[0]) and _are_on_a_grid(filters)


def _are_on_a_grid(weights: np.ndarray) -> bool:
    steps = np.ldexp(weights, _GRID_BITS - np.frexp(np.abs(weights).max())[1])
    return bool((steps == np.rint(steps)).all())


def _may_be_float(value: Value) -> bool:
    return not isinstance(value.type, TensorType) or value.dtype.is_float


def _hides_rounding(node: Node) -> bool:
    """A quantiser counts: its steps are part of an approximation, on which no model can rely."""
    name = node.op.name
    return name in _BLIND or name in _NORMALIZATIONS or name.endswith("QuantizeLinear")


def _carriers(value: Value, owner: Node | None) -> Iterator[Value]:
    """Yield the values into which an error in `value` passes. If it leaves a region, `owner` holds that."""
    for user, port in value.uses:
        is_bias = port == 2 and user.op.name in ("Conv", "ConvTranspose", "Gemm")
        if is_bias or not (user.op.name in PRODUCTS or _hides_rounding(user)):
            yield from user.outputs
        for region in user.regions:
            place = port - len(user.inputs)
            yield from [region.inputs[place]] if -place <= region.captures else _own_inputs(region)
    if owner is not None and value.graph is not None:
        yield from (*owner.outputs, *_own_inputs(value.graph))


def _own_inputs(region: Graph) -> list[Value]:
    return region.inputs[: len(region.inputs) - region.captures]


def _is_step(node: Node) -> bool:
    if node.regions or _hides_rounding(node) or node.op.name in PRODUCTS:
        return False
    return node.op.name in _STEPS or any(value.is_used and not _may_be_float(value) for value in node.outputs)


def _is_pole(node: Node, port: int) -> bool:
    if node.op.name == "Pow":
        exponent = node.input(1).constant
        is_polynomial = exponent is not None and bool(((exponent >= 0) & (exponent % 1 == 0)).all())
        has_pole = port == 0 and not is_polynomial
    else:
        has_pole = node.op.name in _POLES or (node.op.name == "Div" and port == 1)
    return has_pole and not _is_safely_positive(node.input(port))


def _is_safely_positive(value: Value) -> bool:
    """Say whether `value` is a positive constant plus something in which nothing cancels, as a variance plus ε is."""
    node = value.producer
    if node.op.name == "Sqrt":
        return _is_safely_positive(node.input(0))
    if node.op.name != "Add":
        return False
    terms = node.input(0), node.input(1)
    return any(a.constant is not None and bool((a.constant > 0).all()) and _is_size(b) for a, b in (terms, terms[::-1]))


def _is_size(value: Value) -> bool:
    """Say whether `value` is an exponential, or a sum or mean of squares."""
    node = value.producer
    if node.op.name not in ("ReduceMean", "ReduceSum"):
        return node.op.name in ("Exp", "ReduceSumSquare")
    square = node.input(0).producer
    if square.op.name == "Pow":
        return square.input(1).constant is not None and bool((square.input(1).array == 2).all())
    return square.op.name == "Mul" and square.input(0) is square.input(1)
