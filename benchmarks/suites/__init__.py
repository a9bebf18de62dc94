"""The suites. Each is a function from `Settings` to tables.

To add the suite `name`, write `name.py` here with a function `name`, whose docstring is its line in `--help`. The
module may also define:

- `NAME_ROWS`, the names that `--only` takes (default: those of `workloads.EVERYTHING`);
- `NAME_ENGINES`, the names that `--engines` takes (default: those of `engines.LIBRARIES`);
- `SUITES`, its functions, if it has several.

Every module is imported on every run, so it imports large libraries inside its functions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.engines import LIBRARIES, Engine
from benchmarks.workloads import EVERYTHING, Workload

_HELD_TO_AVX2 = {"GLASSINE_TARGET": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


@dataclass(frozen=True)
class Settings:
    """What the command line chose. Where `only` or `libraries` is empty, a suite uses its own default."""

    only: Sequence[str] = ()
    libraries: Sequence[str] = ()
    threads: int = 2
    rounds: int = 3
    avx2: bool = False
    rows: int = 20_000

    def workloads(self, default: Mapping[str, Workload]) -> list[Workload]:
        """The workloads to measure."""
        return [EVERYTHING[name] for name in self.only] or list(default.values())

    def engines(self, default: Sequence[str] = tuple(LIBRARIES)) -> list[Engine]:
        """The engines to measure. ONNX Runtime cannot be held to AVX2, so by default it sits such a race out."""
        libraries = self.libraries or [name for name in default if not (self.avx2 and name == "onnxruntime")]
        return [Engine(name, self.threads, environment=_HELD_TO_AVX2 if self.avx2 else {}) for name in libraries]

    @property
    def conditions(self) -> str:
        """For a table's title."""
        return f"{self.threads} thread{'s' * (self.threads != 1)}{', held to AVX2' * self.avx2}"
