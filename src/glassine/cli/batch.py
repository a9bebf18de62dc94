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
    data: Annotated[Path, Argument(metavar="DATA", help="Parquet (a file or a folder) or NPZ: a column per input.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The folder of Parquet files to write.")],
    address: Annotated[str | None, Argument(metavar="[ADDRESS]", help="After --ray: the cluster to run on.")] = None,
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
    predictor = Predictor(source, outputs=select, keep=keep, pool=pool, batch_size=batch_size, **compiling)
    cluster = (address or "local") if ray else None
    with progress("starting") as report:
        summary = run(predictor, data, output, part_rows=part_rows, ray=cluster, workers=workers, progress=report)

    if json:
        print_json(asdict(summary) | {"output": output})
        return
    resumed = f"; an earlier run had done {summary.resumed:,}" if summary.resumed else ""
    written, took = summary.rows - summary.rejected, format_seconds(summary.seconds)
    print(f"Wrote {written:,} of {summary.rows:,} rows to {output} in {took}{resumed}.")
    if summary.rejected:
        print(f"Set {summary.rejected:,} aside, with the reasons, in {output / '_rejected'}.")
