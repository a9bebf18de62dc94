"""Compile a case, run it in every way that must agree, and say what goes wrong."""

import contextlib
import os
from typing import NamedTuple

import numpy as np
from forcing import forced
from plan_check import PlanCheck
from poison import poisoned

import glassine
from generator.judge import Judge, describe, distance
from glassine import onnxio


class Failure(NamedTuple):
    kind: str
    """What went wrong. Shrinking keeps this the same."""
    message: str


def check(case):
    """Return the first `Failure` of a case, or `None`."""
    try:
        with poisoned(), forced(case.kernel) if case.kernel else contextlib.nullcontext():
            return next(_failures(case), None)
    except Exception as error:
        return Failure(type(error).__name__, str(error))


def check_reference(case):
    """Return the first `Failure` of the NumPy references beside ONNX Runtime, or `None`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session, names = ort.InferenceSession(case.model.SerializeToString(), options), case.model.graph.output
        results = [dict(zip((y.name for y in names), session.run(None, feed))) for feed in case.feeds]
        return next(_wrong_results(case, results), None)
    except Exception as error:
        return Failure(type(error).__name__, str(error))


def _failures(case):
    model = glassine.compile(case.model, **case.options)
    given = [{name: x.copy() for name, x in feed.items()} for feed in case.feeds]
    results = [model.run(feed) for feed in given]
    checked = [model.run(feed, observers=[PlanCheck()]) for feed in given]
    for feed, original, found, again in zip(given, case.feeds, results, checked):
        yield from _changes("an input was changed", feed, original)
        yield from _changes("a second run differs", again, found)
        outputs = list(found.items())
        for index, (name, y) in enumerate(outputs):
            if any(np.may_share_memory(y, other) for _, other in (*feed.items(), *outputs[:index])):
                yield Failure("an output is not the caller's own", f"{name} shares memory with another array")
    if case.options.get("precision", "f32") == "f32":
        yield from _wrong_results(case, results)
    if case.is_batched:
        yield from _mixed_samples(case, model, results)


def _wrong_results(case, results):
    judge = Judge(onnxio.read(case.model), case.options.get("strict", False))
    for index, (feed, found) in enumerate(zip(case.feeds, results)):
        for problem in judge.differences(feed, found):
            yield Failure("wrong result", f"run {index}: {problem}")


def _changes(kind, found, wanted, share=0):
    """Yield a failure for each array that is off by more than a `share` of its element."""
    for name, y in wanted.items():
        if found[name].shape != y.shape:
            yield Failure(kind, describe(name, found[name], y, None))
        elif found[name].tobytes() != y.tobytes():
            wrong = distance(found[name], y) > (share and share * np.nan_to_num(abs(y), posinf=0))
            if wrong.any():
                yield Failure(kind, describe(name, found[name], y, wrong))


def _mixed_samples(case, model, results):
    """Change one sample, the size of the batch and the number of threads. No other sample may notice."""

    def rows(arrays, part):
        return {name: x[part].copy() for name, x in arrays.items()}

    share = 0 if case.options.get("precision", "f32") == "f32" else 1e-3
    other = glassine.compile(case.model, **case.options | {"threads": 1 + case.options["threads"] % 3})
    for feed, found in zip(case.feeds, results):
        for odd in (0, 1000, np.nan):
            changed = rows(feed, slice(None))
            for x in changed.values():
                x[0] = odd
            rest = rows(model.run(changed), slice(1, None))
            yield from _changes("a sample depends on another", rest, rows(found, slice(1, None)), share)
        if not any(step.kind == "onednn" for step in model.plan.walk()):  # it picks its kernels by size
            alone = model.run(rows(feed, slice(-1, None)))
            yield from _changes("a sample depends on the size of its batch", alone, rows(found, slice(-1, None)), share)
        yield from _changes("a result depends on the number of threads", other.run(feed), found, share)
