"""ONNX Runtime's attention operators, each defined by standard operators."""

from __future__ import annotations

from typing import Any

from glassine import dims
from glassine.dtypes import TensorType, i32, i64
from glassine.errors import SchemaError, ShapeError
from glassine.ir import Value, fresh, op
from glassine.ir.sizes import broadcast_to, common_dtype, require_at_most
from glassine.ops.arithmetic import And, Equal, Greater, GreaterOrEqual, Less, Max, Where
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.gather import Gather
from glassine.ops.movement import Concat, Pad
from glassine.ops.nn import attention, heads
from glassine.ops.nn.checks import (
    BYTES,
    divide_evenly,
    first,
    known_elements,
    refuse,
    require_count,
    require_per_tensor,
    require_shape,
)
from glassine.ops.nn.microsoft import MICROSOFT
from glassine.ops.nn.microsoft_quantized import MatMulIntegerToFloat
from glassine.ops.nn.normalization import RMSNormalization
from glassine.ops.nn.spelling import cast, constant, defines, expand, layer, plus, section, size, widen
from glassine.ops.reduce import Softmax
from glassine.ops.scatter import ScatterElements
from glassine.ops.shapes import Transpose, Unsqueeze
from glassine.ops.spelling import extents, positions, quotient, reshape, vector


def _allowed(mask: Value, logits: Value) -> Value:
    """Read a padding mask in any of its forms: by key, by query and key, or as each text's end and perhaps start."""
    require_rank(mask, "its mask", 1, 2, 3)
    if mask.rank > 1:
        return Unsqueeze(Greater(mask, 0), [1, 2] if mask.rank == 2 else [1])
    mask, batch, keys = cast(mask, i64), size(logits, 0), positions(logits, size(logits, 3))
    if mask.shape[0] == logits.shape[0]:
        return Less(keys, heads.by_batch(mask))
    ends, starts = (section(Pad(mask, vector(0, batch)), 0, batch * half, batch * (half + 1)) for half in (0, 1))
    starts = Where(Equal(vector(size(mask, 0)), vector(batch * 2)), starts, 0)
    ends, starts = (reshape(limit, batch, 1, 1, 1) for limit in (ends, starts))
    return And(Less(keys, ends), GreaterOrEqual(keys, starts))


def _attend(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, causal: int, scale: float, filter_value: float
) -> tuple[Value, Value]:
    """Return the packed result and the masked scores. The queries are the last of the keys' tokens."""
    logits = heads.scores(widen(q), widen(k), scale or None)
    penalties = [] if bias is None else [cast(bias, logits.dtype)]
    if mask is not None:
        penalties.append(heads.penalty(_allowed(mask, logits), logits, filter_value))
    if causal:
        past = Max(constant([0], q, i64), vector(size(k, 2) - size(q, 2)))
        penalties.append(heads.penalty(heads.band(logits, past, -1, 0), logits))
    logits = heads.masked(logits, penalties)
    return heads.merge_heads(cast(Softmax(logits, axis=-1) @ widen(v), q.dtype)), logits


@layer(domain=MICROSOFT, dtypes={"x": FLOATS, "mask": (i32,)})
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Self-attention with its three projections. The optional output stacks all the keys on all the values."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_rank(weights, "its weights", 2)
    options = num_heads, unidirectional, scale, mask_filter_value
    return _self_attend(plus(x @ weights, bias), qkv_hidden_sizes, mask, past, attention_bias, *options, outputs)


@layer(domain=MICROSOFT, dtypes={"x": BYTES, "weights": BYTES, "bias": FLOATS, "mask": (i32,)})
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Attention whose projections multiply bytes. The rest is in floating point."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require_rank(weights, "its weights", 2)
    projected = MatMulIntegerToFloat(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attend(projected, (), mask, past, None, num_heads, unidirectional, scale, mask_filter_value, outputs)


def _self_attend(
    projected: Value,
    sizes: tuple[int, ...],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    num_heads: int,
    causal: int,
    scale: float,
    filter_value: float,
    outputs: int,
) -> tuple[Value, ...]:
    """Attend, given queries, keys and values side by side. They have the widths `sizes`, or else equal ones."""
    require_rank(projected, "its input", 3)
    total = size(projected, 2)
    widths = sizes or (quotient(total, 3),) * 3
    if len(widths) != 3 or (isinstance(total, int) and sum(widths) != total):
        raise ShapeError(f"its {total} projected features do not split into queries, keys and values")
    starts = (0, widths[0], widths[0] + widths[1])
    q, k, v = (heads.split_heads(section(projected, 2, at, at + n), num_heads) for at, n in zip(starts, widths))
    if past is not None:
        k, v = heads.after(Gather(past, 0), k), heads.after(Gather(past, 1), v)
    y, _ = _attend(q, k, v, mask, bias, causal, scale, filter_value)
    return (y,) if outputs == 1 else first((y, Concat(Unsqueeze(k, [0]), Unsqueeze(v, [0]), axis=0)), outputs)


@layer(domain=MICROSOFT, dtypes={"q": FLOATS, "mask": (i32,)})
def MultiHeadAttention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Attention on projected inputs. The optional outputs are all the keys, all the values, and the scores."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unstacked(q, 3)
    elif v is None:
        k, v = _unstacked(k, 2)
    require_rank(q, "its query", 3)
    width = size(q, 2)
    biases = [bias and section(bias, 0, *ends) for ends in ((0, width), (width, width * 2), (width * 2, 2**62))]
    # Keys and values that arrive split into heads come from a cache, and have their bias already.
    q, k, v = (x if x.rank == 4 else heads.split_heads(plus(x, b), num_heads) for x, b in zip((q, k, v), biases))
    k, v = heads.after(past_key, k), heads.after(past_value, v)
    y, logits = _attend(q, k, v, mask, attention_bias, unidirectional, scale, mask_filter_value)
    return first((y, k, v, cast(logits, y.dtype)), outputs)


def _unstacked(x: Value, count: int) -> list[Value]:
    """From `[batch, length, heads, count, width]` to `count` tensors of packed heads."""
    require_rank(x, "an input that stacks several projections", 5)
    batch, length, head_count, _, width = extents(x)
    return [reshape(Gather(x, index, axis=3), batch, length, head_count * width) for index in range(count)]


@layer(domain=MICROSOFT, dtypes={"x": FLOATS, "position_ids": (i64,)})
def RotaryEmbedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """The standard operator, except that one position may stand for a run that starts there."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    require_rank(x, "its input", 3, 4)
    if position_ids.rank < 2:
        position_ids = Unsqueeze(positions(x, size(x, -2)) + reshape(position_ids), [0])
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    if x.rank == 4 or num_heads:
        return attention.RotaryEmbedding(x, cos, sin, position_ids, num_heads=num_heads, **attributes)
    y = Transpose(heads.cut_heads(x, quotient(size(x, 2), size(cos, 1) * 2)), perm=heads.SWAP_HEADS)
    return heads.merge_heads(attention.RotaryEmbedding(y, cos, sin, position_ids, **attributes))


@op(domain=MICROSOFT, dtypes={"q": FLOATS, "last": (i32,), "total": (i32,), "position_ids": (i64,)})
def GroupQueryAttention(
    q: TensorType,
    k: TensorType | None = None,
    v: TensorType | None = None,
    past_key: TensorType | None = None,
    past_value: TensorType | None = None,
    last: TensorType | None = None,
    total: TensorType | None = None,
    cos: TensorType | None = None,
    sin: TensorType | None = None,
    position_ids: TensorType | None = None,
    attention_bias: TensorType | None = None,
    head_sink: TensorType | None = None,
    k_scale: TensorType | None = None,
    v_scale: TensorType | None = None,
    q_norm_weight: TensorType | None = None,
    k_norm_weight: TensorType | None = None,
    query_seqlens: TensorType | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """A decoder's attention over a cache. The optional outputs are the cached keys and values, and the scores.

    `last` is the position of each text's last token and `total` the length of the longest. The new tokens end at
    `last`, unless they are as many as `total`: then they start at 0. The cache keeps its size if it has room, else
    grows to `total`. Without `k` and `v`, `q` holds all three.
    """
    quantized = k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}
    refuse(**{"a quantised cache": quantized}, sliding_window_cache=sliding_window_cache, query_seqlens=query_seqlens)
    pairs = ((k, v), (past_key, past_value), (cos, sin), (q_norm_weight, k_norm_weight))
    if last is None or total is None or any((a is None) != (b is None) for a, b in pairs) or (do_rotary and not cos):
        raise SchemaError("it lacks seqlens_k, total_sequence_length, its rotary caches, or one of a pair of inputs")
    dtype = common_dtype((q, k, v, past_key, past_value, cos, sin, attention_bias, head_sink))
    require_choice("qk_output", qk_output, range(3))
    require_count(local_window_size, "local_window_size", -1)
    require_rank(q, "its query", 3)
    divide_evenly(require_count(num_heads, "num_heads"), require_count(kv_num_heads, "kv_num_heads"), "its heads")
    batch, length, features = q.shape
    width = divide_evenly(features, num_heads if k else num_heads + 2 * kv_num_heads, "its query's features")
    require_shape(k, "its key", batch, length, kv_num_heads * width)
    require_shape(v, "its value", batch, length, kv_num_heads * width)
    require_shape(last, "seqlens_k", batch, *(1,) * (last.rank - 1))
    require_per_tensor(total, "total_sequence_length")
    require_shape(head_sink, "head_sink", num_heads)
    require_shape(q_norm_weight, "q_norm_weight", width)
    require_shape(k_norm_weight, "k_norm_weight", width)
    if cos is not None:
        require_rank(cos, "cos_cache", 2)
        require_shape(sin, "sin_cache", *cos.shape)
        require_at_most(2 * cos.shape[1], width, "its caches rotate {} features, but its heads have {}")
    if position_ids is not None:
        broadcast_to(position_ids.shape, (batch, length), "position_ids")
    room: dims.Dim = 0
    if past_key is not None:
        require_rank(past_key, "past_key", 4)
        room = past_key.shape[2]
        require_shape(past_key, "past_key", batch, kv_num_heads, room, width)
        require_shape(past_value, "past_value", batch, kv_num_heads, room, width)
    (longest,) = known_elements(total, 1)
    if longest is not None:
        require_at_most(length, longest, "it is given {} tokens, but total_sequence_length is {}")
    results = [TensorType(dtype, (batch, length, num_heads * width))]
    if outputs > 1:
        capacity = fresh() if longest is None else dims.maximum(room, longest)
        results += [TensorType(dtype, (batch, kv_num_heads, capacity, width))] * 2
    if outputs > 3:
        results.append(TensorType(dtype, (batch, num_heads, length, fresh() if longest is None else longest)))
    return first(tuple(results), outputs)


@defines(GroupQueryAttention)
def _(*inputs: Any, num_heads: int, kv_num_heads: int, outputs: int, **attributes: Any) -> tuple[Value, ...]:
    inputs += (None,) * (17 - len(inputs))
    q, k, v, past_key, past_value, last, total, cos, sin, position_ids, bias, sink = inputs[:12]
    if k is None:
        stacked, middle = heads.split_heads(q, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        q, k, v = (section(stacked, 1, *ends) for ends in ((0, num_heads), (num_heads, middle), (middle, 2**62)))
    else:
        q, k, v = (
            heads.split_heads(q, num_heads),
            heads.split_heads(k, kv_num_heads),
            heads.split_heads(v, kv_num_heads),
        )
    if inputs[14] is not None:
        q = RMSNormalization(q, inputs[14], epsilon=attributes["q_norm_epsilon"] or attributes["qk_norm_epsilon"])
        k = RMSNormalization(k, inputs[15], epsilon=attributes["k_norm_epsilon"] or attributes["qk_norm_epsilon"])
    batch, _, length, _ = extents(q)
    total, counts = reshape(cast(total, i64), 1), reshape(cast(last, i64), batch, 1, 1, 1) + 1
    offset = Where(Equal(total, length), 0, counts - length)
    places = Unsqueeze(positions(q, length), [1]) + offset
    if attributes["do_rotary"]:
        ids = position_ids or reshape(places, batch, length)
        cos, sin = (Unsqueeze(widen(Gather(table, ids)), [1]) for table in (cos, sin))
        turned = (heads.rotate(widen(x), cos, sin, attributes["rotary_interleaved"], size(cos, 3) * 2) for x in (q, k))
        q, k = (cast(x, v.dtype) for x in turned)
    caches = _stored(past_key, k, places, total), _stored(past_value, v, places, total)
    k, v = (widen(section(cache, 2, 0, total)) for cache in caches)
    logits = heads.capped(heads.scores(widen(q), k, attributes["scale"] or None), attributes["softcap"])
    allowed = Less(positions(q, size(logits, 3)), counts)
    behind, ahead = max(attributes["local_window_size"] - 1, -1), 0 if attributes["causal"] else -1
    if max(behind, ahead) >= 0:
        allowed = And(allowed, heads.band(logits, offset, behind, ahead))
    logits = plus(logits, bias and section(bias, 3, 0, total))
    p = heads.masked(logits, [heads.penalty(allowed, logits)])
    if sink is None and attributes["smooth_softmax"] != 1:
        p = heads.probabilities(p, rows_may_be_empty=True)
    else:  # a further key, whose value is zero, takes a share of each row
        extra = constant(0, p) if sink is None else reshape(widen(sink), num_heads, 1, 1)
        p = section(Softmax(Concat(p, expand(extra, batch, num_heads, length, 1), axis=3), axis=-1), 3, 0, -1)
    y = heads.merge_heads(cast(p @ heads.share_heads(v, q), q.dtype))
    return (y, *caches, cast(p if attributes["qk_output"] == 2 else logits, q.dtype))[:outputs]


def _stored(past: Value | None, new: Value, places: Value, total: Value) -> Value:
    """Return the cache `past`, grown to hold `total` tokens, with the `new` ones written at `places`."""
    past = past or section(new, 2, 0, 0)
    grown = Pad(past, vector(0, Max(total, size(past, 2)) - size(past, 2)), None, [2])
    return ScatterElements(grown, expand(places, *extents(new)), new, axis=2)
