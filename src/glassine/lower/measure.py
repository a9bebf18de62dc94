"""Sizes that depend on data: work them out natively, then carry on as if they had been symbolic all along."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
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
from glassine.jit import Tensor
from glassine.kernels.elementwise import write_sizes
from glassine.kernels.generate import split_signs
from glassine.lower.builder import Builder
from glassine.lower.table import Lowering, choose, lowering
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


def bind(symbols: Sequence[Symbol], sizes: Tensor, builder: Builder) -> None:
    """End the step, after which `symbols` have the values that it leaves in the stashed vector `sizes`."""
    for index, symbol in enumerate(symbols):
        builder.draft.binds[symbol] = replace(sizes, shape=(), strides=(), offset=index)
    builder.next_step()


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


def _unmeasurable(node: Node) -> str | None:
    if unknowns := _unknowns(node):
        try:
            with _supposing(node, unknowns):
                if not node.symbols:
                    how = choose(node, "jit")
                    return how if isinstance(how, str) else None
        except GlassineError:
            return "its sizes do not work out"
    return "the size of its result depends on data" if node.symbols else "it has no size to measure"


@lowering(*_PORTS, unless=(_unmeasurable,))
def _measure_first(node: Node, builder: Builder) -> None:
    """Read the unknown elements; let the type rule check them and give the sizes; then lower the node as usual."""
    unknowns, wanted = _unknowns(node), node.symbols
    symbols = [symbol for parts in unknowns.values() for pair in parts.values() for symbol in pair]
    halves = builder.stash(i64, len(symbols))
    picks = tuple((builder.read(value), index) for value, parts in unknowns.items() for index in parts)
    builder.launch(split_signs.launch(picks, halves, clamps=node.op is ops.Slice), "data as sizes")
    bind(symbols, halves, builder)
    with _supposing(node, unknowns) as (types, guards):
        builder.guards += guards
        pairs = (pair for value, exact in zip(node.outputs, types) for pair in zip(value.shape, exact.shape))
        found = {symbol: size for dim, size in pairs if (symbol := dims.as_symbol(dim)) in wanted}
        sizes = builder.stash(i64, len(found))
        builder.launch(write_sizes.launch(sizes, tuple(found.values())), "sizes of the result")
        bind(list(found), sizes, builder)
        how = choose(node, "jit")
        assert isinstance(how, Lowering)
        how.emit(node, builder)
