"""Operators on text. A string tensor is an object array of `str`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from glassine.dtypes import TensorType, boolean, f32, i64, string
from glassine.errors import SchemaError, ShapeError, UnsupportedError
from glassine.ir import broadcast, fresh, op
from glassine.ir.sizes import require_equal
from glassine.ops.common import require_choice
from glassine.ops.tail._common import prepared

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}

# What RE2, whose syntax ONNX prescribes, spells differently from Python.
_RE2_SPELLINGS = {
    r"\z": r"\Z", "[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:ascii:]": r"\x00-\x7f", "[:blank:]": r"\t ",
    "[:cntrl:]": r"\x00-\x1f\x7f", "[:digit:]": "0-9", "[:graph:]": "!-~", "[:lower:]": "a-z", "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~", "[:space:]": r"\t\n\v\f\r ", "[:upper:]": "A-Z", "[:word:]": r"\w",
    "[:xdigit:]": "0-9A-Fa-f",
}  # fmt: skip


@op(dtypes={"x": (string,), "y": (string,)})
def StringConcat(x: TensorType, y: TensorType) -> TensorType:
    """Each string of `x` followed by that of `y`, broadcast together."""
    return x.with_shape(broadcast(x.shape, y.shape))


@StringConcat.reference
def _(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(x.astype(object) + y.astype(object), object)


@op(dtypes={"x": (string,)})
def StringNormalizer(
    x: TensorType,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> TensorType:
    """Drop the stop words from a row of words and change the case of the rest, by Unicode's rules in any locale."""
    require_choice("case_change_action", case_change_action, _CASE_CHANGES)
    if x.rank not in (1, 2):
        raise ShapeError(f"its input must have 1 or 2 axes, not {x.rank}")
    if x.rank == 2:
        require_equal(x.shape[0], 1, "its input must be one row, not {}", x.shape[0])
    return x.with_shape((*x.shape[:-1], fresh()))


@StringNormalizer.reference
def _(x: np.ndarray, *, case_change_action: str, is_case_sensitive: int, locale: str, stopwords: Any) -> np.ndarray:
    fold = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(fold, stopwords))
    kept = [_CASE_CHANGES[case_change_action](word) for word in x.flat if fold(word) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@op(dtypes={"x": (string,)})
def StringSplit(x: TensorType, *, delimiter: str = "", maxsplit: int = -1) -> tuple[TensorType, TensorType]:
    """The pieces of each string, padded with empty ones, and their number. No delimiter means runs of white space."""
    return x.with_shape((*x.shape, fresh())), x.with_dtype(i64)


@StringSplit.reference
def _(x: np.ndarray, *, delimiter: str, maxsplit: int) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return pieces.reshape(*x.shape, width), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


@lru_cache(maxsize=64)
def _compiled(pattern: str) -> re.Pattern[str]:
    respelled = re.sub(r"\\.|\[:\w+:\]", lambda found: _RE2_SPELLINGS.get(found[0], found[0]), pattern)
    try:
        return re.compile(respelled, re.ASCII)
    except re.error as error:
        raise UnsupportedError(f"the pattern {pattern!r} cannot be compiled: {error}") from error


@op(dtypes={"x": (string,)})
def RegexFullMatch(x: TensorType, *, pattern: str = "") -> TensorType:
    """Whether `pattern` matches the whole of each string."""
    _compiled(pattern)
    return x.with_dtype(boolean)


@RegexFullMatch.reference
def _(x: np.ndarray, *, pattern: str) -> np.ndarray:
    matches = _compiled(pattern).fullmatch
    return np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)


@op
def TfIdfVectorizer(
    x: TensorType,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> TensorType:
    """Count in each row the n-grams of a pool, whose tokens may be evenly spaced, and weigh the counts."""
    require_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if x.rank not in (1, 2):
        raise ShapeError(f"its input must have 1 or 2 axes, not {x.rank}")
    if min(ngram_indexes) < 0:
        raise SchemaError("ngram_indexes must not be negative")
    return TensorType(f32, (*x.shape[:-1], max(ngram_indexes) + 1))


@prepared
def _columns(*, pool: tuple[Any, ...], starts: tuple[int, ...], indexes: tuple[int, ...]) -> dict[tuple[Any, ...], int]:
    """Map each n-gram to its column. The pool lists the 1-grams, then the 2-grams, and so on."""
    spans = enumerate(zip(starts, (*starts[1:], len(pool))), 1)
    return dict(zip((pool[at : at + n] for n, (start, end) in spans for at in range(start, end, n)), indexes))


@TfIdfVectorizer.reference
def _(x: np.ndarray, *, mode: str, ngram_indexes: tuple[int, ...], weights: tuple[float, ...], **a: Any) -> np.ndarray:
    columns = _columns(pool=a["pool_strings"] or a["pool_int64s"], starts=a["ngram_counts"], indexes=ngram_indexes)
    rows, length = np.atleast_2d(x).tolist(), x.shape[-1]
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for n in range(max(a["min_gram_length"], 1), min(a["max_gram_length"], length) + 1):
        for step in range(1, min(a["max_skip_count"], length) + 2 if n > 1 else 2):
            for found, row in zip(counts, rows):
                grams = zip(*(row[k * step :] for k in range(n)))
                np.add.at(found, [columns[gram] for gram in grams if gram in columns], 1)
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        counts *= np.array(weights[: counts.shape[1]], np.float32)
    return counts if x.ndim == 2 else counts[0]
