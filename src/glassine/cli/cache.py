"""`glassine cache`."""

from __future__ import annotations

import time

import typer

from glassine import cache
from glassine.cli.options import Json
from glassine.cli.terminal import format_bytes, print_json, print_table
from glassine.errors import OptionError

command = typer.Typer(help="List or clear the disk cache of compiled models.", rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, json: Json = False) -> None:
    if context.invoked_subcommand is None:
        show(json)


@command.command("list")
def show(json: Json = False) -> None:
    """List the compiled models, the most recently used first."""
    folder, entries, limit = cache.folder(), cache.entries(), cache.size_limit()
    size = sum(entry.size for entry in entries)
    if json:
        print_json({"folder": folder, "size": size, "limit": limit, "entries": [entry._asdict() for entry in entries]})
        return
    if entries:
        print_table(["Model", "Options", "Size", "Last used"], map(_row, entries), "<<><")
    models = f"{len(entries):,} model{'s' * (len(entries) != 1)}"
    print(f"{models}, {format_bytes(size)} of {format_bytes(limit)}, in {folder}" if folder else "The cache is off.")


@command.command()
def clear() -> None:
    """Remove every compiled model. Those that are running are not disturbed."""
    print(f"Removed {format_bytes(cache.clear())}.")


@command.command()
def path() -> None:
    """Print the cache's folder, which GLASSINE_CACHE sets."""
    if (folder := cache.folder()) is None:
        raise OptionError("the cache has no folder, because GLASSINE_CACHE turns it off")
    print(folder)


def _row(entry: cache.Entry) -> list[str]:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
    return [entry.source, entry.options, format_bytes(entry.size), used]
