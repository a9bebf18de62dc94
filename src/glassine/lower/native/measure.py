"""Sizes that depend on data: work them out natively, then carry on as if they had been symbolic all along."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Symbol
from glassine.dtypes import i64
from glassine.errors import GlassineError
from glassine.guards import Guard
from glassine.ir import Node, Value
from glassine.ir.sizes import Facts
from glassine.ir.typecheck import infer_outputs
from glassine.kernels.elementwise.generate import split_signs
from glassine.kernels.elementwise.maps import write_sizes
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer
from glassine.ops.common import elements

_PORTS = {
    ops.Reshape: (1,),
    ops.Expand: (1,),
    ops.ConstantOfShape: (0,),
    ops.Slice: (1, 2),
    ops.Split: (1,),
    ops.Pad: (1,),
    ops.Tile: (1,),
    ops.TopK: (1,),
    ops.Resize: (3,),
}
"""The inputs whose elements decide the sizes of each operator's results."""

_MOST_ELEMENTS = 64

_serial = itertools.count()

Unknowns = dict[Value, dict[int, tuple[Symbol, Symbol]]]
"""For each input, the elements that depend on data. A symbol is never negative, so each is the difference of two."""


def _unknowns(node: Node) -> Unknowns:
    def part() -> Symbol:
        return Symbol("?", f"measured{next(_serial):09}")

    unknowns: Unknowns = {}
    for port, value in enumerate(node.inputs):
        if port in _PORTS[node.op] and value is not None and value.rank <= 1:
            listed = elements(value.tensor) or []
            if None in listed and len(listed) <= _MOST_ELEMENTS:
                unknowns[value] = {i: (part(), part()) for i, size in enumerate(listed) if size is None}
    return unknowns


@contextmanager
def _supposing(node: Node, unknowns: Unknowns) -> Iterator[tuple[list[Any], tuple[Guard, ...]]]:
    """Give the unknown elements their symbols within this block, and yield the types and guards that follow."""
    types, symbols, guards = {value: value.type for value in unknowns}, node.symbols, node.guards
    try:
        for value, parts in unknowns.items():
            contents = np.array(elements(value.tensor), object)
            for index, (positive, negative) in parts.items():
                contents[index] = positive.dim - negative.dim
            value.type = value.tensor.with_contents(contents.reshape(value.shape))  # type: ignore[arg-type]
        yield infer_outputs(node, Facts()), node.guards
    finally:
        node.symbols, node.guards = symbols, guards
        for value, given in types.items():
            value.type = given


def _offer(node: Node, context: Context) -> Offer | str:
    """Offer what would win the node if its sizes were known, behind the steps that work them out."""
    if not node.symbols and not _unknowns(node):
        return "it has no size to measure"
    unknowns, others = _unknowns(node), [each for each in context.candidates[node.op] if each is not measured]
    try:
        with _supposing(node, unknowns):
            if node.symbols or not unknowns:
                return "the size of its result depends on data"
            choice = context.auction(node, others, lambda each: each.offer(node, context))
    except GlassineError:
        return "its sizes do not work out"
    if isinstance(choice, str):
        return choice
    inner, supposing = choice.offer, _supposing(node, unknowns)
    return replace(
        inner, emit=functools.partial(_measure_first, unknowns, inner), takes_epilogue=False, writes_gaps=False,
        view=inner.view and supposing(inner.view),
    )  # fmt: skip


def _measure_first(unknowns: Unknowns, inner: Offer, node: Node, builder: Builder) -> None:
    """Read the unknown elements; let the type rule check them and give the sizes; then run the node as usual."""
    wanted = node.symbols
    symbols = [symbol for parts in unknowns.values() for pair in parts.values() for symbol in pair]
    signed = builder.stash(i64, len(symbols))
    picks = tuple((builder.input(node.inputs.index(x)), index) for x, parts in unknowns.items() for index in parts)
    builder.launch(split_signs.launch(picks, signed, clamps=node.op is ops.Slice))
    builder.bind(symbols, signed, "data as sizes")
    with _supposing(node, unknowns) as (types, guards):
        builder.guard(guards)
        pairs = (pair for value, exact in zip(node.outputs, types) for pair in zip(value.shape, exact.shape))
        found = {symbol: size for dim, size in pairs if (symbol := dims.as_symbol(dim)) in wanted}
        sizes = builder.stash(i64, len(found))
        builder.launch(write_sizes.launch(sizes, tuple(found.values())))
        builder.bind(list(found), sizes, "sizes of the result")
        inner.emit(node, builder)


measured = Candidate("measure the sizes first", tuple(_PORTS), _offer)
