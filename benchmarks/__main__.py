"""The command line: `python -m benchmarks [SUITE]`."""

import argparse
import contextlib
import importlib
import json
import platform
import sys
from collections.abc import Callable, Collection, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.chart import bar_chart
from benchmarks.engines import LIBRARIES
from benchmarks.programs import PROGRAMS
from benchmarks.suites import Settings
from benchmarks.suites.apps import apps
from benchmarks.suites.batch import BATCH_ROWS, batch
from benchmarks.suites.decoding import decoding
from benchmarks.suites.insight import insight
from benchmarks.suites.match import match
from benchmarks.suites.optimize import OPTIMIZERS, optimize
from benchmarks.suites.precision import PRECISION_ROWS, precision
from benchmarks.suites.server import SERVER_WORKLOADS, server
from benchmarks.suites.speed import backends, executors, further, quantized, speed
from benchmarks.suites.startup import startup
from benchmarks.table import Table, count_column
from benchmarks.workloads import EVERYTHING


def fetch(settings: Settings) -> list[Table]:
    """Download or export every model now. Other suites do so on first use."""
    table = Table("Models", [count_column("MB")], corner="Model")
    for name, model in {workload.model.name: workload.model for workload in settings.workloads(EVERYTHING)}.items():
        with table.row(name):
            table.put(name, "MB", model.path().stat().st_size / 1e6)
    return [table]


def growth(settings: Settings) -> list[Table]:
    """How the work of the passes grows with the size of the graph."""
    return [importlib.import_module("benchmarks.growth").growth_table()]


SUITES: dict[str, Callable[[Settings], list[Table]]] = {
    suite.__name__: suite
    for suite in (
        speed,
        further,
        quantized,
        precision,
        decoding,
        match,
        startup,
        server,
        executors,
        insight,
        backends,
        optimize,
        apps,
        batch,
        growth,
        fetch,
    )
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a suite and print its tables. The status is 1 if glassine failed anywhere or a model could not be had."""
    parser = _parser()
    options = parser.parse_args(arguments)
    workloads = {"server": SERVER_WORKLOADS, "apps": PROGRAMS, "batch": BATCH_ROWS, "precision": PRECISION_ROWS}.get(
        options.suite, EVERYTHING
    )
    only = _names(parser, options.only, workloads, "workload")
    libraries = _names(parser, options.engines, OPTIMIZERS if options.suite == "optimize" else LIBRARIES, "engine")
    if min(options.threads, options.rounds, options.rows) < 1:
        parser.error("--threads, --rounds and --rows must be at least 1")
    if options.chart and options.suite not in ("speed", "further"):
        parser.error("--chart draws the suites speed and further")
    for file in filter(None, [options.json, options.chart]):
        if not file.parent.is_dir():
            parser.error(f"cannot write {file}: there is no folder {file.parent}")

    settings = Settings(only, libraries, options.threads, options.rounds, options.avx2, options.rows)
    tables = SUITES[options.suite](settings)
    setup = _setup()
    print(*(table.markdown() for table in tables), ", ".join(f"{k} {v}" for k, v in setup.items()), sep="\n\n")
    if options.json:
        report = {"setup": setup, "settings": vars(settings), "tables": [table.as_json() for table in tables]}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(bar_chart(tables[0], [engine.label for engine in settings.engines()]))
    return int(any(not failure.excused for table in tables for failure in table.failures))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Race glassine against its peers on real models. Run it with nothing else running.",
        epilog="suites:\n" + "\n".join(f"  {name:<11}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="speed", choices=SUITES, metavar="SUITE", help="see below (default: speed)")
    add("--only", nargs="+", default=[], metavar="NAME", help="these workloads, separated by commas or spaces")
    add("--engines", nargs="+", default=[], metavar="NAME", help=f"of {', '.join(LIBRARIES)}; onnxslim in optimize")
    add("--threads", type=int, default=Settings.threads, metavar="N", help="for each engine (default: %(default)s)")
    add("--rounds", type=int, default=Settings.rounds, metavar="N", help="turns for each engine (default: %(default)s)")
    add("--rows", type=int, default=Settings.rows, metavar="N", help="of the data in batch (default: %(default)s)")
    add("--avx2", action="store_true", help="hold glassine and OpenVINO to AVX2")
    add("--json", type=Path, metavar="FILE", help="also write the tables as JSON")
    add("--chart", type=Path, metavar="FILE.svg", help="also draw the times as a bar chart")
    return parser


def _names(parser: argparse.ArgumentParser, words: list[str], known: Collection[str], kind: str) -> list[str]:
    names = list(dict.fromkeys(name for word in words for name in word.split(",") if name))
    if unknown := [name for name in names if name not in known]:
        parser.error(f"this suite has no {kind} {', '.join(unknown)}; choose from {', '.join(known)}")
    return names


def _setup() -> dict[str, str]:
    """The processor and the versions that a figure belongs to."""
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    setup = {"CPU": processor or platform.machine(), "Python": platform.python_version()}
    for package in dict.fromkeys([*LIBRARIES, *OPTIMIZERS]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            setup[package] = metadata.version(package)
    return setup


if __name__ == "__main__":
    sys.exit(main())
