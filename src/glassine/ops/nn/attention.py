"""Softmax attention, and the rotary embedding of its queries and keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType, boolean, f32, f64, i64
from glassine.errors import SchemaError, ShapeError
from glassine.ir import Graph, Input, Value, building, infer_region, op, order, run_region
from glassine.ir.sizes import agree, common_dtype, common_rank, require_equal
from glassine.ops.arithmetic import Less
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.gather import Gather
from glassine.ops.movement import Pad
from glassine.ops.nn import heads
from glassine.ops.nn.arrays import wide
from glassine.ops.nn.checks import first, require_count, require_shape
from glassine.ops.nn.spelling import cast, constant, layer, size, widen
from glassine.ops.shapes import Unsqueeze
from glassine.ops.spelling import extents, positions, ranked, reshape, vector


@layer(dtypes={"q": FLOATS, "k": FLOATS, "v": FLOATS, "lengths": (i64,)})
def Attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Scaled dot-product attention. The optional outputs are all the keys, all the values, and one stage of scores."""
    require_rank(q, "its query", 3, 4)
    require_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    behind = require_count(left_window_size, "left_window_size", -1, 2**62)
    ahead = 0 if is_causal else require_count(right_window_size, "right_window_size", -1, 2**62)
    if (past_key is None) != (past_value is None):
        raise SchemaError("it takes past_key and past_value together")
    dtype, packed = common_dtype((q.tensor, k.tensor)), common_rank((q.tensor, k.tensor, v.tensor)) == 3
    if packed:
        q = heads.split_heads(q, q_num_heads, "q_num_heads")
        k, v = (heads.split_heads(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    k, v = heads.after(past_key, k), heads.after(past_value, v)
    precision = f64 if f64 in (dtype, softmax_precision) else f32
    raw = heads.scores(cast(q, precision), cast(k, precision), scale)
    logits = heads.capped(raw, softcap)
    penalties = [] if mask is None else [_additive(mask, logits)]
    offset = 0 if past_key is None else size(past_key, 2)
    if lengths is not None:
        penalties.append(heads.penalty(Less(positions(k, size(k, 2)), heads.by_batch(lengths)), logits))
        offset = heads.by_batch(lengths) - size(q, 2) if past_key is None else offset
    rows_may_be_empty = bool(penalties) or behind >= 0
    if max(behind, ahead) >= 0:
        penalties.append(heads.penalty(heads.band(logits, offset, behind, ahead), logits))
    biased = heads.masked(logits, penalties)
    p = heads.probabilities(biased, rows_may_be_empty)
    y = cast(p @ heads.share_heads(cast(v, precision), q), dtype)
    stage = (cast((raw, logits, biased, p)[qk_matmul_output_mode], dtype),) if outputs > 3 else ()
    return first((heads.merge_heads(y) if packed else y, k, v, *stage), outputs)


def _additive(mask: Value, logits: Value) -> Value:
    """Return `mask` as numbers to add, with the keys that it stops short of masked."""
    require_rank(mask, "its mask", 0, 1, 2, 3, 4)
    for found, wanted in zip(mask.shape[::-1], logits.shape[::-1]):
        if isinstance(found, int) and isinstance(wanted, int) and found > max(wanted, 1):
            raise ShapeError(f"its mask, {mask.type}, is larger than its scores, {logits.type}")
    mask = heads.penalty(mask, logits) if mask.dtype is boolean else cast(mask, logits.dtype)
    if not mask.rank or mask.shape[-1] == logits.shape[-1]:
        return mask
    return Pad(mask, vector(0, size(logits, 3) - size(mask, -1)), constant(-np.inf, mask), [-1])


@layer(dtypes={"x": FLOATS, "position_ids": (i64,)})
def RotaryEmbedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Turn pairs of features by angles that depend on the position of their token."""
    require_rank(x, "its input", 3, 4)
    common_dtype((x.tensor, cos.tensor, sin.tensor))
    if position_ids is not None:
        require_rank(position_ids, "position_ids", 2)
        cos, sin = Gather(cos, position_ids), Gather(sin, position_ids)
    for table in (cos, sin):
        require_rank(table, "the angles of its tokens", 3)
    y = widen(x) if x.rank == 4 else heads.cut_heads(widen(x), require_count(num_heads, "num_heads"))
    cos, sin = (Unsqueeze(widen(table), [1 if x.rank == 4 else 2]) for table in (cos, sin))
    width = require_count(rotary_embedding_dim, "rotary_embedding_dim", 0) or size(y, 3)
    return cast(reshape(heads.rotate(y, cos, sin, interleaved, width), *extents(x)), x.dtype)


@op(domain="ai.onnx.preview", dtypes={"q": FLOATS})
def FlexAttention(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    *captured: Any,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: DType | None = None,
) -> TensorType:
    """Attention whose scores pass through the region `score_mod`, and its probabilities through `prob_mod`."""
    for x, name in ((q, "its query"), (k, "its key"), (v, "its value")):
        require_rank(x, name, 4)
    batch = agree((q.shape[0], k.shape[0], v.shape[0]), "batch sizes")
    require_equal(q.shape[3], k.shape[3], "its queries have {} features and its keys {}")
    require_shape(v, "its value", *k.shape[:3], v.shape[3])
    require_equal(q.shape[1] % k.shape[1], 0, "{} query heads cannot share {} key heads", q.shape[1], k.shape[1])
    logits = TensorType(_precision(q.dtype, softmax_precision), (batch, *q.shape[1:3], k.shape[2]))
    for region in (score_mod, prob_mod):
        if region is not None:
            results = infer_region(region, [logits, *_captures(region, captured)])
            if len(results) != 1 or not isinstance(results[0], TensorType) or results[0].dtype is not logits.dtype:
                raise ShapeError(f"each of its regions must give one tensor like the scores, {logits}")
    return TensorType(common_dtype((q, k, v)), (batch, *q.shape[1:3], v.shape[3]))


@FlexAttention.reference
def _(q: np.ndarray, k: np.ndarray, v: np.ndarray, *captured: Any, scale: float | None, **attributes: Any) -> Any:
    def modified(x: np.ndarray, region: Graph | None) -> np.ndarray:
        if region is None:
            return x
        precision = _precision(DType.of(q.dtype), attributes["softmax_precision"])
        (y,) = run_region(region, [x.astype(precision.numpy), *_captures(region, captured)])
        if y.shape != x.shape:
            raise ShapeError(f"a region of FlexAttention turned scores of shape {x.shape} into {y.shape}")
        return wide(y)

    k, v = (np.repeat(wide(x), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    logits = wide(q) @ k.swapaxes(2, 3) * (1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale)
    logits = modified(logits, attributes["score_mod"])
    p = np.exp(logits - logits.max(axis=3, keepdims=True, initial=-np.inf))
    p = p / p.sum(axis=3, keepdims=True)
    return modified(np.where(np.isnan(p), 0, p), attributes["prob_mod"]) @ v


@FlexAttention.decomposition
@ranked
def _(q: Value, k: Value, v: Value, *captured: Value, scale: float | None, **attributes: Any) -> Value | None:
    regions = attributes["score_mod"], attributes["prob_mod"]
    nodes = [node for region in regions if region is not None for node in region]
    if any(node.regions or node.control_predecessors for node in nodes):
        return None
    precision = _precision(q.dtype, attributes["softmax_precision"])

    def modified(x: Value, region: Graph | None) -> Value:
        if region is None:
            return x
        return cast(_inline(region, [cast(x, precision), *_captures(region, captured)]), x.dtype)

    logits = modified(heads.scores(widen(q), widen(k), scale), regions[0])
    p = modified(heads.probabilities(logits, rows_may_be_empty=regions[0] is not None), regions[1])
    return cast(p @ heads.share_heads(widen(v), q), q.dtype)


def _precision(dtype: DType, requested: DType | None) -> DType:
    return requested or (f64 if dtype is f64 else f32)


def _captures(region: Graph, captured: Sequence[Any]) -> Sequence[Any]:
    return captured[len(captured) - region.captures :]


def _inline(region: Graph, inputs: Sequence[Value]) -> Value:
    """Repeat the nodes of `region` on `inputs`, in their graph, and return its one output."""
    values: dict[Any, Any] = {None: None, **dict(zip(region.inputs, inputs))}
    assert inputs[0].graph is not None
    with building(inputs[0].graph):
        for node in order(region):
            if node.op is not Input:
                results = node.op(*(values[value] for value in node.inputs), **node.attributes)
                values.update(zip(node.outputs, results if isinstance(results, tuple) else (results,)))
    (result,) = region.outputs.values()
    return values[result]
