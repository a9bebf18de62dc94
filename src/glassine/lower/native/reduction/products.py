"""Matrix products of f64 and of integers."""

from __future__ import annotations

from glassine import ops
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.kernels.reduction.products import plain_product
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate
from glassine.lower.native.matmul import as_matrices
from glassine.lower.obstacles import not_computable


def _has_a_format(node: Node) -> str | None:
    return "f32 has faster kernels" if node.output.dtype is f32 else None


@candidate("plain product", ops.MatMul, unless=(_has_a_format, not_computable), takes_epilogue=True, writes_gaps=True)
def product(node: Node, builder: Builder) -> None:
    """Multiply in register tiles, with the batch axes broadcast."""
    a, b, y = builder.input(0), builder.input(1), as_matrices(node, builder.destination())
    a, b = a.unsqueezed(0) if a.rank == 1 else a, b.unsqueezed(1) if b.rank == 1 else b
    a, b = (builder.expand(x, (*y.shape[:-2], *x.shape[-2:])) for x in (a, b))
    builder.launch(plain_product.launch(a, b, y), 2 * y.y.size * a.shape[-1])
