"""The unit of a job: one range of rows, from the data to a part. It is the same in this process and on Ray."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from glassine.batch.data import open_data
from glassine.batch.parts import Parts
from glassine.batch.predictor import ERROR, Predictor
from glassine.errors import OptionError

ROW = "_row"


@dataclass(frozen=True)
class Job:
    """The description of a job that each worker receives."""

    predictor: Predictor
    data: Path
    columns: list[str]
    carried: list[str]
    parts: Parts
    part_rows: int


class Worker:
    """Computes the parts of a job. It is fastest when they come in rising order."""

    def __init__(self, job: Job) -> None:
        if not job.parts.is_claimed():
            raise OptionError(f"a worker cannot see {job.parts.folder}; write to storage that all workers share")
        self._job, self._data = job, open_data(job.data)

    def make(self, index: int) -> None:
        """Write one part, and set its bad rows aside."""
        job, start = self._job, index * self._job.part_rows
        table = job.predictor(self._data.read(start, start + job.part_rows, job.columns))
        table = table.add_column(0, ROW, pa.array(np.arange(start, start + len(table), dtype=np.int64)))
        is_good, results = table[ERROR].is_null(), table.drop_columns(ERROR)
        bad = table.select([ROW, *job.carried, ERROR]).filter(table[ERROR].is_valid())
        job.parts.write(index, results.filter(is_good) if len(bad) else results, bad)
