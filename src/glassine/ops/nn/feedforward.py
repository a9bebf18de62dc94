"""The gates and the mixture of experts of a transformer's feed-forward block."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import TensorType, i32, i64
from glassine.errors import RunError
from glassine.ir import Value, op
from glassine.ir.sizes import common_dtype
from glassine.ops.activations import Gelu, Sigmoid
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.nn.arrays import wide
from glassine.ops.nn.checks import require_numbers, require_shape
from glassine.ops.nn.spelling import cast, defines, times, widen


def _gated(gate: TensorType, x: TensorType) -> TensorType:
    require_shape(x, "its second input", *gate.shape)
    return gate.with_dtype(common_dtype((gate, x)))


@op(dtypes={"gate": FLOATS})
def GeGLU(gate: TensorType, x: TensorType, *, approximate: str = "none") -> TensorType:
    """Gelu(gate) * x, for tensors of one shape."""
    require_choice("approximate", approximate, ("none", "tanh"))
    return _gated(gate, x)


@defines(GeGLU)
def _(gate: Value, x: Value, *, approximate: str) -> Value:
    return cast(Gelu(widen(gate), approximate=approximate) * widen(x), x.dtype)


@op(dtypes={"gate": FLOATS})
def SwiGLU(gate: TensorType, x: TensorType, *, alpha: float = 1.0) -> TensorType:
    """gate * Sigmoid(alpha * gate) * x, for tensors of one shape."""
    require_numbers(alpha=alpha)
    return _gated(gate, x)


@defines(SwiGLU)
def _(gate: Value, x: Value, *, alpha: float) -> Value:
    gate = widen(gate)
    return cast(gate * Sigmoid(times(gate, alpha)) * widen(x), x.dtype)


@op(dtypes={"x": FLOATS, "indices": (i32, i64)})
def GroupedMatMul(
    x: TensorType, weights: TensorType, indices: TensorType, bias: TensorType | None = None, *, transB: int = 0
) -> TensorType:
    """y[m, i] = x[m] @ weights[indices[m, i]] + bias[indices[m, i]]."""
    require_rank(weights, "its weights", 3)
    require_rank(indices, "its indices", 2)
    depth, width = weights.shape[:0:-1] if transB else weights.shape[1:]
    require_shape(x, "its input", indices.shape[0], depth)
    require_shape(bias, "its bias", weights.shape[0], width)
    return TensorType(common_dtype((x, weights, bias)), (*indices.shape, width))


# No decomposition: one would either copy a matrix for each token or multiply each token by every matrix.
@GroupedMatMul.reference
def _(
    x: np.ndarray, weights: np.ndarray, indices: np.ndarray, bias: np.ndarray | None = None, *, transB: int
) -> np.ndarray:
    if ((indices < 0) | (indices >= len(weights))).any():
        raise RunError(f"its indices must lie from 0 to {len(weights) - 1}")
    x, weights = wide(x), weights.swapaxes(1, 2) if transB else weights
    y = np.empty((*indices.shape, weights.shape[2]), x.dtype)
    for group in np.unique(indices):
        rows, slots = np.nonzero(indices == group)
        y[rows, slots] = x[rows] @ wide(weights[group])
    return y if bias is None else y + wide(bias)[indices]
