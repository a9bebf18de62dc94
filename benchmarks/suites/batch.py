"""A data set through a model: the rate against a loop over ONNX Runtime, and the memory as the rows grow."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine
from benchmarks.feeds import SMALLEST_VOCABULARY
from benchmarks.judge import Verdict, relative_error
from benchmarks.race import admitted
from benchmarks.sources import ROOT
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import EngineError
from benchmarks.workloads import EVERYTHING

BATCH_ROWS = ("rate", "memory", "formats")

_SHORTEST, _LONGEST, _WIDTH = 8, 128, 384
_FEATURES = 30
_SUFFIXES = ("parquet", "csv", "tsv.gz", "jsonl", "feather")

_SCORE = """
import sys
from benchmarks.probe import _megabytes
from glassine.batch import Predictor, run
predictor = Predictor(sys.argv[1], columns={"x": "f*"}, threads=int(sys.argv[4]))
predictor.model
print(run(predictor, sys.argv[2], sys.argv[3]).seconds, _megabytes("VmHWM"))
"""


def batch(settings: Settings) -> list[Table]:
    """glassine batch against an ONNX Runtime loop (--only rate), and at ten times the rows (memory, formats)."""
    measures = dict(zip(BATCH_ROWS, (_rate, _memory, _formats)))
    with tempfile.TemporaryDirectory() as scratch:
        return [measures[name](settings, Path(scratch)) for name in settings.only or BATCH_ROWS]


def _rate(settings: Settings, scratch: Path) -> Table:
    ours, theirs = engines = [Engine(name, settings.threads) for name in ("glassine", "onnxruntime")]
    table = Table(
        f"Embedding {settings.rows:,} rows of {_SHORTEST} to {_LONGEST} tokens, file to file, loading included; "
        f"rows a second, {settings.conditions}. ONNX Runtime runs every fourth batch, and its time is scaled",
        [Column(ours.label), Column(theirs.label), ratio_column("speed"), Column("error", "{:.1e}".format)],
    )
    with table.row(row := "minilm"):
        model, data = EVERYTHING["minilm-128"].path(), _write_tokens(scratch, settings.rows)
        for engine in engines:
            table.put(row, engine.label, settings.rows / _embed(engine, model, data, scratch / engine.label)[0])
        (_, found), (ids, expected) = (_embeddings(scratch / engine.label) for engine in engines)
        error = relative_error([found[ids]], [expected])
        table.put(row, "error", error)
        if admitted(table, row, ours, Verdict(error, f"its error is {error:.1e}" * (error > 1e-4))):
            table.put_ratio(row, "speed", table.number(row, ours.label), table.number(row, theirs.label))
    return table


def _memory(settings: Settings, scratch: Path) -> Table:
    counts = {f"{rows:,} rows": rows for rows in (settings.rows, 10 * settings.rows)}
    table = Table(
        "Peak resident MB of glassine batch. To save time, the model is a table of embeddings with MiniLM's shapes",
        [*map(count_column, counts), Column("growth", "{:.2f}x".format)],
    )
    with table.row(row := "embedding table"):
        model, engine = _write_small_model(scratch / "small.onnx"), Engine("glassine", settings.threads)
        _embed(engine, model, _write_tokens(scratch, 1), scratch / "warm")  # so that neither run holds the compiler
        for heading, rows in counts.items():
            table.put(row, heading, _embed(engine, model, _write_tokens(scratch, rows), scratch / f"out-{rows}")[1])
        table.put_ratio(row, "growth", *(table.number(row, heading) for heading in reversed(counts)))
    return table


def _formats(settings: Settings, scratch: Path) -> Table:
    import glassine
    from glassine import ir
    from glassine.dtypes import f32

    counts = settings.rows, 10 * settings.rows
    table = Table(
        f"Scoring {counts[0]:,} and {counts[1]:,} rows of {_FEATURES} features and a key with a linear model: "
        "peak resident MB, and seconds from file to file",
        [
            *map(count_column, ("MB", "MB at 10x")),
            Column("MB growth", "{:.2f}x".format),
            *(Column(heading, "{:.2f}".format) for heading in ("s", "s at 10x")),
            Column("s growth", "{:.1f}x".format),
        ],
    )
    model, weights = scratch / "linear.onnx", np.random.default_rng(0).standard_normal((_FEATURES, 2), np.float32)
    glassine.save(ir.trace(lambda x: x @ weights, x=f32["batch", _FEATURES]), model)
    engine = Engine("glassine", settings.threads)

    def score(rows: int, suffix: str) -> list[float]:
        data = _write_features(scratch / f"features-{rows}.{suffix}", rows)
        return _measure(engine, "-c", _SCORE, model, data, f"{data}-out", str(engine.threads))

    score(1, "parquet")  # so that no measured run holds the compiler
    for suffix in _SUFFIXES:
        with table.row(suffix):
            for unit, (small, large) in zip(("s", "MB"), zip(*(score(rows, suffix) for rows in counts))):
                table.put(suffix, unit, small)
                table.put(suffix, f"{unit} at 10x", large)
                table.put_ratio(suffix, f"{unit} growth", large, small)
    return table


def _write_features(path: Path, rows: int) -> Path:
    import pandas as pd

    values = np.random.default_rng(rows).standard_normal((rows, _FEATURES)).round(6)
    frame = pd.DataFrame(values).add_prefix("f").assign(key=[f"{index:08}" for index in range(rows)])
    writers = {
        ".parquet": frame.to_parquet,
        ".csv": partial(frame.to_csv, index=False),
        ".gz": partial(frame.to_csv, index=False, sep="\t", compression={"method": "gzip", "compresslevel": 1}),
        ".jsonl": partial(frame.to_json, orient="records", lines=True),
        ".feather": frame.to_feather,
    }
    writers[path.suffix](path)
    return path


def _write_tokens(folder: Path, rows: int) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, path = np.random.default_rng(rows), folder / f"tokens-{rows}.parquet"
    offsets = np.append(0, np.cumsum(random.integers(_SHORTEST, _LONGEST + 1, rows)))
    ids = random.integers(1000, SMALLEST_VOCABULARY, offsets[-1])
    flat = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    columns = {name: pa.ListArray.from_arrays(offsets, values) for name, values in flat.items()}
    pq.write_table(pa.table({"id": np.arange(rows), **columns}), path)
    return path


def _write_small_model(path: Path) -> Path:
    import glassine
    from glassine import ir, ops
    from glassine.dtypes import i64

    table = np.random.default_rng(0).standard_normal((SMALLEST_VOCABULARY, _WIDTH), np.float32)
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), i64["batch", "length"])
    glassine.save(ir.trace(lambda input_ids, **_: ops.Gather(table, input_ids), **inputs), path)
    return path


def _embed(engine: Engine, model: Path, data: Path, out: Path) -> list[float]:
    return _measure(engine, "-m", "benchmarks.embed", engine.library, model, data, out, str(engine.threads))


def _measure(engine: Engine, *words: str | Path) -> list[float]:
    ended = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True, check=False)
    if ended.returncode:
        reason = " ".join(ended.stderr.strip().splitlines()[-1:])
        raise EngineError(f"on {engine.label} it ended with status {ended.returncode}: {reason}")
    return list(map(float, ended.stdout.split()))


def _embeddings(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    import pyarrow.parquet as pq

    table = pq.read_table(folder).sort_by("id")
    return table["id"].to_numpy(), np.stack(table.columns[-1].to_numpy())
