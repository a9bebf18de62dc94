"""A job on Ray Data. Only the numbers of parts travel: workers read the data and write the results themselves.

Ray restarts a worker that dies and gives it its task again. A part is written by a rename, so twice is as once.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from glassine.batch.worker import Job, Worker
from glassine.errors import GlassineError, OptionError, RunError, UnsupportedError

_RETRIES = 3
"""A part that kills its worker every time, as by using up its memory, must end the job."""


def make_on_ray(job: Job, indices: Sequence[int], address: str, workers: int | None) -> Iterator[int]:
    """Make these parts, and yield the number of each that is done."""
    with _connected(address) as ray:
        cpus, threads = int(ray.cluster_resources().get("CPU", 0)), job.predictor._order.options.get("threads")
        threads = threads or (max(min(cpus // workers, _largest_node(ray)), 1) if workers else 1)
        workers = workers or max(cpus // threads, 1)
        if workers * threads > cpus or threads > _largest_node(ray):
            raise OptionError(f"{workers} workers of {threads} threads do not fit the cluster, which has {cpus} CPUs")
        parts = ray.data.from_items([{"part": index} for index in indices], override_num_blocks=len(indices))
        made = parts.map_batches(
            _Actor,
            fn_constructor_args=(job,),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(indices))),
            num_cpus=threads,
            max_restarts=-1,
            max_task_retries=_RETRIES,
        )
        try:
            for row in made.iter_rows():
                if row["problem"]:
                    raise RunError(f"a worker failed: {row['problem']}")
                yield int(row["part"])
        except ray.exceptions.RayError as error:
            raise RunError(f"the job failed on Ray; run it again to resume: {error}") from error


class _Actor:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker: Worker | None = None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Compute parts. A user's error is returned as data, because Ray would print its traceback."""
        problem = ""
        try:
            self._worker = self._worker or Worker(self._job)
            for index in batch["part"]:
                self._worker.make(int(index))
        except GlassineError as error:
            problem = f"{type(error).__name__}: {error}"
        return {"part": batch["part"], "problem": [problem] * len(batch["part"])}


def _largest_node(ray: Any) -> int:
    return max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yield the module `ray`, connected. A connection that the program has made is used, and left as it is."""
    if find_spec("ray") is None:
        raise UnsupportedError('this needs Ray\nhint: pip install "glassine[ray]"')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise OptionError(f'cannot connect to Ray at "{address}": {error}') from error
    try:
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        yield ray
    finally:
        ray.shutdown()
