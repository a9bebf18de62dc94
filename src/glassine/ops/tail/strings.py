"""Operators on text. A string tensor is an object array of `str`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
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


@op(domain="com.microsoft", dtypes={"x": (string,)})
def Tokenizer(
    x: TensorType, *, mark: int, mincharnum: int, pad_value: str, separators: tuple[str, ...] = (), tokenexp: str = ""
) -> TensorType:
    """The tokens of each string, padded: the matches of `tokenexp`, or what lies between those of the `separators`."""
    if x.rank not in (1, 2):
        raise ShapeError(f"its input must have 1 or 2 axes, not {x.rank}")
    if not separators and not tokenexp:
        raise SchemaError("it needs either separators or a tokenexp")
    if mincharnum < 1:
        raise SchemaError(f"mincharnum must be at least 1, not {mincharnum}")
    for pattern in separators or (tokenexp,):
        _compiled(pattern)
    return x.with_shape((*x.shape, fresh()))


def _longest_matches(pattern: str, text: str, least: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of the leftmost longest matches with at least `least` characters. Python's are leftmost first."""
    compiled, start = _compiled(pattern), 0
    may_stop_early = "|" in pattern or "?" in pattern
    while start <= len(text) and (found := compiled.search(text, start)):
        start, end = found.span()
        while may_stop_early and (longer := _ending_early(pattern, len(text) - end).match(text, start)):
            end = longer.end()
        if end - start >= least:
            yield start, end
        start = end if end - start >= least else start + 1


@lru_cache(maxsize=4096)
def _ending_early(pattern: str, left: int) -> re.Pattern[str]:
    """Return the pattern for those matches that leave fewer than `left` characters."""
    flags, rest = re.findall(r"(?s)^(\(\?[a-z]+\))?(.*)", _compiled(pattern).pattern)[0]
    return re.compile(f"{flags}(?:{rest})(?!(?s:.){{{left}}})", re.ASCII)


def _tokens(text: str, least: int, separators: tuple[str, ...], tokenexp: str) -> list[str]:
    if separators == ("",) or (not separators and tokenexp == "."):
        return list(text)
    if not separators:
        return [text[start:end] for start, end in _longest_matches(tokenexp, text, least)]
    pieces = [text]
    for separator in separators:
        edges = ((piece, [0, *chain(*_longest_matches(separator, piece, 1)), len(piece)]) for piece in pieces)
        pieces = [piece[a:b] for piece, at in edges for a, b in zip(at[::2], at[1::2]) if b - a >= least]
    return pieces


@Tokenizer.reference
def _(x: np.ndarray, *, mark: int, mincharnum: int, pad_value: str, separators: Any, tokenexp: str) -> np.ndarray:
    rows = [_tokens(text, mincharnum, separators, tokenexp) for text in x.flat]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    width = max(map(len, rows), default=0)
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)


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
            found = [
                start + column
                for start, row in zip(range(0, counts.size, counts.shape[1]), rows)
                for column in map(columns.get, zip(*(row[k * step :] for k in range(n))))
                if column is not None
            ]
            np.add.at(counts.reshape(-1), np.array(found, np.intp), np.float32(1))
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        counts *= np.array(weights[: counts.shape[1]], np.float32)
    return counts if x.ndim == 2 else counts[0]
