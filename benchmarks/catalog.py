"""Finds the suites in the modules of `benchmarks.suites`."""

import importlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass

from benchmarks import suites
from benchmarks.engines import LIBRARIES
from benchmarks.table import Table
from benchmarks.workloads import EVERYTHING


@dataclass(frozen=True)
class Suite:
    """A suite's function, and the names that `--only` and `--engines` may choose from."""

    run: Callable[[suites.Settings], list[Table]]
    rows: Collection[str]
    engines: Collection[str]


def find_suites() -> dict[str, Suite]:
    """Every suite by name. The docstring of `benchmarks.suites` says how a module declares its own."""
    found = {}
    for _, stem, _ in pkgutil.iter_modules(suites.__path__):
        module = importlib.import_module(f"{suites.__name__}.{stem}")
        for run in getattr(module, "SUITES", None) or [getattr(module, stem)]:
            rows = getattr(module, f"{run.__name__.upper()}_ROWS", EVERYTHING)
            engines = getattr(module, f"{run.__name__.upper()}_ENGINES", LIBRARIES)
            found[run.__name__] = Suite(run, rows, engines)
    return found
