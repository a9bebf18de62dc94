"""Matrix products and determinants."""

from __future__ import annotations

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType
from glassine.errors import ShapeError
from glassine.ir import Value, agree, broadcast, op
from glassine.ir.sizes import broadcast_to, common_dtype, require_equal
from glassine.ops.common import FLOATS, NUMBERS, require_least_rank, require_rank, widened
from glassine.ops.shapes import Transpose
from glassine.ops.spelling import in_float32, like, ranked


def matmul_shape(a: dims.Shape, b: dims.Shape) -> dims.Shape:
    """For a type rule: demand that tensors of these shapes can be multiplied, and return the product's shape."""
    if not a or not b:
        raise ShapeError("a scalar has no matrix product")
    require_equal(a[-1], b[-min(len(b), 2)], "the inner sizes differ ({} and {})")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@op(dtypes={"a": NUMBERS})
def MatMul(a: TensorType, b: TensorType) -> TensorType:
    """The matrix product, as in NumPy: leading axes broadcast, and a vector counts as a row or a column."""
    return TensorType(common_dtype((a, b)), matmul_shape(a.shape, b.shape))


MatMul.reference(widened(lambda a, b: a @ b))


@op(dtypes={"a": NUMBERS})
def Gemm(
    a: TensorType,
    b: TensorType,
    c: TensorType | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> TensorType:
    """alpha * a @ b + beta * c, for a matrix b. Either factor may have its last two axes swapped first."""
    require_rank(b, "the second factor", 2)
    left = (*a.shape[:-2], *a.shape[-2:][::-1]) if transA else a.shape
    shape = matmul_shape(left, b.shape[::-1] if transB else b.shape)
    if c is not None:
        broadcast_to(c.shape, shape, "the addend")
    return TensorType(common_dtype((a, b, c)), shape)


@Gemm.reference
@widened
def _(
    a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> np.ndarray:
    def scaled(x: np.ndarray, factor: float) -> np.ndarray:
        return x * (np.array(int(factor)).astype(x.dtype) if x.dtype.kind != "f" and factor % 1 == 0 else factor)

    product = scaled((a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b), alpha)
    return product if c is None or beta == 0 else product + scaled(c, beta)


@Gemm.decomposition
@ranked
@in_float32
def _(
    a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value | None:
    def swapped(x: Value) -> Value:
        return Transpose(x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2)) if x.rank > 1 else x

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else x * like(x, factor if x.dtype.is_float else int(factor))

    if a.dtype.is_integer and (alpha % 1 or beta % 1):
        return None
    product = scaled((swapped(a) if transA else a) @ (swapped(b) if transB else b), alpha)
    return product if c is None or beta == 0 else product + scaled(c, beta)


@op(dtypes={"x": FLOATS})
def Det(x: TensorType) -> TensorType:
    """The determinant of each square matrix in the last two axes."""
    require_least_rank(x, "its input", 2)
    agree(x.shape[-2:], "the numbers of rows and columns")
    return x.with_shape(x.shape[:-2])


Det.reference(widened(lambda x: np.linalg.det(x)))
