"""Split a fused formula into the post-ops that a primitive applies and the rest, which one of our maps does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from glassine.dtypes import f32
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Call, Destination, Literal, Load, Stored, Term
from glassine.onednn.problems import Function

MOST_POST_OPS = 8

RELU = Function("eltwise_elu", -0.0)
"""oneDNN's own Relu turns NaN into 0. An Elu of no height is the same function, and keeps NaN."""

_UNARY: dict[str, Callable[..., Function | None]] = {
    "Relu": lambda: RELU,
    "LeakyRelu": lambda alpha: Function("eltwise_relu", alpha) if alpha else None,
    "Sigmoid": lambda: Function("eltwise_logistic"),
    "Tanh": lambda: Function("eltwise_tanh"),
    # With AVX-512, its exact Gelu makes NaN of infinity.
    "Gelu": lambda approximate: Function("eltwise_gelu_tanh") if approximate == "tanh" else None,
}
_WITH_LITERAL: dict[str, Callable[[float], Function]] = {
    "Add": lambda number: Function("eltwise_linear", 1.0, number),
    "Mul": lambda number: Function("eltwise_linear", number, -0.0),  # adding -0 changes nothing, not even a -0
}
_BINARY = {"Add": Function("binary_add"), "Mul": Function("binary_mul")}


@dataclass(frozen=True)
class Link:
    """One function of a chain, each of which takes the result of the one before."""

    term: int
    function: Function
    operand: Tensor | None = None


def primitive_for(name: str, attributes: Mapping[str, Any]) -> Function | None:
    """Return oneDNN's form of an elementwise operator, if it has one that gives our results."""
    return _BINARY.get(name) or _UNARY[name](**attributes)


def chain(y: Destination, start: int) -> list[Link]:
    """Return the longest chain from term `start` that oneDNN can apply, and of which the rest needs only the end."""
    links = list(_links(y, start))[:MOST_POST_OPS]
    while links:
        hidden = {start, *(link.term for link in links[:-1])}
        later = y.terms[links[-1].term + 1 :]
        if all(hidden.isdisjoint(term.arguments) for term in later if isinstance(term, Call)):
            break
        links.pop()
    return links


def _links(y: Destination, latest: int) -> Iterator[Link]:
    for index, term in enumerate(y.terms):
        if not isinstance(term, Call):
            continue
        if term.arguments.count(latest) != 1:
            return
        if term.function == "Sigmoid":  # as a post-op it may run in plain C++, which turns NaN into 0
            return
        match [y.terms[other] for other in term.arguments if other is not None and other != latest]:
            case [] if term.function in _UNARY and (function := _UNARY[term.function](**dict(term.attributes))):
                yield Link(index, function)
            case [Literal(number)] if term.function in _WITH_LITERAL:
                yield Link(index, _WITH_LITERAL[term.function](number))
            case [Load(operand)] if term.function in _BINARY and _is_usual(y.operands[operand]):
                yield Link(index, _BINARY[term.function], y.operands[operand])
            case _:
                return
        latest = index


def remainder(y: Destination, links: list[Link], result: Tensor) -> Destination:
    """Return the map that finishes the formula of `y`, given the `result` of its head and of `links`."""
    done = [y.terms.index(Stored()), *(link.term for link in links)]
    replaced: dict[int, Term] = dict.fromkeys(done, Load(len(y.operands)))  # only the last is used
    terms = tuple(replaced.get(index, term) for index, term in enumerate(y.terms))
    return Destination(y.y, (*y.operands, result), terms)


def _is_compact(x: Tensor) -> bool:
    """Say whether `x` is a broadcast of a row-major f32 tensor."""
    shape = tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides))
    return x.dtype is f32 and replace(x, shape=shape).is_dense


def is_per_column(x: Tensor) -> bool:
    """Say whether `x` varies along no axis but its last."""
    return _is_compact(x) and all(size == 1 or stride == 0 for size, stride in zip(x.shape[:-1], x.strides))


def _is_usual(x: Tensor) -> bool:
    """Say whether oneDNN's fast code takes `x` in a post-op. With other broadcasts it falls back to plain loops."""
    return (x.dtype is f32 and x.is_dense) or is_per_column(x)
