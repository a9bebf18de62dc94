"""Decide which columns feed each input of a model, and which are carried to the result."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import pyarrow as pa

from glassine.batch.cells import cells_of, is_scalar
from glassine.dtypes import TensorType, f64, i64
from glassine.errors import InputError, OptionError, did_you_mean

_MOST_LISTED = 12


def checked(columns: Mapping[str, str | Sequence[str]] | None) -> dict[str, str | list[str]]:
    """Return a copy of the argument `columns`, or say what is wrong with it."""
    if columns is None:
        return {}
    if isinstance(columns, Mapping):
        copy = {name: x if isinstance(x, str) else _names(x) for name, x in columns.items()}
        if all(copy.values()):
            return copy
    raise OptionError(f'columns must map inputs to names or patterns, as in {{"x": "f*"}}, not {columns!r}')


def _names(given: Sequence[str]) -> list[str]:
    try:
        return [] if isinstance(given, set | frozenset) else list(map(str, given))
    except TypeError:
        return []


def feeding(
    inputs: Mapping[str, TensorType], given: Mapping[str, str | list[str]], table: pa.Table
) -> dict[str, list[str]]:
    """Return the columns of each input, in order: those that `given` names, or else the column of its own name."""
    names = dict.fromkeys(table.column_names)
    feeds = {name: _matching(given[name], names) if name in given else _named(name, names) for name in inputs}
    for name, kind in inputs.items():
        if not feeds[name]:
            used = {column for columns in feeds.values() for column in columns}
            free = table.select([column for column in names if column not in used])
            raise InputError(
                f'the data has no column "{name}" for the input {kind}; it has {_listed(list(names))}\n'
                f"hint: {_advice(name, kind, free)}"
            )
        columns, width = feeds[name], _width(kind)
        if name in given and width not in (None, len(columns)) and all(is_scalar(table[x].type) for x in columns):
            raise InputError(
                f'input "{name}" is {kind}, so it takes {width} values a row, not the {len(columns)} of '
                + _listed(columns)
            )
    return feeds


def carrying(
    names: Sequence[str], keep: Sequence[str] | None, consumed: set[str], taken: Sequence[str]
) -> dict[str, str]:
    """Return the columns to carry, each with its name in the result: "input_label" if "label" is `taken`."""
    carried: dict[str, str] = {}
    for name in [name for name in names if name not in consumed] if keep is None else dict.fromkeys(keep):
        if name not in names:
            raise _absent(name, names)
        renamed = name
        while renamed in taken or (renamed != name and (renamed in names or renamed in carried.values())):
            renamed = f"input_{renamed}"
        carried[name] = renamed
    return carried


def _named(name: str, names: Mapping[str, None]) -> list[str]:
    """Return the column of this name, or else the only one that differs from it in letter case, or else none."""
    found = [name] if name in names else [column for column in names if column.casefold() == name.casefold()]
    return found if len(found) == 1 else []


def _matching(given: str | list[str], names: Mapping[str, None]) -> list[str]:
    if isinstance(given, str):
        given = [given] if given in names else [x if x in names else x.strip() for x in given.split(",")]
    columns = []
    for item in given:
        found = _named(item, names) or [name for name in names if fnmatchcase(name, item)]
        if not found and any(wildcard in item for wildcard in "*?["):
            found = [name for name in names if fnmatchcase(name.casefold(), item.casefold())]
        if not found:
            raise _absent(item, list(names))
        columns += found
    return columns


def _absent(name: str, names: Sequence[str]) -> InputError:
    return InputError(f'the data has no column "{name}"{did_you_mean(name, names) or "; it has " + _listed(names)}')


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_LISTED:
        return f"{', '.join(names[: _MOST_LISTED - 2])}, ..., {names[-1]} ({len(names):,} columns)"
    return ", ".join(names) or "none"


def _width(kind: TensorType) -> int | None:
    """Return the values in one row of an input, if that is fixed."""
    sizes = [size for size in kind.shape[1:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == kind.rank - 1 else None


def _advice(name: str, kind: TensorType, free: pa.Table) -> str:
    """Return the flag to type, with the columns filled in where the table leaves little doubt."""
    guess = next(_guesses(kind, free), None)
    if guess is None:
        return f"name its columns in order, with --map {name}=A,B,C or --map '{name}=PATTERN*' (in Python, columns=)"
    flag = shlex.quote(f"{name}={guess}")
    return f'if these are its columns, in order, add --map {flag} (in Python, columns={{"{name}": "{guess}"}})'


def _guesses(kind: TensorType, free: pa.Table) -> Iterator[str]:
    names, width = free.column_names, _width(kind)
    scalars = [column for column in names if is_scalar(free[column].type)]
    if width != 1 and len(lists := [column for column in names if column not in scalars]) == 1:
        yield lists[0]
    for stem in dict.fromkeys(re.sub(r"\d+$", "", column) for column in scalars if column[-1:].isdigit()):
        for pattern in (f"{stem}*", f"{stem}[0-9]*"):
            if sum(fnmatchcase(column, pattern) for column in names) == width:
                yield pattern
    numbers = [column for column in scalars if _holds(free, column, f64["rows"])]
    for columns in (numbers, [column for column in numbers if not _holds(free, column, i64["rows"])]):
        if len(columns) == width:
            yield ",".join(columns)


def _holds(table: pa.Table, column: str, kind: TensorType) -> bool:
    return not any(isinstance(cell, str) for cell in cells_of(table.slice(0, 16), [column], kind))
