"""What bf16 and int8 gain in time and lose in accuracy."""

import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine, Feed
from benchmarks.feeds import pages
from benchmarks.judge import Judge, reference_results, relative_error
from benchmarks.probe import Probe
from benchmarks.race import LEAST_RUNS, ROUND_SECONDS, alternating
from benchmarks.sources import UnavailableError
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import Worker
from benchmarks.workloads import EVERYTHING, Workload

BF16 = {name: EVERYTHING[name] for name in ("resnet50", "minilm-128", "bert-128", "vit", "whisper-enc")}
PRECISION_ROWS = (*BF16, "cosine", "budget")

SENTENCES = Path(__file__).parent.parent / "sentences.txt"
"""Written for this benchmark by a language model, on many subjects and in several registers. It is no public corpus."""

TOLERANCE = 0.02
_PAGES = 8  # half for the search, and half that it never sees


def precision(settings: Settings) -> list[Table]:
    """bf16 against OpenVINO's; int8 embeddings against f32 (--only cosine); an error budget (--only budget)."""
    rows = settings.only or PRECISION_ROWS
    raced = [BF16[row] for row in rows if row in BF16]
    tables = [_bf16(raced, settings)] if raced else []
    return tables + [measure(settings) for row, measure in (("cosine", _cosine), ("budget", _budget)) if row in rows]


def _error_column(heading: str) -> Column:
    return Column(heading, "{:.2e}".format)


def _bf16(workloads: list[Workload], settings: Settings) -> Table:
    pair = replace(settings, libraries=["glassine", "openvino"]).engines()
    ours, theirs = engines = [replace(engine, options={"precision": "bf16"}) for engine in pair]
    errors = {engine.label: f"{engine.library}'s error" for engine in engines}
    columns = [Column(ours.label), Column(theirs.label), ratio_column("speed"), *map(_error_column, errors.values())]
    table = Table(f"bf16, ms, {settings.conditions}; errors against f32", [*columns, ratio_column("error over theirs")])
    for workload in workloads:
        with table.row(row := workload.name), ExitStack() as processes:
            judge, entrants = Judge(workload), {}
            for engine in engines:
                worker = entrants[engine.label] = processes.enter_context(Worker(engine))
                worker.call(Probe.load, str(workload.path()))
                table.put(row, errors[engine.label], judge.examine(worker).error)
            _time(table, row, entrants, judge.feed, settings.rounds)
            table.put_ratio(row, "speed", table.number(row, theirs.label), table.number(row, ours.label))
            table.put_ratio(row, "error over theirs", *(table.number(row, heading) for heading in errors.values()))
    return table


def _time(table: Table, row: str, entrants: dict[str, Worker], feed: Feed, rounds: int) -> None:
    for heading, worker in alternating(list(entrants.items()), rounds):
        durations = worker.call(Probe.timings, feed, ROUND_SECONDS, LEAST_RUNS)
        table.put_least(row, heading, 1e3 * statistics.median(durations))


def _cosine(settings: Settings) -> Table:
    table = Table(
        "Mean-pooled MiniLM embeddings against f32, on model-written sentences",
        [count_column("sentences"), *(Column(heading, "{:.4f}".format) for heading in ("mean cosine", "least cosine"))],
        corner="Model",
    )
    contestants = {
        "glassine int8": (Engine("glassine", settings.threads, {"precision": "int8"}), "minilm-128"),
        "the published int8 file on onnxruntime": (Engine("onnxruntime", settings.threads), "minilm-int8"),
    }
    for row, (engine, workload) in contestants.items():
        with table.row(row), Worker(engine) as worker:
            feeds = _tokenized(SENTENCES.read_text(encoding="utf-8").splitlines())
            expected = reference_results(EVERYTHING["minilm-128"].path(), feeds)
            worker.call(Probe.load, str(EVERYTHING[workload].path()))
            found = worker.call(Probe.results, feeds)
            cosines = [float(_embedding(found[text][0]) @ _embedding(expected[text][0])) for text in feeds]
            table.put(row, "sentences", len(cosines))
            table.put(row, "mean cosine", statistics.mean(cosines))
            table.put(row, "least cosine", min(cosines))
    return table


def _tokenized(sentences: list[str]) -> dict[str, Feed]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    except Exception as error:  # the errors of the hub's HTTP client share no base class
        raise UnavailableError(f"cannot fetch the tokenizer: {error}") from error
    tokenizer.no_padding()
    rows = {text: np.array([tokenizer.encode(text).ids], np.int64) for text in sentences}
    return {
        text: {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for text, ids in rows.items()
    }


def _embedding(states: np.ndarray) -> np.ndarray:
    mean = states[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def _budget(settings: Settings) -> Table:
    from glassine.insight import budget

    counts = [count_column("layers"), count_column("kept in f32")]
    errors = map(_error_column, ("error with none kept", "error on the samples", "error on other pages"))
    table = Table(
        f"bf16 under a budget of {TOLERANCE:.0%}, the worst of {_PAGES // 2} pages of text; ms, {settings.conditions}",
        [*counts, *errors, Column("f32"), Column("bf16"), ratio_column("speed")],
    )
    with table.row(row := "ocr-det"), ExitStack() as processes:
        path = EVERYTHING[row].path()
        feeds = {str(index): {"x": page[np.newaxis]} for index, page in enumerate(pages(_PAGES)["x"])}
        seen, unseen = list(feeds)[: _PAGES // 2], list(feeds)[_PAGES // 2 :]
        found = budget(path, [feeds[label] for label in seen], TOLERANCE, threads=settings.threads)
        table.put(row, "layers", len(found.layers))
        table.put(row, "kept in f32", len(found.keep_f32))

        choices = {"f32": {}, "bf16": {"precision": "bf16", "keep_f32": found.keep_f32}, "all": {"precision": "bf16"}}
        workers = {
            k: processes.enter_context(Worker(Engine("glassine", settings.threads, v))) for k, v in choices.items()
        }
        results = {}
        for heading, worker in workers.items():
            worker.call(Probe.load, str(path))
            results[heading] = worker.call(Probe.results, feeds)
        for column, choice, labels in zip(table.columns[2:], ("all", "bf16", "bf16"), (seen, seen, unseen)):
            table.put(row, column.heading, max(relative_error(results[choice][x], results["f32"][x]) for x in labels))
        _time(table, row, {heading: workers[heading] for heading in ("f32", "bf16")}, feeds["0"], settings.rounds)
        table.put_ratio(row, "speed", table.number(row, "f32"), table.number(row, "bf16"))
    return table
