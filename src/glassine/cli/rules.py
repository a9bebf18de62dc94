"""`--passes`: a user's own rules, from a Python file."""

from __future__ import annotations

import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from glassine.errors import OptionError
from glassine.rewrite import Rule, RuleSet

Passes = Annotated[
    list[Path] | None,
    Option("--passes", metavar="FILE.py", help="Run this file and apply the rules that it defines. Repeatable."),
]

_MODULE = "glassine_passes"


def load_passes(files: Sequence[Path] | None) -> RuleSet | tuple[()]:
    """Return each file's `PASSES` or, if it has none, the rules that it defines."""
    passes = RuleSet()
    for file in files or ():
        if not file.is_file():
            raise OptionError(f"--passes takes a Python file, and there is no file {file}")
        try:
            names = runpy.run_path(str(file), run_name=_MODULE)
        except Exception as error:
            raise OptionError(f"{file} failed: {type(error).__name__}: {error}") from error
        own = [x for x in names.values() if isinstance(x, Rule) and x.function.__module__ == _MODULE]
        if not (found := RuleSet(names.get("PASSES", own))):
            raise OptionError(f"{file} defines no rule; make one with glassine.rewrite.rule, or list some as PASSES")
        passes += found
    return passes or ()
