"""Compile the library's C and link it with the generated code, by the toolchain in the `ziglang` package."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from glassine.clib.header import SOURCES
from glassine.errors import OptionError, UnsupportedError
from glassine.jit import cpu
from glassine.jit.compiler import Code
from glassine.jit.targets import Target, parse

SYSTEMS = {".so": "linux", ".dll": "windows", ".dylib": "macos"}
_OLDEST = {"linux": "linux-gnu.2.28", "windows": "windows-gnu", "macos": "macos.11.0"}
"""The oldest release of each system that a library runs on, as Zig names it."""


def require_linker() -> None:
    """Raise an error unless the linker is installed."""
    if importlib.util.find_spec("ziglang") is None:
        raise UnsupportedError("building a C library needs a linker\nhint: pip install 'glassine[clib]'")


def linker_targets(path: Path, targets: Sequence[Target]) -> list[Target]:
    """Return `targets`, best first, for the system that the suffix of `path` means. Short names follow the suffix."""
    system = SYSTEMS[path.suffix]
    for target in targets:
        if target.system not in (system, cpu.SYSTEM):
            raise OptionError(f"a {path.suffix} file is for {system}, but the target is {target.full_name}")
    if len({target.architecture for target in targets}) != 1:
        listed = ", ".join(target.full_name for target in targets)
        raise OptionError(f"a library needs targets of exactly one architecture, not: {listed or 'none'}")
    names = (f"{target.architecture}-{system}-{target.name}" for target in targets)
    return [replace(target, for_linker=True) for target in parse(names)]


def link(folder: Path, name: str, target: Target, codes: Iterable[Code]) -> list[Path]:
    """Link the library `name` in `folder`, which holds the model's own sources. Return the files for the user."""
    for source in SOURCES.iterdir():
        (folder / source.name).write_bytes(source.read_bytes())
    objects = []
    for number, code in enumerate(codes):
        objects.append(f"{number}.o")
        (folder / objects[-1]).write_bytes(code.image)
    (folder / "objects.txt").write_text("\n".join(objects))  # a command line is short on Windows
    (results := folder / "results").mkdir()
    particular = {
        "linux": ["-Xlinker", "-soname", "-Xlinker", name, "-Wl,-z,defs"],
        "windows": ["-Xlinker", "--out-implib", "-Xlinker", f"results/{Path(name).stem}.lib"],
        "macos": ["-install_name", f"@rpath/{name}"],
    }[target.system]
    command = [
        *(sys.executable, "-m", "ziglang", "cc", "-target", f"{target.architecture}-{_OLDEST[target.system]}"),
        *("-shared", "-O2", "-s", "-fvisibility=hidden", *particular),
        *("library.c", "weights.S", "@objects.txt", "-o", f"results/{name}"),
    ]
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}  # or it would keep a copy of the weights
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise UnsupportedError(f"cannot link {name} for {target.architecture}-{target.system}:\n{ended.stderr[-2000:]}")
    return list(results.iterdir())
