"""The command line: `python -m benchmarks [SUITE]`."""

import argparse
import contextlib
import json
import platform
import sys
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.catalog import find_suites
from benchmarks.chart import bar_chart
from benchmarks.engines import LIBRARIES
from benchmarks.suites import Settings

SUITES = find_suites()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a suite and print its tables. The status is 1 if glassine failed anywhere or a model could not be had."""
    parser = _parser()
    options = parser.parse_args(arguments)
    suite = SUITES[options.suite]
    only = _names(parser, options.only, suite.rows, "workload")
    libraries = _names(parser, options.engines, suite.engines, "engine")
    if min(options.threads, options.rounds, options.rows) < 1:
        parser.error("--threads, --rounds and --rows must be at least 1")
    if options.chart and options.suite not in ("speed", "further"):
        parser.error("--chart draws the suites speed and further")
    for file in filter(None, [options.json, options.chart]):
        if not file.parent.is_dir():
            parser.error(f"cannot write {file}: there is no folder {file.parent}")

    settings = Settings(only, libraries, options.threads, options.rounds, options.avx2, options.rows)
    tables = suite.run(settings)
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
        epilog="suites:\n" + "\n".join(f"  {name:<11}{suite.run.__doc__}" for name, suite in SUITES.items()),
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
    for package in dict.fromkeys([*LIBRARIES, *(name for suite in SUITES.values() for name in suite.engines)]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            setup[package] = metadata.version(package)
    return setup


if __name__ == "__main__":
    sys.exit(main())
