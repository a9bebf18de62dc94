"""Spell the scalers and encoders in operators that have kernels, and turn strings into numbers as early as possible."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import DType, f32, f64, i64, string
from glassine.ir import Node, Value
from glassine.lower.native.classical.models import cast
from glassine.ops.tail.features import label_table
from glassine.ops.tail.lookups import Positions, Words
from glassine.rewrite import RuleSet, rule

_RESHAPES = (ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Flatten, ops.Transpose)


def _per_feature(values: Sequence[float], dtype: DType) -> np.ndarray:
    """One value serves any number of features, and must add no axis."""
    return np.array(values[0] if len(values) == 1 else values, dtype.numpy)


@rule(ops.Scaler, reach=0)
def spell_scaler(node: Node) -> Value:
    """(x - offset) * scale. An f64 input is rounded last, since the offset may cancel most of it."""
    x, a = node.input(0), node.attributes
    wide = f64 if x.dtype is f64 else f32
    return cast((cast(x, wide) - _per_feature(a["offset"], wide)) * _per_feature(a["scale"], wide), f32)


@rule(ops.Imputer, reach=0)
def spell_imputer(node: Node) -> Value:
    """Where(x is the replaced value, the imputed one, x)."""
    x, a = node.input(0), node.attributes
    kind = "float" if x.dtype.is_float else "int64"
    replaced = a[f"replaced_value_{kind}"]
    if x.dtype.is_float:
        is_missing = ops.IsNaN(x) if np.isnan(replaced) else ops.Equal(x, np.array(replaced, x.dtype.numpy))
    else:
        is_missing = ops.Equal(cast(x, i64), np.array(replaced, np.int64))
    return ops.Where(is_missing, _per_feature(a[f"imputed_value_{kind}s"], x.dtype), x)


@rule(ops.Binarizer, reach=0)
def spell_binarizer(node: Node) -> Value:
    """x > threshold."""
    x = node.input(0)
    wide = x.dtype if x.dtype.is_float else f64
    return cast(ops.Greater(cast(x, wide), np.array(node.attributes["threshold"], wide.numpy)), x.dtype)


@rule(ops.Normalizer, reach=0)
def spell_normalizer(node: Node) -> Value:
    """x / the size of its row, unless that is zero."""
    x, last, norm = cast(node.input(0), f32), np.array([-1]), node.attributes["norm"]
    if norm == "MAX":
        size = ops.ReduceMax(x, last, keepdims=1)
    elif norm == "L1":
        size = ops.ReduceSum(ops.Abs(x), last, keepdims=1)
    else:
        size = ops.Sqrt(ops.ReduceSum(x * x, last, keepdims=1))
    return x / ops.Where(ops.Equal(size, np.array(0, np.float32)), np.array(1, np.float32), size)


@rule(ops.ArrayFeatureExtractor, reach=0)
def spell_feature_extractor(node: Node) -> Value | None:
    """A Gather on the last axis."""
    x, indices = node.input(0), node.input(1)
    if not x.has_shape or not x.rank:
        return None
    flat = ops.Reshape(indices, np.array([-1]))
    if x.constant is not None and x.dtype is string and x.rank == 1:
        return Words(ops.Unsqueeze(cast(flat, i64), np.array([0])), words=tuple(x.constant.tolist()))
    return ops.Gather(x if x.rank > 1 else ops.Unsqueeze(x, np.array([0])), flat, axis=-1)


@rule(ops.FeatureVectorizer, reach=0)
def spell_feature_vectorizer(node: Node) -> Value | None:
    """A Concat of tables, each padded and cut to its width."""
    inputs = [x for x in node.inputs if x is not None]
    if not all(x.has_shape for x in inputs):
        return None
    parts = []
    for x, width in zip(inputs, node.attributes["inputdimensions"]):
        part = ops.Flatten(cast(x, f32), axis=int(x.rank > 1))
        if not isinstance(given := part.shape[1], int) or given < width:
            part = ops.Pad(part, np.array([0, 0, 0, width - given if isinstance(given, int) else width]))
        parts.append(ops.Slice(part, np.array([0]), np.array([width]), np.array([1])))
    return ops.Concat(*parts, axis=1)


@rule(ops.OneHotEncoder, reach=0)
def spell_one_hot(node: Node) -> Value | None:
    """Compare each element's position among the categories with every position."""
    x, a = node.input(0), node.attributes
    x, keys = (x, a["cats_strings"]) if x.dtype is string else (cast(x, i64), a["cats_int64s"])
    if not keys:
        return None
    places = Positions(x, keys=keys, required=int(not a["zeros"]))
    return cast(ops.Equal(ops.Unsqueeze(places, np.array([-1])), np.arange(len(keys))), f32)


def _translated(x: Value, keys: Any, values: Any, default: Any, dtype: DType) -> Value | None:
    """Look `x` up among the keys. The position -1, of what is not there, picks the default at the end."""
    keys, values = (tuple(listed.tolist() if isinstance(listed, np.ndarray) else listed) for listed in (keys, values))
    if not keys or isinstance(keys[0], str) != (x.dtype is string):
        return None
    if x.dtype is not string:
        x = cast(x, f64 if x.dtype.is_float or isinstance(keys[0], float) else i64)
    places = Positions(x, keys=keys)
    if dtype is string:
        return Words(places, words=(*values, default))
    return ops.Gather(np.array([*values, default], dtype.numpy), places)


@rule(ops.LabelEncoder, reach=0)
def spell_label_encoder(node: Node) -> Value | None:
    """Find each element's position among the keys, and take the value there."""
    return _translated(node.input(0), *label_table(node.attributes))


@rule(ops.CategoryMapper, reach=0)
def spell_category_mapper(node: Node) -> Value | None:
    """A LabelEncoder in either direction."""
    x, a = node.input(0), node.attributes
    if x.dtype is string:
        return _translated(x, a["cats_strings"], a["cats_int64s"], a["default_int64"], i64)
    return _translated(x, a["cats_int64s"], a["cats_strings"], a["default_string"], string)


@rule(Positions, reach=1)
def look_up_before_reshaping(node: Node) -> Value | None:
    """Strings are reshaped by a step in Python, and their positions for nothing."""
    before = node.input(0).producer
    if node.input(0).dtype is not string or before.op not in _RESHAPES:
        return None
    return before.op(Positions(before.input(0), **node.attributes), *before.inputs[1:], **before.attributes)


@rule(*_RESHAPES, reach=1)
def reshape_before_spelling(node: Node) -> Value | None:
    """The same, on the way from numbers to strings."""
    before = node.input(0).producer
    if before.op is not Words:
        return None
    return Words(node.op(before.input(0), *node.inputs[1:], **node.attributes), **before.attributes)


@rule(ops.Gather, reach=1)
def take_column_of_strings(node: Node) -> Value | None:
    """One column of joined columns of strings is that column, so pipelines need not join them."""
    x, indices = node.input(0), node.input(1).constant
    if x.dtype is not string or not x.has_shape or indices is None or indices.size != 1 or indices.ndim > 1:
        return None
    axis, parts = node.attributes["axis"] % x.rank, [x]
    if x.producer.op is ops.Concat and x.producer.attributes["axis"] % x.rank == axis:
        parts = [part for part in x.producer.inputs if part is not None]
    if not all(part.has_shape and part.shape[axis] == 1 for part in parts) or not 0 <= indices.item() < len(parts):
        return None
    return parts[indices.item()] if indices.ndim else ops.Squeeze(parts[indices.item()], np.array([axis]))


FEATURES = RuleSet(
    spell_scaler,
    spell_imputer,
    spell_binarizer,
    spell_normalizer,
    spell_feature_extractor,
    spell_feature_vectorizer,
    spell_one_hot,
    spell_label_encoder,
    spell_category_mapper,
    look_up_before_reshaping,
    reshape_before_spelling,
    take_column_of_strings,
)
