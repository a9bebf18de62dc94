"""Attention whose query heads come in groups, of which each shares one head of keys and values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.jit import Tensor
from glassine.jit.launch import Launch
from glassine.jit.tensor import split_axis
from glassine.kernels.attention.decoding import attend_few

_FEW_QUERIES = 3
"""Up to so many queries read the keys and values where they lie, which takes less time than to pack them."""


def by_group(x: Tensor, sharing: int) -> Tensor:
    """View `[..., head, row, column]` as `[..., group, head, row, column]`, with so many heads in a group."""
    if sharing == 1:
        return x.unsqueezed(-3)
    return split_axis(x, x.rank - 3, x.shape[-3] // sharing, sharing)


def launch_attention(
    in_blocks: Callable[..., Launch], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None,
    y: Tensor, sharing: int, **settings: Any,
) -> Iterator[Launch]:  # fmt: skip
    """Launch the kernel for few queries and the one `in_blocks`. In any run, one of them gets no queries."""
    queries = q.shape[-2]
    is_decoder = queries != k.shape[-2] and k.strides[-1] == v.strides[-1] == 1
    few = dims.if_zero(queries // (_FEW_QUERIES + 1), queries, 0) if is_decoder else 0
    many = dims.if_zero(queries // (_FEW_QUERIES + 1), 0, queries) if is_decoder else queries

    def first(x: Tensor, count: Dim, grouped: bool = True) -> Tensor:
        return (by_group(x, sharing) if grouped else x).sliced(-2, 0, count)

    if few != 0:
        masks = bias and first(bias, few), keep and first(keep, few)
        yield attend_few.launch(first(q, few), k, v, *masks, first(y, few), **settings)
    if many != 0 or few == 0:
        q, y = (first(x, many, sharing > 1) for x in (q, y))
        bias, keep = (x and first(x, many, sharing > 1) for x in (bias, keep))
        k, v = (x.unsqueezed(-3).expanded((*q.shape[:-2], *x.shape[-2:])) if sharing > 1 else x for x in (k, v))
        yield in_blocks(q, k, v, bias, keep, y, **settings)
