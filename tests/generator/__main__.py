"""Try seeded random models against the NumPy references, and print each failure as a small model."""

import argparse
import contextlib
import functools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

os.environ |= {"GLASSINE_CACHE": "off", "OPENBLAS_NUM_THREADS": "1"}

from generator.cases import generate, plain_case
from generator.report import report, save
from generator.shrink import shrink
from generator.trial import check, check_reference
from generator.worker import Worker
from glassine.runtime.resources import default_threads

PROGRESS_SECONDS = 20


def parse(words):
    parser = argparse.ArgumentParser(prog="python -m generator", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="how many models to try (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first; the others follow")
    parser.add_argument("--jobs", type=int, default=default_threads(), help="how many processes (default: all cores)")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each failing model and its inputs here")
    parser.add_argument("--no-shrink", action="store_true", help="print failing models as they were generated")
    parser.add_argument("--no-strict", action="store_true", help="never compile with strict=True")
    parser.add_argument("--against", choices=["onnxruntime"], help="put the references on trial, with plain models")
    arguments = parser.parse_args(words)
    if arguments.seed < 0 or min(arguments.count, arguments.jobs) < 1:
        parser.error("--seed must be 0 or more, and --count and --jobs 1 or more")
    return arguments


class Search:
    """The seeds that are left, shared by one thread for each worker."""

    def __init__(self, arguments):
        self.arguments, self.seeds = arguments, iter(range(arguments.seed, arguments.seed + arguments.count))
        self.flags = ["--no-strict"] * arguments.no_strict + ["--against onnxruntime"] * bool(arguments.against)
        self.tried, self.failed, self.lock = 0, [], threading.Lock()
        self.began = self.shown = time.monotonic()

    def case(self, seed):
        case = plain_case(seed) if self.arguments.against else generate(seed)
        if self.arguments.no_strict:
            return replace(case, options={name: value for name, value in case.options.items() if name != "strict"})
        return case

    def work(self):
        with contextlib.closing(Worker()) as worker:
            trial = functools.partial(worker.call, check_reference if self.arguments.against else check)
            while (seed := next(self.seeds, None)) is not None:
                failure = trial(case := self.case(seed))
                if failure and not self.arguments.no_shrink:
                    case, failure = shrink(case, failure, trial)
                with self.lock:
                    self.note(seed, case, failure)

    def note(self, seed, case, failure):
        self.tried += 1
        if failure:
            self.failed.append(seed)
            print(report(seed, case, failure, self.flags), end="\n\n", flush=True)
            if self.arguments.save:
                save(case, self.arguments.save / f"seed{seed}")
        if time.monotonic() - self.shown > PROGRESS_SECONDS:
            self.shown = time.monotonic()
            print(self.summary(), flush=True)

    def summary(self):
        return f"{len(self.failed)} of {self.tried} models failed in {time.monotonic() - self.began:.0f} s"


def main(words=None):
    arguments = parse(words)
    search, jobs = Search(arguments), min(arguments.jobs, arguments.count)
    with ThreadPoolExecutor(jobs) as threads:
        try:
            for future in [threads.submit(search.work) for _ in range(jobs)]:
                future.result()
        finally:
            search.seeds = iter(())  # after Ctrl-C, the other threads stop too
    print(search.summary() + ":" * bool(search.failed), *sorted(search.failed))
    return int(bool(search.failed))


if __name__ == "__main__":
    sys.exit(main())
