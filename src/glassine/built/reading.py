"""Open a built file, and choose its code for this CPU."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import Any, TypeAlias

import numpy as np

from glassine.built import records
from glassine.built.container import Blob, Container
from glassine.dtypes import Type
from glassine.errors import UnsupportedError
from glassine.jit import cpu, targets
from glassine.jit.targets import Target
from glassine.runtime.process import pausing_collection
from glassine.runtime.program import Program

Port: TypeAlias = tuple[str, Type | None, np.ndarray | None]
"""The name, the type and the default of an input or an output."""

TARGET_FIELDS = ("name", "triple", "cpu", "features", "lanes", "registers")


class BuiltFile(Container):
    """An open built file. Only what is asked for is checked and decoded."""

    @functools.cached_property
    def targets(self) -> dict[Target, list[dict[str, Any]]]:
        """Each target, with the index's entries for its programs."""
        found = {}
        for entry in self.index["targets"]:
            fields = {name: entry[name] for name in TARGET_FIELDS}
            fields["features"] = tuple(fields["features"])
            found[Target(**fields)] = entry["programs"]
        return found

    @functools.cached_property
    def target(self) -> Target:
        """The best target that this machine runs."""
        if (best := targets.best_of(self.targets)) is None:
            raise UnsupportedError(self._why_none_fits())
        return best

    def executors(self, *, general: bool) -> list[str]:
        """Return the kinds of executor that the usual or the general plan was assembled for."""
        return [entry["executor"] for entry in self.targets[self.target] if entry["general"] == general]

    def program(
        self, *, general: bool, executor: str, threads: int
    ) -> tuple[Program, tuple[Port, ...], tuple[Port, ...]]:
        """Return one of the programs, with its inputs and outputs. So many `threads` may check its weights."""
        entry = next(x for x in self.targets[self.target] if (x["general"], x["executor"]) == (general, executor))
        for package in entry["needs"]:
            if importlib.util.find_spec(package) is None:
                raise UnsupportedError(
                    f"{self.name} passes elements of a type that NumPy lacks through Python; install {package}"
                )
        with pausing_collection():
            program, inputs, outputs = records.read(Blob(*entry["table"]), self, self.target, threads)
        return program, inputs, outputs

    def table(self, name: str) -> Any:
        """Return what `Draft.add_table` stored."""
        return records.read(Blob(*self.index[name]), self)

    def _why_none_fits(self) -> str:
        held = ", ".join(target.full_name for target in self.targets)
        here = [x for x in self.targets if (x.architecture, x.system) == (cpu.architecture(), cpu.SYSTEM)]
        if not here:
            reason, advice = f"this machine is {cpu.architecture()}-{cpu.SYSTEM}", f"{cpu.architecture()}-{cpu.SYSTEM}"
        elif any(map(targets.can_run, here)):
            advice = f"{here[0].architecture}-{cpu.SYSTEM}-{os.environ[targets.SETTING]}"
            reason = f"{targets.SETTING} is {os.environ[targets.SETTING]!r}"
        else:
            lacking = min((cpu.KNOWN.intersection(x.features) - cpu.features() for x in here), key=len)
            reason = f"this CPU lacks, or may not use, {', '.join(sorted(lacking))}"
            advice = f"{cpu.architecture()}-{cpu.SYSTEM}"
        return f"{self.name} has code only for {held}, but {reason}; build it again with the target {advice}"
