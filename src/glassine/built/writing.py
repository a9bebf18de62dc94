"""Fill a built file with programs, and give it its name only when it is whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from glassine.built import records
from glassine.built.container import Writer
from glassine.built.reading import TARGET_FIELDS, Port
from glassine.dtypes import MapType, OptionalType, SequenceType, TensorType, Type
from glassine.errors import ModelError
from glassine.jit.targets import Target
from glassine.runtime.plan import PythonStep
from glassine.runtime.program import Program


class Draft:
    """A built file that is being written. What it is given goes to the disk at once."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._targets: dict[Target, dict[str, Any]] = {}
        self.index: dict[str, Any] = {"targets": []}

    def add_program(
        self, target: Target, program: Program, inputs: Sequence[Port], outputs: Sequence[Port], *, general: bool
    ) -> None:
        """Store a program. A CPU gets the first target that it can run, in the order in which they were first added."""
        if target not in self._targets:
            self._targets[target] = {**{name: getattr(target, name) for name in TARGET_FIELDS}, "programs": []}
            self.index["targets"].append(self._targets[target])
        seen = [port[1] for port in (*inputs, *outputs)]
        for step in program.steps:
            names = (*step.inputs, *step.outputs) if isinstance(step, PythonStep) else ()
            seen += [program.slots[name].type for name in names if name and name in program.slots]
        entry = {
            "general": general,
            "executor": program.plan.executor,
            "needs": ["ml_dtypes"] * any(map(_needs_ml_dtypes, seen)),
            "table": records.write((program, tuple(inputs), tuple(outputs)), self._writer),
        }
        self._targets[target]["programs"].append(entry)

    def add_table(self, name: str, root: object) -> None:
        """Store values that only a tool reads."""
        self.index[name] = records.write(root, self._writer)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Yield a draft, which takes the place of `path` if the block ends well. Models that run the old file go on."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise ModelError(f"cannot write {path}: it is not a regular file")
    part = final.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with part.open("xb") as file:
            writer = Writer(file)
            yield (draft := Draft(writer))
            writer.finish(draft.index)
            file.flush()
            os.fsync(file.fileno())
        part.replace(final)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            part.unlink()


def _needs_ml_dtypes(given: Type | None) -> bool:
    if isinstance(given, SequenceType | OptionalType | MapType):
        return _needs_ml_dtypes(given.element)
    return isinstance(given, TensorType) and records.needs_ml_dtypes(given.dtype)
