"""Print results on standard output, and notes and progress on standard error."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from glassine.dtypes import TensorType
from glassine.insight.tables import format_bytes as format_bytes
from glassine.insight.tables import format_seconds as format_seconds
from glassine.insight.tables import format_table

Report = Callable[[str, int, int], None]
"""Takes the stage that work is at, how many of its parts are done, and how many there are."""

_QUIET_SECONDS = 5  # between lines of progress in a log


def note(text: str) -> None:
    """Tell the user something that is no part of the result."""
    print(text, file=sys.stderr)


@contextmanager
def progress(stage: str) -> Iterator[Report]:
    """Show that work goes on: on a terminal as a bar that vanishes, elsewhere as a line every few seconds."""
    if not sys.stderr.isatty():
        yield _logger()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(stage, total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def _logger() -> Report:
    last = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            note(f"{stage}: {done:,} of {total:,}" if total > 1 else stage)
            last = time.monotonic()

    return report


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], align: str = "") -> None:
    """Print what `format_table` returns, and a blank line."""
    print(format_table(headings, rows, align), end="\n\n")


def print_json(result: Any) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_plain(result), indent=2))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def describe(value: Any) -> str:
    """Return the type of an input or an output, such as `f32[1, 1000]`."""
    if isinstance(value, np.ndarray):
        return str(TensorType.of(value))
    return "none" if value is None else f"{'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"
