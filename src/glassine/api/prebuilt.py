"""A built file in the place of a recipe: it gives a model its programs, and compiles nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from glassine.api.inputs import Compiled, Port
from glassine.api.options import Options
from glassine.built.reading import BuiltFile
from glassine.errors import OptionError, UnsupportedError

if TYPE_CHECKING:
    from glassine.runtime import Program
    from glassine.runtime.failures import AssumptionFailed

_RUN_OPTIONS = ("threads", "memory_limit", "executor")
"""The options that are chosen when a file is opened. All others are fixed when it is built."""
_KEPT_BYTES = 16 << 20
"""A pickle holds a file no larger than this, and the path of any other."""


def stored_options(options: Options) -> dict[str, Any]:
    """Return the options that a built file fixes, as JSON holds them."""
    fixed = {name: x for name, x in vars(options).items() if name not in (*_RUN_OPTIONS, "passes", "target")}
    stored: dict[str, Any] = json.loads(json.dumps(fixed, default=_as_json))
    return stored


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)


class Prebuilt:
    """An open built file, and the options that its model runs with."""

    def __init__(self, source: Path | bytes, given: Options, defaults: Mapping[str, Any]) -> None:
        self.file = file = BuiltFile(source)
        self._path = source if isinstance(source, Path) else None
        stored = {name: file.index["options"].get(name, defaults[name]) for name in stored_options(given)}
        for name, value in stored_options(given).items():
            if value and value not in (defaults[name], stored[name]):
                raise OptionError(
                    f"{file.name} was built with {name}={stored[name]!r}; build it again for {name}={value!r}"
                )
        if given.passes:
            raise OptionError(f"{file.name} is compiled already; give the passes to glassine.build")
        stored["keep_f32"] = tuple(stored["keep_f32"])
        self.options = replace(given, **stored, target=file.target)
        if given.executor not in ("auto", *(kinds := file.executors(general=False))):
            raise OptionError(
                f"{file.name} was built with executor={kinds[0]!r}; build it again for executor={given.executor!r}"
            )

    def build(self, *, general: bool) -> Compiled:
        """Return the plan that assumes the common case, or the `general` one that assumes nothing."""
        options, kinds = self.options, self.file.executors(general=general)
        wanted = options.executor if options.executor != "auto" else "dag" if options.threads > 1 else "serial"
        executor = wanted if wanted in kinds else kinds[0]
        program, inputs, outputs = self.file.program(general=general, executor=executor, threads=options.threads)
        return Compiled(program, tuple(Port(*port) for port in inputs), tuple(Port(*port) for port in outputs))

    def fall_back(self, failed: AssumptionFailed) -> Program:
        """Return the general program after a failed assumption."""
        return self.build(general=True).program

    def graph(self) -> NoReturn:
        """Raise an error: the file has no graph."""
        raise UnsupportedError(
            f"this needs the model's graph, which {self.file.name} does not hold; use the model that it was built from"
        )

    def digest(self) -> str:
        """Return a text that identifies the file's contents."""
        return self.file.header.hex()

    def pickled(self) -> tuple[str | bytes, str, dict[str, Any]]:
        """Return the file's bytes or its path, its digest, and the options that it was opened with."""
        is_kept = self._path is None or len(self.file.data) <= _KEPT_BYTES
        options = {name: getattr(self.options, name) for name in _RUN_OPTIONS}
        return self.file.data.tobytes() if is_kept else str(self._path), self.digest(), options
