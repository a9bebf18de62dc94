"""Exports one with seeded weights: `python -m benchmarks.architectures NAME dynamo|torchscript fixed|dynamic FILE`."""

import sys
from typing import Any

import torch

from benchmarks.architectures import audio, detection, tables, text, vision, windows
from benchmarks.architectures.weights import seed_weights
from benchmarks.seeded import INPUTS

_BUILDERS = {
    build.__name__.replace("_", "-"): build
    for module in (audio, detection, tables, text, vision, windows)
    for build in module.ARCHITECTURES
}


def export(name: str, exporter: str, sizes: str, target: str) -> None:
    """Write an architecture to `target` as one file."""
    inputs = INPUTS[name]
    feed = inputs.feed(*inputs.sizes)
    torch.manual_seed(0)
    model = _BUILDERS[name]().eval()
    seed_weights(model, tuple(map(torch.from_numpy, feed.values())))

    if sizes == "dynamic":
        feed = inputs.feed(*inputs.other_sizes)  # an example of size 1 would be taken for a constant
    examples = tuple(map(torch.from_numpy, feed.values()))
    axes = dict(inputs.axes) if sizes == "dynamic" else {}
    options: dict[str, Any]
    if exporter == "dynamo":
        shapes = torch.export.ShapesCollection()
        for example in examples:
            shapes[example] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes.dynamic_shapes(model, examples), "external_data": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(feed, axes), "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(model, examples, target, dynamo=exporter == "dynamo", input_names=list(feed), **options)


if __name__ == "__main__":
    export(*sys.argv[1:])
