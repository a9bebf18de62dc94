"""Sequence layers that carry a state of fixed size from one call to the next."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType
from glassine.errors import SchemaError
from glassine.ir import Value, op
from glassine.ir.sizes import common_dtype, require_at_most, require_equal
from glassine.ops.activations import Sigmoid
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.gather import Gather
from glassine.ops.movement import Concat, Pad
from glassine.ops.nn.arrays import wide
from glassine.ops.nn.checks import divide_evenly, first, require_count, require_shape
from glassine.ops.nn.convolution import Conv
from glassine.ops.nn.spelling import along, cast, defines, plus, section, size, widen
from glassine.ops.reduce import ReduceSum
from glassine.ops.shapes import Unsqueeze
from glassine.ops.spelling import positions, vector


@op(dtypes={"x": FLOATS})
def CausalConvWithState(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    past: TensorType | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[TensorType, TensorType]:
    """Convolve each channel with its own past. The second output is the past that the next call needs."""
    common_dtype((x, w, bias, past))
    require_choice("activation", activation, ("none", "silu", "swish"))
    require_rank(x, "its input", 3)
    require_rank(w, "its weights", 3)
    require_at_most(1, w.shape[2], "its kernel is empty")
    state = (*x.shape[:2], (w.shape[2] - 1) * require_count(dilation, "dilation"))
    require_shape(w, "its weights", x.shape[1], 1, w.shape[2])
    require_shape(bias, "its bias", x.shape[1])
    require_shape(past, "its past state", *state)
    return x, x.with_shape(state)


@defines(CausalConvWithState)
def _(
    x: Value, w: Value, bias: Value | None = None, past: Value | None = None, *, activation: str, dilation: int
) -> tuple[Value, Value]:
    channels, length, history = size(w, 0), size(x, 2), (size(w, 2) - 1) * dilation
    joined = Pad(x, vector(0, 0, history, 0, 0, 0)) if past is None else Concat(past, x, axis=2)
    if isinstance(channels, int) and channels:
        y = Conv(widen(joined), widen(w), bias and widen(bias), group=channels, dilations=(dilation,))
    else:  # Conv needs the number of groups as an attribute
        windows = Unsqueeze(positions(x, length), [1]) + positions(x, size(w, 2)) * dilation
        y = ReduceSum(Gather(widen(joined), windows, axis=2) * widen(w), [3], keepdims=0)
        y = plus(y, bias and along(bias, 1, 3))
    return cast(y if activation == "none" else y * Sigmoid(y), x.dtype), section(joined, 2, length, length + history)


@op(dtypes={"q": FLOATS, "past": FLOATS})
def LinearAttention(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    past: TensorType | None = None,
    decay: TensorType | None = None,
    beta: TensorType | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int = 2,
) -> tuple[TensorType, ...]:
    """Attention as a recurrence on one matrix for each head. Gives the output, the last state and every state."""
    dtype = common_dtype((q, k, v, decay, beta))
    require_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for given, name, word in ((decay, "decay", "gated"), (beta, "beta", "delta")):
        if (given is not None) != (word in update_rule):
            raise SchemaError(f'update_rule "{update_rule}" {"takes no" if given else "needs"} {name}')
    for given, name in ((q, "its query"), (v, "its value"), (decay, "decay"), (beta, "beta")):
        if given is not None:
            require_rank(given, name, 3)
            require_shape(given, name, *q.shape[:2], given.shape[2])
    state_heads = require_count(v_num_heads, "v_num_heads", 0) or kv_num_heads
    output_heads = max(require_count(q_num_heads, "q_num_heads"), state_heads)
    if output_heads % require_count(kv_num_heads, "kv_num_heads") or kv_num_heads > min(q_num_heads, state_heads):
        raise SchemaError("its query and value heads must be multiples of kv_num_heads")
    if v_num_heads and q_num_heads != kv_num_heads:
        raise SchemaError("with v_num_heads, q_num_heads must equal kv_num_heads")
    key_width = divide_evenly(q.shape[2], q_num_heads, "its query's features")
    value_width = divide_evenly(v.shape[2], state_heads, "its value's features")
    require_shape(k, "its key", *q.shape[:2], kv_num_heads * key_width)
    for given, name, widths in (
        (decay, "decay", (state_heads, state_heads * key_width)),
        (beta, "beta", (1, state_heads)),
    ):
        if given is not None:
            misfit = dims.if_zero(given.shape[2] - widths[0], 0, given.shape[2] - widths[1])
            require_equal(
                misfit, 0, f"{name} has {{}} features, where {{}} or {{}} are needed", given.shape[2], *widths
            )
    matrices = (state_heads, key_width, value_width)
    require_shape(past, "its past state", q.shape[0], *matrices)
    state = TensorType(past.dtype if past else dtype, (q.shape[0], *matrices))
    y = q.with_shape((*q.shape[:2], output_heads * value_width))
    return first((y, state, state.with_shape((*q.shape[:2], *matrices))), outputs)


@LinearAttention.reference
def _(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    past: np.ndarray | None = None,
    decay: np.ndarray | None = None,
    beta: np.ndarray | None = None,
    **attributes: Any,
) -> tuple[np.ndarray, ...]:
    def by_head(x: np.ndarray, heads: int, wanted: int) -> np.ndarray:
        return np.repeat(wide(x).reshape(*x.shape[:2], heads, 1, x.shape[2] // heads), wanted // heads, axis=2)

    (batch, length, _), query_heads, key_heads = q.shape, attributes["q_num_heads"], attributes["kv_num_heads"]
    state_heads = attributes["v_num_heads"] or key_heads
    output_heads = max(query_heads, state_heads)
    q, k, v = (
        by_head(q, query_heads, output_heads),
        by_head(k, key_heads, state_heads),
        by_head(v, state_heads, state_heads),
    )
    state = np.zeros((batch, state_heads, k.shape[-1], v.shape[-1]), q.dtype) if past is None else wide(past)
    y = np.empty((batch, length, output_heads, 1, v.shape[-1]), q.dtype)
    states = np.empty((batch, length * (attributes["outputs"] > 2), *state.shape[1:]), q.dtype)
    retained = None if decay is None else np.exp(by_head(decay, state_heads, state_heads)).swapaxes(3, 4)
    for t in range(length):
        state = state if retained is None else state * retained[:, t]
        update = v[:, t] if beta is None else wide(beta[:, t, :, None, None]) * (v[:, t] - k[:, t] @ state)
        state = state + k[:, t].swapaxes(2, 3) * update
        y[:, t] = q[:, t] @ np.repeat(state, output_heads // state_heads, axis=1)
        states[:, t : t + 1] = state[:, None]
    y *= attributes["scale"] or 1 / math.sqrt(max(k.shape[-1], 1))
    return (y.reshape(batch, length, output_heads * v.shape[-1]), state, states)[: attributes["outputs"]]
