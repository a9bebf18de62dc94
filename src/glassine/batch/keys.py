"""Columns that a file implies but does not store: Hive partitions, and a pandas index of evenly spaced numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from glassine.batch.formats import TableFile

_HIVE_NULL, _UNNAMED_INDEX = "__HIVE_DEFAULT_PARTITION__", "__index_level_0__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Key:
    """One file's values of such a column: a range, or one value for every row."""

    type: pa.DataType
    value: range | int | str | None

    def read(self, start: int, stop: int) -> pa.Array:
        """Return these rows of the file."""
        if isinstance(self.value, range):
            return pa.array(self.value.start + self.value.step * np.arange(start, stop), self.type)
        return pa.repeat(pa.scalar(self.value, self.type), stop - start)


def implied_keys(root: Path, files: Sequence[TableFile]) -> list[dict[str, Key]]:
    """Return the implied columns of each file. A column that the file stores takes precedence."""
    partitions = [_partition(file.path.relative_to(root)) for file in files]
    # A partition such as "007" makes its whole column text.
    texts = {name for found in partitions for name, x in found.items() if x and not _PLAIN_INTEGER.fullmatch(x)}
    indexes = list(map(_range_index, files))
    only_counts = all(x == range(len(x)) for index in indexes for x in index.values())
    only_counts &= not any(_UNNAMED_INDEX in file.schema.names for file in files)
    result = []
    for file, partition, index in zip(files, partitions, indexes):
        keys = {name: Key(pa.int64(), x) for name, x in index.items() if name != _UNNAMED_INDEX or not only_counts}
        for name, text in partition.items():
            keys[name] = Key(pa.string(), text) if name in texts else Key(pa.int64(), int(text) if text else None)
        result.append({name: key for name, key in keys.items() if name not in file.schema.names})
    return result


def _partition(path: Path) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.parent.parts if "=" in folder)
    return {unquote(name): None if text == _HIVE_NULL else unquote(text) for name, text in pairs}


def _range_index(file: TableFile) -> dict[str, range]:
    found = {}
    for index in (file.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("kind") == "range":
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == file.rows:  # else it describes a table that this file was cut from
                found[_UNNAMED_INDEX if index["name"] is None else str(index["name"])] = values
    return found
