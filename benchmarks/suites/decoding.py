"""A 4-bit language model: how fast it reads and writes, and how far its logits are from the f32 model's."""

import statistics
from contextlib import ExitStack

import numpy as np

from benchmarks import decoders
from benchmarks.engines import Engine
from benchmarks.judge import QUANTIZED_MARGIN, relative_error
from benchmarks.race import alternating
from benchmarks.sources import built_for_decoding
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import Worker

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZED = built_for_decoding("smollm2-int4", REPOSITORY, "int4")
UNQUANTIZED = built_for_decoding("smollm2", REPOSITORY, "fp32")
PROMPT, TOKENS = 128, 64
SPEEDUP = "over onnxruntime"

_TEXT = """The ferry left the harbour a little after six, when the fog had begun to lift. Most of the passengers stayed
inside, drinking tea and reading the morning papers, but a few stood at the rail to watch the town grow smaller. Among
them was a surveyor who had been sent to measure the northern island, which no one had mapped for ninety years. She
carried two notebooks, a level, and a letter for the keeper of the lighthouse. The crossing took four hours. On the way
the captain explained that the tides there were unusual: twice a month the water fell so low that one could walk to the
next island across the sand, provided that one came back before noon. He had seen three carts lost that way, and one
piano. The surveyor wrote this down, although it was not the kind of fact that her office collected. When they landed,
the keeper was waiting on the pier with a horse, a lantern and a list of the things that had gone wrong since winter.
The roof leaked, the well had turned salty, and the goats had eaten the only copy of the old chart."""


def decoding(settings: Settings) -> list[Table]:
    """SmolLM2 in 4 bits against ONNX Runtime: tokens a second, and logit errors."""
    engines = [engine for engine in settings.engines(decoders.DECODERS) if engine.library in decoders.DECODERS]
    title = f"SmolLM2-135M in 4 bits, tokens a second, {settings.conditions}"
    speeds = Table(title, [*(count_column(engine.label) for engine in engines), ratio_column(SPEEDUP)], corner="Phase")
    columns = [Column(engine.label, "{:.4f}".format) for engine in engines]
    errors = Table("Relative L2 error of the logits against the f32 model", columns, corner="Phase")
    rows = f"prompt of {PROMPT}", f"decode of {TOKENS}"

    with speeds.row(rows[0]), ExitStack() as processes:
        path, ids = str(QUANTIZED.path()), _token_ids()
        with Worker(Engine("onnxruntime")) as worker:
            worker.call(decoders.load, str(UNQUANTIZED.path()), len(ids))
            exact = worker.call(decoders.read, ids, PROMPT)
        entrants = []
        for engine in engines:
            with speeds.attempt(rows[0], engine):
                worker = processes.enter_context(Worker(engine))
                worker.call(decoders.load, path, len(ids))
                found = worker.call(decoders.read, ids, PROMPT)
                errors.put(rows[0], engine.label, relative_error([found.prompt_logits], [exact.prompt_logits]))
                errors.put(rows[1], engine.label, relative_error([found.token_logits], [exact.token_logits]))
                entrants.append((engine, worker))
        for engine, worker in alternating(entrants, settings.rounds):
            with speeds.attempt(rows[0], engine):
                found = worker.call(decoders.read, ids, PROMPT)
                for row, rate in zip(rows, (PROMPT / found.prompt_seconds, 1 / statistics.median(found.token_seconds))):
                    speeds.put(row, engine.label, max(rate, speeds.number(row, engine.label) or 0))

    for row in rows:
        speeds.put_ratio(row, SPEEDUP, speeds.number(row, "glassine"), speeds.number(row, "onnxruntime"))
        ours, theirs = errors.number(row, "glassine"), errors.number(row, "onnxruntime")
        if ours and theirs and ours > QUANTIZED_MARGIN * theirs:
            errors.note(row, Engine("glassine"), f"over {QUANTIZED_MARGIN} times ONNX Runtime's error")
    return [speeds, errors]


def _token_ids() -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    return np.array(tokenizer.encode(" ".join(_TEXT.split())).ids[: PROMPT + TOKENS], np.int64)
