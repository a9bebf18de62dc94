"""Seeded random models, on which the compiled backend must agree with the reference.

    python tests/conformance/random_models.py FIRST COUNT [--against onnxruntime]

tries COUNT seeds and prints each that fails, with its model. With `--against`, the reference itself is on trial.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import onnx

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from conformance.model_builder import Builder
from conformance.recipes import RECIPES

import glassine

RUNS = 3
NUDGE = 1e-5
"""How far, relatively, to move inputs and weights to learn how much of a difference rounding can explain."""
NUDGES = 12


def generate(seed):
    """Return a model of a few to a few dozen nodes, and feeds for it."""
    builder = Builder(seed)
    wanted = builder.between(1, 12)
    while len(builder.nodes) < wanted:
        builder.attempt(builder.choose(*RECIPES))
    return builder.model(), [builder.feed() for _ in range(RUNS)]


def distance(a, b):
    """Return how far apart each pair of elements is. An infinity or a NaN is infinitely far from all but itself."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(abs(a.astype(np.float64) - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def tolerance(expected):
    if expected.dtype.kind != "f":
        return 0
    sizes = np.nan_to_num(abs(expected.astype(np.float64)), posinf=0)
    return 1e-4 * sizes + 1e-5 * max(sizes.max(initial=0), 1)


def nudged_results(model, feed):
    """Return the reference's results when every float that a node computes with is slightly off.

    Nudging the inputs alone would not do: a saturated Tanh hides them, yet may itself round to either side of a Floor.
    Each element gets a nudge of its own, so that two which are all but tied may change places.
    """
    numbers, results = np.random.default_rng(0), []
    typed = onnx.shape_inference.infer_shapes(model).graph
    floats = {v.name for v in (*typed.value_info, *typed.output) if v.type.tensor_type.elem_type == 1}
    for _ in range(NUDGES):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        del copy.graph.node[:]
        for node in model.graph.node:
            copy.graph.node.append(node)
            added = copy.graph.node[-1]
            for index, name in enumerate(node.output):
                if name in floats and node.op_type not in ("Floor", "Ceil", "Round", "Sign", "Cast"):
                    added.output[index] = f"{name}_exact"
                    span = {"low": 1 - NUDGE, "high": 1 + NUDGE, "seed": numbers.uniform()}
                    draws = onnx.helper.make_node("RandomUniformLike", [f"{name}_exact"], [f"{name}_nudge"], **span)
                    copy.graph.node.append(draws)
                    copy.graph.node.append(onnx.helper.make_node("Mul", [f"{name}_exact", f"{name}_nudge"], [name]))
        moved = {
            name: np.asarray(x * (1 + NUDGE * numbers.uniform(-1, 1, x.shape)), x.dtype) if x.dtype.kind == "f" else x
            for name, x in feed.items()
        }
        results.append(glassine.compile(copy, backend="reference").run(moved))
    return results


def differences(model, feed, actual, expected):
    """Describe each output that differs by more than rounding explains.

    Where the model is ill-conditioned or a value sits on a step, nudges move the reference too, and excuse as much.
    """
    nudged = None
    for name, wanted in expected.items():
        found = actual[name]
        if (found.dtype, found.shape) == (wanted.dtype, wanted.shape):
            gap = distance(found, wanted)
            if (gap <= tolerance(wanted)).all():
                continue
        nudged = nudged or nudged_results(model, feed)
        if found.dtype == wanted.dtype and any(other[name].shape != wanted.shape for other in nudged):
            continue  # even its size hangs on rounding
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            yield f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            continue
        spread = np.max([distance(other[name], wanted) for other in nudged], 0)
        if (wrong := np.argwhere(np.atleast_1d(gap > tolerance(wanted) + 4 * spread))).size:
            at = tuple(wrong[0].tolist())[: wanted.ndim]
            yield f"{name}{list(at)} is {found[at]}, not {wanted[at]}; {len(wrong)} of {wanted.size} elements differ"


def compiled(model):
    return glassine.compile(model).run


def onnxruntime(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    return lambda feed: dict(zip((y.name for y in model.graph.output), session.run(None, feed)))


def check(seed, engine=compiled):
    """Return what goes wrong with this seed's model, with the model's text, or `None` if nothing does."""
    model, feeds = generate(seed)
    stage, problems = "compiling", []
    try:
        reference, run = glassine.compile(model, backend="reference"), engine(model)
        for index, feed in enumerate(feeds):
            stage = f"run {index} on { ({name: x.shape for name, x in feed.items()}) }"
            if problems := list(differences(model, feed, expected=reference.run(feed), actual=run(feed))):
                break
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
    if not problems:
        return None
    text = [line if len(line) < 400 else line[:400] + " ..." for line in onnx.printer.to_text(model).splitlines()]
    return "\n".join([f"seed {seed}, {stage}:", *problems, *text])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--against", choices=["onnxruntime"])
    arguments = parser.parse_args()
    failed = []
    for seed in range(arguments.first, arguments.first + arguments.count):
        if report := check(seed, onnxruntime if arguments.against else compiled):
            print(report, end="\n\n", flush=True)
            failed.append(seed)
    print(f"{len(failed)} of {arguments.count} models failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
