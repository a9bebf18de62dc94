"""The public header of a library."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from glassine import dtypes
from glassine.api.inputs import Port
from glassine.clib.spelling import literal
from glassine.dtypes import DType

SOURCES = files("glassine.clib") / "c"
DTYPES = sorted(
    (x for x in vars(dtypes).values() if isinstance(x, DType) and x is not dtypes.string), key=lambda x: x.code
)


def header_path(library: Path) -> Path:
    """Return where the header of a library goes: `libm.so` and `m.dll` both have `m.h`."""
    return library.with_name(f"{library.stem.removeprefix('lib') or library.stem}.h")


def prefix_of(library: Path) -> str:
    """Return the identifier that the names of a library's functions begin with."""
    name = re.sub(r"\W", "_", header_path(library).stem, flags=re.ASCII)
    return name if name[0].isalpha() else f"model_{name}"


def header(prefix: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
    """Return the text of the header."""
    enumerators = ",\n".join(f"    GLASSINE_{dtype.name.upper()} = {dtype.code}" for dtype in DTYPES)
    ports = [
        f" * {side} {index}: {literal(port.name)}, {literal(str(port.type))[1:-1]}"
        + ", with a default" * (port.default is not None)
        for side, listed in (("input", inputs), ("output", outputs))
        for index, port in enumerate(listed)
    ]
    types = (SOURCES / "types.h").read_text("utf-8").replace("@DTYPES@", enumerators)
    fields = {"NAME": prefix, "TYPES": types, "PORTS": "\n".join(ports)}
    return re.sub("@([A-Z]+)@", lambda found: fields[found[1]], (SOURCES / "interface.h").read_text("utf-8"))
