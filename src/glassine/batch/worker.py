"""The unit of a job: one range of rows, from the data to a part. It is the same in this process and on Ray."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glassine.batch.data import Data, Reader
from glassine.batch.parts import Parts
from glassine.batch.predictor import ERROR, Predictor
from glassine.errors import OptionError

ROW = "_row"


@dataclass(frozen=True)
class Job:
    """The description of a job that each worker receives."""

    predictor: Predictor
    data: Data
    columns: list[str]
    """The columns to read."""
    carried: list[str]
    """The carried columns, by the names that the predictor gives them."""
    parts: Parts
    part_rows: int


class Worker:
    """Computes the parts of a job. It is fastest when they come in rising order."""

    def __init__(self, job: Job) -> None:
        if not job.parts.is_claimed():
            raise OptionError(f"a worker cannot see {job.parts.folder}; write to storage that all workers share")
        self._job, self._reader = job, Reader(job.data, job.columns)
        self._implied = {name for keys in job.data.keys for name in keys}

    def make(self, index: int) -> None:
        """Write one part, and set its bad rows aside."""
        job, start = self._job, index * self._job.part_rows
        rows = self._reader.read(start, start + job.part_rows)
        table = job.predictor(rows)
        errors = table[ERROR]
        if job.data.is_csv and job.carried:  # spreadsheets leave rows of nothing but delimiters
            cells = [rows[name] for name in job.columns if name not in self._implied]
            is_empty = functools.reduce(pc.and_, (pc.equal(column.fill_null(""), "") for column in cells), True)
            errors = pc.if_else(is_empty, "the row is empty", errors) if cells else errors
        names = [_free_name(table.column_names) if name == ROW else name for name in table.column_names]
        table = table.rename_columns(names).drop_columns(ERROR)
        table = table.add_column(0, ROW, pa.array(np.arange(start, start + len(table), dtype=np.int64)))
        is_bad = errors.is_valid().to_numpy()
        bad = table.select(range(1 + len(job.carried))).append_column(ERROR, errors)
        job.parts.write(index, _where(table, ~is_bad), _where(bad, is_bad))


def _free_name(names: list[str]) -> str:
    """Return another name for a column `_row`, which the results of an earlier job have."""
    name = ROW
    while name in names:
        name = f"input_{name}"
    return name


def _where(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """Return the rows that `mask` selects. Arrow can slice every type, but cannot filter views."""
    runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    slices = [table.slice(start, stop - start) for start, stop in runs.tolist()]
    return pa.concat_tables(slices).combine_chunks() if slices else table.slice(0, 0)
