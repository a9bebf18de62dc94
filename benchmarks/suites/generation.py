"""Unchanged optimum `generate`, as it is and through `python -m glassine.ort`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import Engine
from benchmarks.judge import QUANTIZED_MARGIN, Verdict, relative_error
from benchmarks.race import admitted, alternating
from benchmarks.sources import ROOT, ModelFile, from_optimum, quantized_by_optimum
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError

TOKENS = 32
SPEED, ERROR, PEERS_ERROR = "speed", "error", "onnxruntime's error"
TOLERANCE = 1e-4
"""Of the prompt's logits in f32. In int8 both engines are compared with the f32 model, as in the other suites."""

_LAUNCHERS = {"glassine": ["-m", "glassine.ort"], "onnxruntime": []}
_SETTLING_SECONDS = 0.2
"""ONNX Runtime's threads spin for a while after a run."""


class Case(NamedTuple):
    """An export, the tokens of its prompt if it takes text, and the f32 export that it was quantised from."""

    model: ModelFile
    prompt: int
    unquantized: ModelFile | None = None


def _cases() -> Iterator[tuple[str, Case]]:
    text, speech = "text-generation-with-past", "automatic-speech-recognition-with-past"
    smollm2 = from_optimum("optimum-smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", text)
    for name, model, prompt in (
        ("distilgpt2", from_optimum("optimum-distilgpt2", "distilbert/distilgpt2", text), 16),
        ("smollm2", smollm2, 16),
        ("smollm2-770", smollm2, 770),
        ("whisper-tiny", from_optimum("optimum-whisper-tiny", "openai/whisper-tiny", speech), 0),
    ):
        yield name, Case(model, prompt)
        yield f"{name}-int8", Case(quantized_by_optimum(f"{model.name}-int8", model), prompt, model)


CASES = dict(_cases())
GENERATION_ROWS = tuple(CASES)


def generation(settings: Settings) -> list[Table]:
    """Unchanged optimum generate on ONNX Runtime and on glassine.ort. Needs the extra `integration`."""
    ours, theirs = engines = [Engine(name, settings.threads) for name in _LAUNCHERS]
    errors = [Column(heading, "{:.1e}".format) for heading in (ERROR, PEERS_ERROR)]
    table = Table(
        f"Inside the runtime while optimum generates {TOKENS} tokens, ms, {settings.conditions}",
        [Column(ours.label), Column(theirs.label), ratio_column(SPEED), *errors],
        corner="Model",
    )
    for row in settings.only or CASES:
        with table.row(row), ExitStack() as processes:
            generators = {each.label: processes.enter_context(_serving(CASES[row], each)) for each in engines}
            found, peer = (generate() for generate in generators.values())
            verdict, peers_error = _judge(CASES[row], found, peer, theirs)
            for engine in alternating(engines, settings.rounds):
                time.sleep(_SETTLING_SECONDS)
                table.put_least(row, engine.label, 1e3 * generators[engine.label]()["seconds"])
            table.put(row, ERROR, verdict.error)
            table.put(row, PEERS_ERROR, peers_error)
            if admitted(table, row, ours, verdict):
                table.put_ratio(row, SPEED, table.number(row, theirs.label), table.number(row, ours.label))
    return [table]


def _judge(case: Case, found: dict[str, Any], peers: dict[str, Any], peer: Engine) -> tuple[Verdict, float]:
    """Judge our answer by the peer's in f32, and return the error of the peer's own answer too."""
    exact = peers
    if case.unquantized:
        with _serving(Case(case.unquantized, case.prompt), peer) as generate:
            exact = generate()
    ours, theirs = (relative_error([np.array(x["logits"])], [np.array(exact["logits"])]) for x in (found, peers))
    if not case.unquantized and found["tokens"] != exact["tokens"]:
        return Verdict(ours, "its tokens are not ONNX Runtime's"), theirs
    is_close = ours <= (QUANTIZED_MARGIN * theirs if case.unquantized else TOLERANCE)
    return Verdict(ours, "" if is_close else f"its error is {ours:.1e}"), theirs


@contextmanager
def _serving(case: Case, engine: Engine) -> Iterator[Callable[[], dict[str, Any]]]:
    """Load a model in a process of its own, and give the function that has it generate once."""
    arguments = map(str, (case.model.path(), case.prompt, TOKENS, engine.threads))
    command = [sys.executable, *_LAUNCHERS[engine.library], "-m", "benchmarks.generating", "serve", *arguments]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):

        def generate() -> dict[str, Any]:
            assert process.stdin is not None and process.stdout is not None
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"\n")
            if not (line := process.stdout.readline()):
                log.seek(0)
                reason = " ".join(log.read().strip().splitlines()[-1:])
                raise EngineError(f"on {engine.label} it ended with status {process.wait()}: {reason}")
            answer: dict[str, Any] = json.loads(line)
            if answer["engine"] != engine.library:
                raise EngineError(f"it ran on {answer['engine']}, not on {engine.library}")
            return answer

        yield generate
