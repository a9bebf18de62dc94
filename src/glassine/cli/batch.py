"""`glassine batch`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from glassine.cli.options import Backend, Json, KeepF32, Padding, Precision, Source, Strict
from glassine.cli.terminal import format_seconds, print_json, progress
from glassine.errors import OptionError


def command(
    source: Source,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A Parquet, CSV, TSV, JSON Lines, Arrow or NPZ file, or a folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The folder of Parquet files to write.")],
    address: Annotated[str | None, Argument(metavar="[ADDRESS]", help="After --ray: the cluster to run on.")] = None,
    maps: Annotated[
        list[str] | None,
        Option("--map", metavar="INPUT=COLUMNS", help="The columns of an input: x=age,income or 'x=f*'. Repeatable."),
    ] = None,
    select: Annotated[
        list[str] | None, Option(metavar="OUTPUT", help="An output to write. Repeatable. Default: all.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column to carry. Repeatable. Default: all but the inputs.")
    ] = None,
    pool: Annotated[
        str | None, Option(metavar="mean|first", help="Reduce [batch, length, width] outputs to embeddings.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The most rows in one run of the model.")] = 32,
    part_rows: Annotated[int | None, Option(min=1, metavar="N", help="Rows in each file. Default: by size.")] = None,
    ray: Annotated[bool, Option("--ray", help="Run on Ray Data: on this machine, unless ADDRESS follows.")] = False,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Ray workers. Default: all that fit.")] = None,
    threads: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: all cores, or on Ray each worker's share of them.")
    ] = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Run a data set through a model. The same command resumes a job that was stopped.

    Rows that cannot be run are set aside in OUT/_rejected, each with its reason.
    """
    from glassine.batch import Predictor, run  # it needs an extra, and --help must not

    if address is not None and not ray:
        raise OptionError(f'"{address}" is one argument too many; several files of data go in one folder')
    compiling: dict[str, Any] = {"threads": threads, "precision": precision, "keep_f32": keep_f32, "backend": backend}
    compiling |= {"strict": strict, "padding": padding}
    predictor = Predictor(
        source, columns=_columns(maps or []), outputs=select, keep=keep, pool=pool, batch_size=batch_size, **compiling
    )
    cluster = (address or "local") if ray else None
    with progress("starting") as report:
        summary = run(predictor, data, output, part_rows=part_rows, ray=cluster, workers=workers, progress=report)

    if json:
        print_json(asdict(summary) | {"output": output})
        return
    if summary.skipped:
        more = f" and {len(summary.skipped) - 3:,} more" if summary.skipped[3:] else ""
        print(f"Skipped files that are not part of the table: {', '.join(summary.skipped[:3])}{more}.")
    if summary.first_error:
        print(f"The rows set aside are in {output / '_rejected'}. The first: {summary.first_error}")
    resumed = f"; an earlier run had done {summary.resumed:,}" if summary.resumed else ""
    counts = f"Read {summary.rows:,} rows: scored {summary.rows - summary.rejected:,}, set aside {summary.rejected:,}"
    print(f"{counts}. Wrote {output} in {format_seconds(summary.seconds)}{resumed}.")


def _columns(maps: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for text in maps:
        name, _, given = text.partition("=")
        if not name or not given:
            raise OptionError(f"--map takes INPUT=COLUMNS, as in x=age,income or 'x=f*', not \"{text}\"")
        if name in columns:
            raise OptionError(f'--map names the input "{name}" twice; list its columns with commas, as in {name}=a,b')
        columns[name] = given
    return columns
