"""The `glassine` command.

Each name in `COMMANDS` is a module here with a function `command`, whose signature and docstring are its help. A
command that raises a `GlassineError` ends with that message on standard error and status 2.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from glassine import __version__
from glassine.errors import GlassineError

COMMANDS = (
    "run",
    "build",
    "inspect",
    "optimize",
    "bench",
    "doctor",
    "profile",
    "check",
    "explain",
    "report",
    "quantize",
    "batch",
    "cache",
)  # fmt: skip

USER_ERROR = 2


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        _application(words[0] if words else "")(words, prog_name="glassine")
    except GlassineError as error:
        _fail(f"{type(error).__name__}: {error}")
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        _fail(f"out of memory: {error}")
    sys.exit(0)


def _application(first_word: str) -> typer.Typer:
    """Return the commands, or only the one that is called, since each imports what it needs."""
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    application.callback()(_glassine)
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}").command
        if isinstance(command, typer.Typer):
            application.add_typer(command, name=name)
        else:
            application.command(name)(command)
    return application


def _print_version(asked: bool) -> None:
    if asked:
        print("glassine", __version__)
        raise typer.Exit


def _glassine(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile ONNX models to native code for this CPU, run them, and see into them."""


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(USER_ERROR)
