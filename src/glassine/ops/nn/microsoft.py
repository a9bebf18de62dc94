"""The fused layers that ONNX Runtime's optimiser writes into files, each defined by standard operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine.dtypes import f32, i32, i64
from glassine.errors import SchemaError
from glassine.ir import Value
from glassine.ir.sizes import normalize_axis
from glassine.ops.activations import (
    Clip,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Relu,
    Selu,
    Sigmoid,
    Softplus,
    Softsign,
    ThresholdedRelu,
)
from glassine.ops.arithmetic import Equal
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.gather import Gather
from glassine.ops.linalg import Gemm
from glassine.ops.nn.checks import first
from glassine.ops.nn.convolution import Conv
from glassine.ops.nn.normalization import EPSILON, LayerNormalization, RMSNormalization
from glassine.ops.nn.spelling import cast, constant, expand, layer, plus, size, times, widen
from glassine.ops.nn.window import Ints
from glassine.ops.reduce import ReduceMean, ReduceSum
from glassine.ops.shapes import Transpose
from glassine.ops.spelling import extents, positions
from glassine.ops.unary import Reciprocal, Sqrt, Tanh

MICROSOFT = "com.microsoft"

SKIP_EPSILON = float(np.float32(1e-12))

_ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Relu": Relu,
    "Tanh": Tanh,
    "Sigmoid": Sigmoid,
    "HardSwish": lambda x, *_: HardSwish(x),
    "LeakyRelu": lambda x, alpha: LeakyRelu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: HardSigmoid(x, alpha=alpha, beta=beta),
    "Clip": Clip,
}

_GEMM_ACTIVATIONS: dict[str, Any] = {
    op.name: op
    for op in (Elu, HardSigmoid, HardSwish, LeakyRelu, Relu, Selu, Sigmoid, Softplus, Softsign, Tanh, ThresholdedRelu)
} | {
    "": lambda x: x,
    "ScaledTanh": lambda x, alpha, beta: Tanh(x * beta) * alpha,
    "ParametricSoftplus": lambda x, alpha, beta: Softplus(x * beta) * alpha,
}
"""These take their parameters by name."""


@layer(name="Gelu", domain=MICROSOFT, dtypes={"x": FLOATS})
def MicrosoftGelu(x: Value) -> Value:
    """The exact Gelu."""
    return Gelu(x)


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def BiasGelu(x: Value, bias: Value) -> Value:
    """The exact Gelu of `x + bias`."""
    return cast(Gelu(plus(widen(x), bias)), x.dtype)


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    """The tanh approximation of the Gelu of `x + bias`."""
    return cast(Gelu(plus(widen(x), bias), approximate="tanh"), x.dtype)


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    """x * Sigmoid(alpha * x)."""
    y = widen(x)
    return cast(y * Sigmoid(times(y, alpha)), x.dtype)


@layer(domain=MICROSOFT, dtypes={"a": FLOATS})
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """alpha * a @ b, after moving a factor's first axis behind its batch axes, and swapping its last two, as asked."""
    return times(_arranged(a, transBatchA, transA) @ _arranged(b, transBatchB, transB), alpha)


@layer(domain=MICROSOFT, dtypes={"a": FLOATS})
def FusedGemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """activation(Gemm(a, b, c))."""
    require_choice("activation", activation, _GEMM_ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _GEMM_ACTIVATIONS[activation](y, **{name: float(x) for name, x in given.items() if x is not None})


def _arranged(x: Value, rows_first: int, transposed: int) -> Value:
    if x.rank < 2 or not (rows_first or transposed):
        return x
    *batch, rows, columns = (*range(1, x.rank - 1), 0, x.rank - 1) if rows_first else range(x.rank)
    return Transpose(x, perm=(*batch, columns, rows) if transposed else (*batch, rows, columns))


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def FusedConv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """activation(Conv(x, w, bias) + residual)."""
    require_choice("activation", activation, _ACTIVATIONS)
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = plus(Conv(x, w, bias, group=group, kernel_shape=kernel_shape, **geometry), residual)
    return _ACTIVATIONS[activation](y, *map(float, activation_params))


@layer(dtypes={"x": FLOATS})
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1, outputs: int = 1
) -> tuple[Value, ...]:
    """RMSNormalization under an older name, in the default domain. The optional output is 1 / the root mean square."""
    y = RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return (y,) if outputs == 1 else first((y, _inverse_root_mean_square(x, axis, epsilon)), outputs)


def _inverse_root_mean_square(x: Value, axis: int, epsilon: float) -> Value:
    x, axes = widen(x), list(range(normalize_axis(axis, x.rank), x.rank))
    return cast(Reciprocal(Sqrt(ReduceMean(x * x, axes) + float(epsilon))), f32)


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def SkipLayerNormalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = SKIP_EPSILON,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Normalise `x + bias + skip`. The optional outputs are its mean, 1 / its deviation, and the sum itself."""
    total = plus(plus(widen(x), bias), skip)
    y = cast(LayerNormalization(total, widen(gamma), beta and widen(beta), epsilon=epsilon), x.dtype)
    if outputs == 1:
        return (y,)
    # Files list the statistics only to reach the sum. Computed apart from `y`, they are dropped if unread.
    center = ReduceMean(total, [-1])
    inverse = _inverse_root_mean_square(total - center, -1, epsilon)
    return first((y, cast(center, f32), inverse, cast(total, x.dtype)), outputs)


@layer(domain=MICROSOFT, dtypes={"x": FLOATS})
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = SKIP_EPSILON, outputs: int = 1
) -> tuple[Value, ...]:
    """SkipLayerNormalization with the root mean square for the deviation, and zero for the mean."""
    total = plus(plus(widen(x), bias), skip)
    y = cast(RMSNormalization(total, widen(gamma), epsilon=epsilon), x.dtype)
    if outputs == 1:
        return (y,)
    inverse = _inverse_root_mean_square(total, -1, epsilon)
    return first((y, expand(constant(0, inverse), *extents(inverse)), inverse, cast(total, x.dtype)), outputs)


@layer(domain=MICROSOFT, dtypes={"words": FLOATS} | dict.fromkeys(("ids", "segment_ids", "mask"), (i32, i64)))
def EmbedLayerNormalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = SKIP_EPSILON,
    mask_index_type: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Normalise the sum of BERT's embeddings. The optional outputs are the length of each text, and the sum itself."""
    if words is None or places is None or gamma is None or (segment_ids is None) != (segments is None):
        raise SchemaError("it needs word and position embeddings and gamma, and segment ids only with their embedding")
    require_rank(ids, "input_ids", 2)
    total = plus(widen(Gather(words, ids)), Gather(places, position_ids or positions(ids, size(ids, 1))))
    total = plus(total, segments and Gather(segments, segment_ids))
    y = LayerNormalization(total, widen(gamma), beta and widen(beta), epsilon=epsilon)
    return first((cast(y, words.dtype), text_lengths(ids, mask), cast(total, words.dtype)), outputs)


def text_lengths(ids: Value, mask: Value | None) -> Value:
    """Return how many tokens of each text `mask` keeps, or zeros if there is no mask."""
    if mask is None:
        return expand(constant(0, ids, i32), size(ids, 0))
    return ReduceSum(cast(Equal(mask, 1), i32), [1], keepdims=0)
