"""From a model to its library: compile for each target, write the tables, and link."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from glassine.api.inputs import Port
from glassine.api.recipe import Compiled, Progress, Recipe
from glassine.clib import features
from glassine.clib.constants import runtime_constants
from glassine.clib.header import DTYPES, header, header_path, prefix_of
from glassine.clib.linker import SYSTEMS, link, linker_targets, require_linker
from glassine.clib.spelling import braces, counted, literal
from glassine.clib.tables import ProgramTable, codes_of, default_table, port_table
from glassine.clib.weights import Weights
from glassine.dtypes import TensorType, string
from glassine.errors import ModelError, OptionError, UnsupportedError
from glassine.jit.compiler import Code
from glassine.jit.targets import Target
from glassine.runtime.program import Compute, GuardFailure

SUFFIXES = tuple(SYSTEMS)
MOST_NAMED = 20


def write_library(recipe: Recipe, path: Path, targets: Sequence[Target], progress: Progress) -> None:
    """Write a shared library and its header. Each replaces an earlier one only when both are complete."""
    if recipe.options.memory_limit is not None:
        raise OptionError("a library takes memory_limit when an instance is made, not when it is built")
    require_linker()
    targets = linker_targets(path, targets)
    try:
        with tempfile.TemporaryDirectory(prefix=".glassine-", dir=path.parent) as name:
            folder = Path(name).absolute()
            with (folder / "weights.bin").open("wb") as file:
                contents = _Contents(Weights(file), features.kinds(targets[0].architecture))
                for target in targets:
                    contents.add(recipe, target, progress)
                contents.write(folder, prefix_of(path))
            progress("linking", 0, 1)
            for result in link(folder, path.name, targets[0], contents.codes.values()):
                os.replace(result, path.with_name(result.name))
            os.replace(folder / "model.h", header_path(path))
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


class _Contents:
    """What a library holds. A program is written down as soon as it is compiled, which frees its weights."""

    def __init__(self, weights: Weights, kinds: list[str]) -> None:
        self.weights, self.kinds = weights, kinds
        self.codes: dict[str, Code] = {}
        self.targets: dict[str, str] = {}
        self.inputs: tuple[Port, ...] = ()
        self.outputs: tuple[Port, ...] = ()

    def add(self, recipe: Recipe, target: Target, progress: Progress) -> None:
        """Add the usual program for a target and, if that assumes anything, the general one."""
        programs = []
        for general in (False, True):
            compiled = recipe.compile_for(target, general=general, progress=progress)
            programs.append(self._program(compiled, general))
            if not _assumes(compiled):
                break
            del compiled
        described = literal(target.name), self.kinds.index(target.name), features.feature_table(target)
        self.targets[target.name] = braces(*described, counted("struct program", programs))

    def _program(self, compiled: Compiled, general: bool) -> str:
        _check(compiled)
        self.inputs, self.outputs = compiled.inputs, compiled.outputs
        self._gather(codes_of(compiled.program))
        ports = [index for index, port in enumerate(compiled.inputs) if general or port.default is None]
        return ProgramTable(compiled.program, self.weights).write(ports)

    def _gather(self, codes: Sequence[Code]) -> None:
        for code in codes:
            if code.symbol not in self.codes:
                self.codes[code.symbol] = code
                self._gather(code.callees)

    def write(self, folder: Path, prefix: str) -> None:
        """Write the files that `c/library.c` includes."""
        ports = (*self.inputs, *self.outputs)
        model = braces(
            counted("glassine_port", map(port_table, self.inputs)),
            counted("glassine_port", map(port_table, self.outputs)),
            counted("struct default_value", (default_table(port, self.weights) for port in self.inputs)),
            counted("struct target", self.targets.values()),
            counted("text", map(literal, self.kinds)),
        )
        self.weights.finish()
        names = " ".join(f"case {dtype.code}: return {literal(dtype.name)};" for dtype in DTYPES)
        data = [
            *(f"extern routine {symbol};" for symbol in self.codes),
            f'static const char *dtype_name(int code) {{ switch (code) {{ {names} }} return "an unknown type"; }}',
            f"static const struct model model = {model};",
        ]
        constants = runtime_constants() | {
            "PUBLIC(name)": f"{prefix}_##name",
            "INPUTS": len(self.inputs),
            "OUTPUTS": len(self.outputs),
            "MOST_AXES": max((x.type.rank for x in ports if isinstance(x.type, TensorType)), default=0),
            "MOST_PROGRAMS": 2,
            "TARGET_NAMES": literal(", ".join(self.targets)),
        }
        texts = {
            "model.h": header(prefix, self.inputs, self.outputs),
            "constants.h": "".join(f"#define {name} {value}\n" for name, value in constants.items()),
            "data.h": "\n".join(data) + "\n",
        }
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8", newline="\n")


def _assumes(compiled: Compiled) -> bool:
    guards = (x.guard for x in compiled.program.requests.values() if isinstance(x, GuardFailure))
    return any(port.default is not None for port in compiled.inputs) or any(guard.assumed for guard in guards)


def _check(compiled: Compiled) -> None:
    """Refuse a program that needs Python, or whose ports C cannot express."""
    _check_ports(compiled.inputs)
    steps = [x.step for x in compiled.program.requests.values() if isinstance(x, Compute)]
    if steps:
        lines = [
            f"  {', '.join(map(str, step.origins)) or step}: {step.detail or 'it runs in NumPy'}" for step in steps
        ]
        more = [f"  and {len(lines) - MOST_NAMED} more"] * (len(lines) > MOST_NAMED)
        hint = "hint: a .glassine file can hold such steps"
        raise UnsupportedError(
            "\n".join(["a C library cannot run these nodes, which need Python:", *lines[:MOST_NAMED], *more, hint])
        )
    _check_ports(compiled.outputs)  # last, since a node that needs Python is the better explanation


def _check_ports(ports: Sequence[Port]) -> None:
    for port in ports:
        if not isinstance(port.type, TensorType) or port.type.known_shape is None or port.type.dtype is string:
            raise UnsupportedError(f"a C library takes and gives only tensors of numbers, of known rank; not {port}")
