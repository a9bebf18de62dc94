"""Run a data set through a model: cut it into parts, and compute those that are missing."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import pyarrow as pa

from glassine import dims
from glassine.batch.cluster import make_on_ray
from glassine.batch.data import Data, Reader, open_data
from glassine.batch.formats.text import HEADER_HINT
from glassine.batch.parts import Parts
from glassine.batch.predictor import ERROR, Layout, Predictor
from glassine.batch.worker import Job, Worker
from glassine.cache import digests
from glassine.dtypes import TensorType, string
from glassine.errors import InputError, ModelError, OptionError, RunError

_PART_BYTES, _MOST_ROWS = 64 << 20, 4096
"""The size of a part. It is held in memory whole and redone after a kill, but a larger one fills batches better."""

_SAMPLE_ROWS, _TYPICAL_SIZE = 16, 128

_TAIL_BYTES = 64 << 10
"""How much of the end of each data file is hashed. Parquet keeps its statistics there, and NPZ its checksums."""


@dataclass(frozen=True)
class Summary:
    """What a job has done, in this run and those before it."""

    rows: int
    """The rows of the data."""
    rejected: int
    """The rows that were set aside."""
    resumed: int
    """The rows that an earlier run had done."""
    seconds: float
    """The time that this run took."""
    first_error: str | None = None
    """Why the first row that was set aside could not be run."""
    skipped: tuple[str, ...] = ()
    """The files in the data's folder that were not read as tables."""


def run(
    predictor: Predictor,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    part_rows: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Summary:
    """Run every row of `data` through `predictor`, into a folder of Parquet files. Run it again to resume.

    Args:
        data: A Parquet, CSV, TSV, JSON Lines, Arrow or NPZ file, or a folder of files of one of the first five.
        part_rows: The rows in each file of the result. By default, what takes about 64 MB, and at most 4,096.
        ray: The address of a Ray cluster to run on, or "local" to start one. By default it runs in this process.
        workers: How many Ray workers. By default, as many as the cluster has CPUs for.
        progress: Called with a stage's name, the rows that are done, and their total.
    """
    began, report = time.perf_counter(), progress or (lambda stage, done, total: None)
    path, parts = Path(data).absolute(), Parts(Path(output).absolute())
    _check(predictor, path, parts.folder, part_rows=part_rows, workers=workers)
    if workers is not None and ray is None:
        raise OptionError("workers are Ray's; in this process, set the threads")
    recorded = parts.recorded() or {}
    report("reading", 0, 1)
    table = open_data(path, as_first_release=bool(recorded) and "inputs" not in recorded)
    if not table.rows:
        raise InputError(f"{path} has no rows")
    report("compiling", 0, 1)
    layout = _arrange(predictor, table)
    if part_rows is None and isinstance(before := recorded.get("rows per part"), int) and before > 0:
        part_rows = before
    job = _plan(predictor, layout, table, parts, part_rows)
    description = _describe(job, layout)
    # The folders of version 0.1.0 record none of these.
    unrecorded = {key: description[key] for key in ("data contents", "partitions")}
    unrecorded |= {"strictness": False, "padding": "keep", "inputs": {name: [name] for name in layout.inputs}}
    parts.claim(description, unrecorded)

    sizes = [min(job.part_rows, table.rows - start) for start in range(0, table.rows, job.part_rows)]
    missing = [index for index in range(len(sizes)) if parts.count(index) is None]
    done = resumed = table.rows - sum(sizes[index] for index in missing)
    report("rows", done, table.rows)
    if missing:
        for index in _make_here(job, missing) if ray is None else make_on_ray(job, missing, ray, workers):
            done += sizes[index]
            report("rows", done, table.rows)
    parts.sweep()

    counts = [count for index in range(len(sizes)) if (count := parts.count(index)) is not None]
    if len(counts) < len(sizes):
        raise RunError(f"{len(sizes) - len(counts)} parts are missing from {parts.folder}; run the job again")
    rejected = table.rows - sum(counts)
    first_error = parts.first_rejected(ERROR) if rejected else None
    if not any(counts):
        raise InputError(f"no row could be run; the first gave: {first_error}")
    skipped = tuple(str(file.relative_to(path)) for file in table.skipped)
    return Summary(table.rows, rejected, resumed, time.perf_counter() - began, first_error, skipped)


def _check(predictor: Any, data: Path, output: Path, **counts: Any) -> None:
    if not isinstance(predictor, Predictor):
        raise OptionError(f"this takes a Predictor, not {type(predictor).__name__}; make one with Predictor(model)")
    for name, count in counts.items():
        if count is not None and (not isinstance(count, Integral) or int(count) < 1):
            raise OptionError(f"{name} must be a whole number, 1 or more, not {count!r}")
    if output.suffix in (".npz", ".npy"):
        raise OptionError(f"the results are a folder of Parquet files, so {output.name} would be a misleading name")
    if output.resolve().is_relative_to(data.resolve()):
        raise OptionError(f"cannot write the results to {output}: the data is read from there")


def _arrange(predictor: Predictor, table: Data) -> Layout:
    """Match the data to the model, so that a mistake is found before anything is written."""
    # Only CSV needs rows for the advice in an error, because its types say nothing.
    if table.is_csv:
        sample = Reader(table, table.schema.names).read(0, _SAMPLE_ROWS)
    else:
        sample = pa.Table.from_batches([], table.schema)
    try:
        layout = predictor._arrange(sample)
    except InputError as error:
        if table.is_csv and sum(name.startswith("Unnamed: ") for name in table.schema.names) > len(table.schema) // 3:
            raise InputError(f"{error}\nhint: {HEADER_HINT}") from error
        raise
    if table.is_csv and "*" in predictor._columns.values() and _look_like_data(table.schema.names):
        raise InputError(
            f"the first line of {table.files[0].path} holds numbers, so it seems to be a row and not a header\n"
            "hint: add a line of names above it; or if those are the names, match them with '?*' in place of '*'"
        )
    numbers = [name for key, kind in layout.inputs.items() if kind.dtype is not string for name in layout.feeds[key]]
    table.require([name for names in layout.feeds.values() for name in names], numbers)
    return layout


def _look_like_data(names: list[str]) -> bool:
    """Say whether most names are numbers, other than the 0, 1, 2 that pandas gives to columns with no names."""
    numbers = [name for name in names if re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", name)]
    return 2 * len(numbers) > len(names) and numbers != list(map(str, range(len(numbers))))


def _plan(predictor: Predictor, layout: Layout, table: Data, parts: Parts, part_rows: int | None) -> Job:
    needed = {*layout.carried, *(name for names in layout.feeds.values() for name in names)}
    columns = [name for name in table.schema.names if name in needed]
    if part_rows is None:
        sample = Reader(table, columns).read(0, _SAMPLE_ROWS)
        ran = predictor(sample)  # the types leave sizes open, so they are taken from a real run
        each = (sample.nbytes + ran.nbytes) / len(sample)
        if all(ran[ERROR].to_pylist()):
            tensors = [kind for kind in layout.outputs.values() if isinstance(kind, TensorType)]
            each += sum(4 * dims.estimate(dims.prod(kind.shape[1:]), _TYPICAL_SIZE) for kind in tensors)
        part_rows = min(max(int(_PART_BYTES / each), 1), _MOST_ROWS)
    return Job(predictor, table, columns, list(layout.carried.values()), parts, int(part_rows))


def _describe(job: Job, layout: Layout) -> dict[str, Any]:
    """Return what must be the same for parts to belong together. Threads and workers may change between runs."""
    predictor, recipe = job.predictor, job.predictor.model._recipe
    options = recipe.options
    if (model := recipe.digest()) is None:
        raise ModelError(
            "the model is not in a file that stayed the same while it was compiled, so no job can record it"
        )
    files = [file.path for file in job.data.files]
    partitions = [{name: key.value for name, key in keys.items()} for keys in job.data.keys]
    return {
        "model": model,
        "data": [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files],
        "data contents": digests.of_value(*map(_digest_of_tail, files)),
        "partitions": digests.of_bytes(repr(partitions).encode()),
        "inputs": layout.feeds,
        "columns": job.carried,
        "outputs": list(layout.outputs),
        "pooling": predictor._pool,
        "precision": (options.precision, options.keep_f32),
        "strictness": options.strict,
        "padding": options.padding,
        "rows per part": job.part_rows,
    }


def _digest_of_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return digests.of_bytes(file.read())


def _make_here(job: Job, indices: Sequence[int]) -> Iterator[int]:
    worker = Worker(job)
    for index in indices:
        worker.make(index)
        yield index
