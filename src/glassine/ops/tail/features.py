"""The `ai.onnx.ml` operators that prepare features: scalers, encoders, and conversions to and from maps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import DType, MapType, SequenceType, TensorType, Type, f32, i64, string
from glassine.errors import RunError, SchemaError, ShapeError
from glassine.ir import current_node, fresh, op
from glassine.ir.sizes import broadcast_to, require_equal
from glassine.ops.common import require_choice
from glassine.ops.tail._common import ML, direct, prepared

Floats = tuple[float, ...]
Ints = tuple[int, ...]
Strings = tuple[str, ...]

_MAPS_AT_ONCE = 256
_CAST_TARGETS = {"TO_FLOAT": f32, "TO_INT64": i64, "TO_STRING": string}


@op(domain=ML)
def ArrayFeatureExtractor(x: TensorType, indices: TensorType) -> TensorType:
    """The features at `indices` on the last axis. A vector counts as one row."""
    return x.with_shape((*(x.shape[:-1] or (1,)), indices.size))


@ArrayFeatureExtractor.reference
def _(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.atleast_2d(x).take(indices.ravel(), -1)


@op(domain=ML)
def Binarizer(x: TensorType, *, threshold: float = 0.0) -> TensorType:
    """One where `x` exceeds `threshold`, else zero."""
    return x


@Binarizer.reference
def _(x: np.ndarray, *, threshold: float) -> np.ndarray:
    return x > threshold


def _require_per_feature(x: TensorType, values: tuple[Any, ...], what: str) -> None:
    if len(values) > 1:
        broadcast_to((len(values),), x.shape, what)


@op(domain=ML)
def Scaler(x: TensorType, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> TensorType:
    """(x - offset) * scale, feature by feature."""
    _require_per_feature(x, offset, "offset")
    _require_per_feature(x, scale, "scale")
    return x.with_dtype(f32)


@Scaler.reference
def _(x: np.ndarray, *, offset: Floats, scale: Floats) -> np.ndarray:
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).reshape(x.shape)


@op(domain=ML)
def Imputer(
    x: TensorType,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> TensorType:
    """Put each feature's imputed value where `x` holds the replaced one, which may be NaN."""
    imputed = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    if not imputed:
        raise SchemaError(f"it has no imputed values for {x.dtype}")
    _require_per_feature(x, imputed, "the list of imputed values")
    return x


@Imputer.reference
def _(x: np.ndarray, **a: Any) -> np.ndarray:
    kind = "float" if x.dtype.kind == "f" else "int64"
    missing = np.isnan(x) if np.isnan(replaced := a[f"replaced_value_{kind}"]) else x == replaced
    return np.where(missing, np.array(a[f"imputed_value_{kind}s"], x.dtype), x).reshape(x.shape)


@op(domain=ML)
def Normalizer(x: TensorType, *, norm: str = "MAX") -> TensorType:
    """Divide each row by its greatest element or its L1 or L2 norm, unless that is zero."""
    require_choice("norm", norm, ("MAX", "L1", "L2"))
    return x.with_dtype(f32)


@Normalizer.reference
def _(x: np.ndarray, *, norm: str) -> np.ndarray:
    x = x.astype(np.float64)
    if norm == "MAX":
        sizes = x.max(-1, keepdims=True, initial=-np.inf)
    else:
        sizes = np.linalg.norm(x, 1 if norm == "L1" else 2, axis=-1, keepdims=True)
    return x / np.where(sizes == 0, 1, sizes)


@op(domain=ML, inputs=(1, None))
def FeatureVectorizer(*parts: TensorType, inputdimensions: Ints) -> TensorType:
    """Join rows of features, each part cut or zero-padded to its stated width."""
    if len(parts) != len(inputdimensions) or min(inputdimensions) < 0:
        raise SchemaError(
            f"inputdimensions is {list(inputdimensions)}, but must give the widths of {len(parts)} inputs"
        )
    first, *others = (part.shape[0] if part.rank > 1 else 1 for part in parts)
    for rows in others:
        require_equal(first, rows, "its inputs have {} and {} rows")
    return f32[first, sum(inputdimensions)]


@FeatureVectorizer.reference
def _(*parts: np.ndarray, inputdimensions: Ints) -> np.ndarray:
    tables = [x.reshape(len(x), np.prod(x.shape[1:])) for x in map(np.atleast_2d, parts)]
    cut = [table[:, :width].astype(np.float32) for table, width in zip(tables, inputdimensions)]
    return np.hstack(
        [np.pad(table, [(0, 0), (0, width - table.shape[1])]) for table, width in zip(cut, inputdimensions)]
    )


@prepared
def _places(*, keys: Any) -> dict[Any, int]:
    listed = keys.tolist() if isinstance(keys, np.ndarray) else keys
    return {key if key == key else None: place for place, key in enumerate(listed)}


def _find(x: np.ndarray, keys: Any) -> np.ndarray:
    """Return where each element is in `keys`, or -1. NaN finds NaN."""
    places = _places(keys=keys)
    found = [places.get(key if key == key else None, -1) for key in x.ravel().tolist()]
    return np.array(found, np.intp).reshape(x.shape)


def _translate(x: np.ndarray, keys: Any, values: Any, default: Any, dtype: DType) -> np.ndarray:
    return np.array([*values, default], dtype.numpy)[_find(x, keys), ...]


@op(domain=ML)
def OneHotEncoder(x: TensorType, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1) -> TensorType:
    """A new last axis with a one at each element's category. An unknown category is an error unless `zeros` is set."""
    return TensorType(f32, (*x.shape, len(cats_strings if x.dtype is string else cats_int64s)))


@OneHotEncoder.reference
def _(x: np.ndarray, *, cats_int64s: Ints, cats_strings: Strings, zeros: int) -> np.ndarray:
    is_text = DType.of(x.dtype) is string
    categories = cats_strings if is_text else cats_int64s
    places = _find(x if is_text else x.astype(np.int64), categories)
    if not zeros and (places < 0).any():
        raise RunError(f"{x[places < 0].tolist()[0]!r} is not one of its categories")
    return places[..., None] == np.arange(len(categories))


@op(domain=ML, dtypes={"x": (string, i64)})
def CategoryMapper(
    x: TensorType, *, cats_int64s: Ints, cats_strings: Strings, default_int64: int = -1, default_string: str = "_Unused"
) -> TensorType:
    """Turn strings into their numbers, or numbers into their strings."""
    require_equal(len(cats_int64s), len(cats_strings), "it pairs {} numbers with {} strings")
    return x.with_dtype(i64 if x.dtype is string else string)


@CategoryMapper.reference
def _(x: np.ndarray, *, cats_int64s: Ints, cats_strings: Strings, default_int64: int, default_string: str) -> Any:
    if x.dtype == np.int64:
        return _translate(x, cats_int64s, cats_strings, default_string, string)
    return _translate(x, cats_strings, cats_int64s, default_int64, i64)


def _listed(a: Mapping[str, Any], what: str) -> tuple[Any, DType, str]:
    """Return the keys or the values of a `LabelEncoder`, their dtype, and ONNX's word for that."""
    for word, dtype in (("string", string), ("int64", i64), ("float", f32)):
        if a[f"{what}_{word}s"]:
            return a[f"{what}_{word}s"], dtype, word
    if (tensor := a[f"{what}_tensor"]) is None:
        raise SchemaError(f"it has no {what}")
    dtype = DType.of(tensor.dtype)
    return tensor, dtype, "string" if dtype is string else "float" if dtype.is_float else "int64"


def label_table(a: Mapping[str, Any]) -> tuple[Any, Any, Any, DType]:
    """Return the keys, the values, the default and the dtype of the result."""
    (keys, _, _), (values, dtype, word) = _listed(a, "keys"), _listed(a, "values")
    require_equal(len(keys), len(values), "it pairs {} keys with {} values")
    return keys, values, a[f"default_{word}"] if a["default_tensor"] is None else a["default_tensor"].item(), dtype


@op(domain=ML)
def LabelEncoder(
    x: TensorType,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: np.ndarray | None = None,
) -> TensorType:
    """Look each element up in a table of keys and values."""
    return x.with_dtype(label_table(current_node().attributes)[-1])


@LabelEncoder.reference
def _(x: np.ndarray, **attributes: Any) -> np.ndarray:
    return _translate(x, *label_table(attributes))


def _map_values(given: Type) -> DType:
    if not isinstance(given, MapType) or not isinstance(given.element, TensorType):
        raise ShapeError(f"it takes a map of numbers or strings, not {given}")
    return given.element.dtype


@op(domain=ML)
def DictVectorizer(x: MapType, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> TensorType:
    """One row with the map's value for each word of the vocabulary, and zero or "" where it has none."""
    return _map_values(x)[1, len(string_vocabulary or int64_vocabulary)]


@DictVectorizer.reference
def _(x: dict[Any, Any], *, int64_vocabulary: Ints, string_vocabulary: Strings) -> np.ndarray:
    values = {key: np.asarray(value).item() for key, value in x.items()}
    blank = "" if any(isinstance(value, str) for value in values.values()) else 0
    return np.array([[values.get(word, blank) for word in string_vocabulary or int64_vocabulary]], object)


@op(domain=ML)
def CastMap(x: MapType, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> TensorType:
    """One row with the map's values in key order: all of them if dense, else those of keys 0 to `max_map` - 1."""
    _map_values(x)
    require_choice("cast_to", cast_to, _CAST_TARGETS)
    require_choice("map_form", map_form, ("DENSE", "SPARSE"))
    return _CAST_TARGETS[cast_to][1, fresh() if map_form == "DENSE" else dims.maximum(max_map, 0)]


@CastMap.reference
def _(x: dict[int, Any], *, cast_to: str, map_form: str, max_map: int) -> np.ndarray:
    values = [np.asarray(x.get(key, 0.0)).item() for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return np.array([[value if isinstance(value, str) else f"{value:f}" for value in values]], object)
    return np.array([[float(value) for value in values]])


@op(domain=ML)
def ZipMap(x: TensorType, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> SequenceType:
    """For each row of scores, a map from the class labels to them."""
    if x.known_shape is not None:
        if x.rank not in (1, 2):
            raise ShapeError(f"the scores must have 1 or 2 axes, not {x.rank}")
        require_equal(x.shape[-1], len(classlabels_strings or classlabels_int64s), "it has {} scores for {} labels")
    return SequenceType(MapType(string if classlabels_strings else i64, f32[()]))


@direct(ZipMap)
def _(*, classlabels_int64s: Ints, classlabels_strings: Strings) -> Callable[[np.ndarray], list[dict[Any, float]]]:
    labels = classlabels_strings or classlabels_int64s
    blank = dict.fromkeys(labels, 0.0)

    def maps(x: np.ndarray) -> list[dict[Any, float]]:
        if x.ndim == 1 or len(x) == 1:
            return [dict(zip(labels, x.tolist()[0] if x.ndim == 2 else x.tolist()))]
        if len(labels) == 2:
            first, second = labels
            return [{first: a, second: b} for a, b in zip(*x.T.tolist())]
        # A copy of a dict needs no hashing and never grows. Blocks of rows stay in the cache while they are filled.
        rows: list[dict[Any, float]] = []
        for start in range(0, len(x), _MAPS_AT_ONCE):
            scores = x[start : start + _MAPS_AT_ONCE]
            block = list(map(dict.copy, repeat(blank, len(scores))))
            for label, column in zip(labels, scores.T.tolist()):
                deque(map(setitem, block, repeat(label), column), 0)
            rows += block
        return rows

    return maps
