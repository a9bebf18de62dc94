"""Results as tables, in Markdown and JSON."""

import statistics
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks.engines import Engine
from benchmarks.sources import UnavailableError
from benchmarks.worker import EngineError


@dataclass(frozen=True)
class Column:
    """A heading, and how to write the numbers under it."""

    heading: str
    format: Callable[[float], str] = lambda value: f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
    averaged: bool = False


def count_column(heading: str) -> Column:
    """A column of whole numbers."""
    return Column(heading, "{:.0f}".format)


def ratio_column(heading: str) -> Column:
    """A column of ratios, with their geometric mean at its foot."""
    return Column(heading, "{:.2f}x".format, averaged=True)


@dataclass(frozen=True)
class Failure:
    """Why a row lacks a result. Only a peer's failure leaves the run a success."""

    row: str
    who: str
    reason: str
    excused: bool


@dataclass
class Table:
    """Rows by name, each of cells by heading. A missing cell stays blank."""

    title: str
    columns: list[Column]
    corner: str = "Workload"
    rows: dict[str, dict[str, float | str]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    def put(self, row: str, heading: str, value: float | str) -> None:
        """Fill one cell."""
        self.rows.setdefault(row, {})[heading] = value

    def number(self, row: str, heading: str) -> float | None:
        """The number in a cell, if it holds one."""
        value = self.rows.get(row, {}).get(heading)
        return None if isinstance(value, str) else value

    def has_failed(self, row: str, heading: str) -> bool:
        """Whether a cell holds a word where a number was due."""
        return isinstance(self.rows.get(row, {}).get(heading), str)

    def put_least(self, row: str, heading: str, value: float) -> None:
        """Keep the smallest of the numbers offered for a cell."""
        best = self.number(row, heading)
        self.put(row, heading, value if best is None else min(best, value))

    def put_ratio(self, row: str, heading: str, numerator: float | None, denominator: float | None) -> None:
        """Fill a cell with a quotient, if both of its terms were measured."""
        if numerator and denominator:
            self.put(row, heading, numerator / denominator)

    def note(self, row: str, engine: Engine, reason: str) -> None:
        """Record a failure of `engine`, to be listed under the table."""
        self.failures.append(Failure(row, engine.label, reason, excused=engine.is_peer))

    @contextmanager
    def attempt(self, row: str, engine: Engine, *headings: str) -> Iterator[None]:
        """Turn an error of `engine` in the block into failed cells: those of `headings`, or its own column's."""
        try:
            yield
        except EngineError as error:
            for heading in headings or [engine.label]:
                self.put(row, heading, "failed")
            self.note(row, engine, str(error))

    @contextmanager
    def row(self, row: str) -> Iterator[None]:
        """Measure a row in the block. If its model or its reference results cannot be had, the whole row fails."""
        self.rows.setdefault(row, {})
        try:
            yield
        except (UnavailableError, EngineError) as error:
            self.put(row, self.columns[0].heading, "failed")
            self.failures.append(Failure(row, "set-up", str(error), excused=False))
        print(*(cell for cell in self._cells(row) if cell), sep="  ", file=sys.stderr)

    def geometric_means(self) -> dict[str, tuple[float, int]]:
        """For each averaged column that has numbers, their geometric mean and how many there are."""
        numbers = {column.heading: self._numbers(column) for column in self.columns if column.averaged}
        return {heading: (statistics.geometric_mean(found), len(found)) for heading, found in numbers.items() if found}

    def markdown(self) -> str:
        """The title, the table with aligned columns, and the failures."""
        grid = [[self.corner, *(column.heading for column in self.columns)], *map(self._cells, self.rows)]
        if means := self.geometric_means():
            grid.append(["Geometric mean", *(self._foot(column, means) for column in self.columns)])
        first, *rest = (max(3, *map(len, cells)) for cells in zip(*grid))
        grid.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
        lines = [_line([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in grid]
        notes = [f"- {f.row}, {f.who}: {textwrap.shorten(f.reason, 400)}" for f in self.failures]
        return "\n\n".join(filter(None, [f"## {self.title}", "\n".join(lines), "\n".join(notes)]))

    def as_json(self) -> dict[str, Any]:
        """The same, unrounded."""
        return {
            "title": self.title,
            "rows": self.rows,
            "geometric_means": {
                heading: {"value": mean, "rows": count} for heading, (mean, count) in self.geometric_means().items()
            },
            "failures": [vars(failure) for failure in self.failures],
        }

    def _numbers(self, column: Column) -> list[float]:
        return [number for row in self.rows if (number := self.number(row, column.heading)) is not None]

    def _cells(self, row: str) -> list[str]:
        values = ((column, self.rows[row].get(column.heading, "")) for column in self.columns)
        return [row, *(value if isinstance(value, str) else column.format(value) for column, value in values)]

    def _foot(self, column: Column, means: dict[str, tuple[float, int]]) -> str:
        if column.heading not in means:
            return ""
        mean, count = means[column.heading]
        return column.format(mean) + ("" if count == len(self.rows) else f" ({count} of {len(self.rows)})")


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
