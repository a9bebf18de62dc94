"""Figures as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], align: str = "") -> str:
    """Return aligned columns, never cut short. `align` has "<" or ">" for each; the default is "<"."""
    cells = [list(headings), *([f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows)]
    formats = [f"{side}{max(map(len, column))}" for side, column in zip(align.ljust(len(headings), "<"), zip(*cells))]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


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
