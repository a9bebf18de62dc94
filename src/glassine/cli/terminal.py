"""How commands speak: results on standard output; notes and progress on standard error."""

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
    """Print aligned columns, never cut short, and a blank line. `align` has "<" or ">" for each; the default is "<"."""
    cells = [list(headings), *([f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(f"{c:{side}{w}}" for c, w, side in zip(row, widths, align.ljust(len(row), "<"))).rstrip())
    print()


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


def format_seconds(seconds: float) -> str:
    """Return a duration to three figures."""
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.0f} {unit}" if seconds * scale >= 99.95 else f"{seconds * scale:#.3g} {unit}"


def format_bytes(count: float) -> str:
    """Return a number of bytes in decimal units."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
