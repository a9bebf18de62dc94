"""Show a failing case to the person who has to fix it."""

import re

import numpy as np
import onnx

LONGEST_LIST = 200
"""Longer weights are cut short in the text. `--save` keeps them."""


def report(seed, case, failure, flags=()):
    """Return what went wrong, the model as ONNX text, and the command that finds it again."""
    settings = [f"{name}={value!r}" for name, value in case.options.items()]
    settings += [f"with {case.kernel} forced"] if case.kernel else []
    text = re.sub(rf"(\{{[^{{}}\n]{{{LONGEST_LIST}}})[^{{}}\n]+\}}", r"\1 ...}", onnx.printer.to_text(case.model))
    lines = [f"seed {seed}: {failure.kind}", failure.message, ", ".join(settings), text]
    for index, feed in enumerate(case.feeds):
        lines += (f"run {index}: {name} = {_summary(x)}" for name, x in feed.items())
    return "\n".join([*lines, " ".join([f"PYTHONPATH=tests python -m generator --seed {seed} --count 1", *flags])])


def _summary(x):
    distinct = [str(value) for value in np.unique(x)]
    shown = distinct if len(distinct) <= 6 else [*distinct[:2], "...", *distinct[-2:]]
    return f"{x.dtype}{list(x.shape)} of {', '.join(shown) or 'nothing'}"


def save(case, folder):
    """Write the model, and the inputs of each run."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model, folder / "model.onnx")
    for index, feed in enumerate(case.feeds):
        np.savez(folder / f"run{index}.npz", **feed)
