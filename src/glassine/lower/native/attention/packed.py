"""The operators for a batch whose real tokens are packed end to end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, boolean, i64
from glassine.ir import Node, op
from glassine.ir.op import INTERNAL
from glassine.ir.sizes import fresh
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.kernels.attention.spans import Packing, find_spans, index_spans
from glassine.kernels.movement.copy import copy
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate
from glassine.passes.attention import FusedAttention


@op(domain=INTERNAL, dtypes={"kept": (boolean,), "blind": (boolean,)})
def FindSpans(kept: TensorType, blind: TensorType) -> tuple[TensorType, TensorType, TensorType]:
    """Give the sample and position of each packed row, each sample's span, and the row of each position.

    `kernels/attention/spans.py` says what the spans are.
    """
    return TensorType(i64, (1, fresh(), 2)), TensorType(i64, (kept.shape[0], 3)), TensorType(i64, kept.shape)


@FindSpans.reference
def _(kept: np.ndarray, blind: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    places: list[tuple[int, int]] = []
    spans, rows = np.zeros((len(kept), 3), np.int64), np.zeros(kept.shape, np.int64)
    for sample, found in enumerate(map(np.flatnonzero, kept)):
        span = range(found[0], found[-1] + 1) if found.size else range(kept.shape[1])[:1]
        span = range(kept.shape[1]) if found.size and blind[sample, span].any() else span
        spans[sample] = span.start, len(span), len(places)
        rows[sample] = len(places) + np.clip(np.arange(kept.shape[1]) - span.start, 0, len(span) - 1)
        places += ((sample, position) for position in span)
    return np.array(places, np.int64).reshape(1, len(places), 2), spans, rows


@op(domain=INTERNAL)
def PackedAttention(
    q: TensorType, k: TensorType, v: TensorType, bias: TensorType, keep: TensorType | None = None,
    spans: TensorType | None = None, *, packed_queries: bool, scale: float, zero_dead_rows: bool, sharing: int = 1,
) -> TensorType:  # fmt: skip
    """FusedAttention within each span, over packed keys and values. The masks are those of the padded batch."""
    return q.with_shape((*q.shape[:-1], v.shape[-1]))


@PackedAttention.reference
def _(q: Any, k: Any, v: Any, bias: Any, keep: Any, spans: Any, *, packed_queries: bool, **attributes: Any) -> Any:
    sharing, y = attributes.pop("sharing"), np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
    k, v = (np.repeat(x, sharing, axis=-3) for x in (k, v))
    scores = (len(spans), *q.shape[1:-2], bias.shape[-1] if packed_queries else q.shape[-2], bias.shape[-1])
    for sample, (first, count, row) in enumerate(spans):
        rows, positions = slice(row, row + count), slice(first, first + count)
        at, queries = ((0, ..., rows, slice(None)), positions) if packed_queries else ((sample, ...), slice(None))
        masks = (
            None if x is None else np.broadcast_to(x, scores)[sample, ..., queries, positions] for x in (bias, keep)
        )
        (y[at],) = FusedAttention.kernels["cpu"](q[at], k[0, ..., rows], v[0, ..., rows, :], *masks, **attributes)
    return y


def emit_packed(attend: Callable[..., Launch], node: Node, builder: Builder) -> None:
    """Launch a kernel of attention on the spans."""
    settings, found, length = dict(node.attributes), builder.input(5), node.input(3).shape[-1]
    has_queries, sharing = settings.pop("packed_queries"), settings.pop("sharing")
    (samples, _), (_, *heads, rows, _), rank = found.shape, node.output.shape, node.output.rank

    def padded(x: Tensor) -> Tensor:
        return replace(x, shape=(samples, *x.shape[1:-2], length, x.shape[-1]), strides=(0, *x.strides[1:]))

    q, y = (padded(x) if has_queries else x for x in (builder.input(0), builder.output()))
    k, v = padded(builder.input(1).transposed(*range(rank - 2), rank - 1, rank - 2)), padded(builder.input(2))
    bias, keep = (node.optional_input(port) and builder.broadcast(port, (*y.shape[:-1], length)) for port in (3, 4))
    flops = 2 * dims.prod(heads) * rows * length * (q.shape[-1] + y.shape[-1])
    if sharing > 1:
        grouped = (samples, *heads[:-1], heads[-1] // sharing, sharing)
        q, y = (x.viewed_as(*grouped, *x.shape[-2:]) for x in (q, y))
        bias, keep = (x and x.viewed_as(*grouped, *x.shape[-2:]) for x in (bias, keep))
        k, v = k.unsqueezed(-3), v.unsqueezed(-3)
    k, v = (builder.expand(x, (*y.shape[:-2], *x.shape[-2:])) for x in (k, v))
    builder.launch(attend(q, k, v, bias, keep, y, packing=Packing(found, has_queries), **settings), flops)
    builder.note("without padding")


@candidate("index of real tokens", FindSpans)
def spans(node: Node, builder: Builder) -> None:
    """Count the rows that are kept, and then list them."""
    kept = builder.input(0)
    found, total = builder.stash(i64, kept.shape[0], 3), builder.stash(i64, 1)
    builder.launch(find_spans.launch(kept, builder.input(1), found, total))
    builder.bind(node.symbols, total, "spans of real tokens")
    builder.reread(found)
    builder.launch(index_spans.launch(found, builder.output(0).viewed_as(node.output.shape[1], 2), builder.output(2)))
    builder.launch(copy(found, builder.output(1)))
