"""The workloads whose models have seeded weights. `benchmarks.architectures` builds them; this needs no PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.engines import Feed, Outputs
from benchmarks.feeds import VOCABULARY, features, photographs, records, tokens, waveforms
from benchmarks.sources import seeded, statically_quantized
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Inputs:
    """What an architecture is fed."""

    feed: Callable[..., Feed]
    sizes: tuple[int, ...]
    """The arguments of `feed` that it is timed at."""
    other_sizes: tuple[int, ...]
    """Those that a dynamic export is traced and also checked at."""
    axes: Mapping[int, str]
    """The axes of every input that a dynamic export leaves symbolic."""


def _images(side: int, *, any_size: bool = True) -> Inputs:
    if any_size:
        return Inputs(photographs, (1, side, side), (2, side - 32, side + 32), {0: "batch", 2: "height", 3: "width"})
    return Inputs(photographs, (1, side, side), (2, side, side), {0: "batch"})


def _text(batch: int, length: int, *, mask: bool = True) -> Inputs:
    def feed(batch: int, length: int) -> Feed:
        found = tokens(batch, length, padded=batch > 1, types=False)
        ids = {"input_ids": found["input_ids"] % VOCABULARY}
        return found | ids if mask else ids

    return Inputs(feed, (batch, length), (3, 37), {0: "batch", 1: "length"})


def _frames(count: int, width: int) -> Inputs:
    return Inputs(partial(features, width=width), (1, count), (2, count // 2 + 3), {0: "batch", 1: "frames"})


def _sound(samples: int) -> Inputs:
    return Inputs(waveforms, (1, samples), (2, samples // 2 + 161), {0: "batch", 1: "samples"})


def _rows(batch: int, numbers: int, categories: int) -> Inputs:
    return Inputs(partial(records, numbers=numbers, categories=categories), (batch,), (7,), {0: "batch"})


UNTUNED = {
    "convnext": _images(224),
    "swin": _images(224, any_size=False),
    "efficientnet": _images(224),
    "regnet": _images(224),
    "segformer": _images(512),
    "mobilevit": _images(256, any_size=False),
    "poolformer": _images(224),
    "shufflenet": _images(224),
    "densenet": _images(224),
    "mixer": _images(224, any_size=False),
    "diffusion-unet": _images(64),
    "style-transfer": _images(256),
    "ecapa": _frames(300, 80),
    "hifigan": _frames(32, 80),
    "tasnet": _sound(16000),
    "wavlm": _sound(16000),
    "gru-denoiser": _frames(200, 161),
    "deberta": _text(1, 128),
    "modernbert": _text(1, 128),
    "qwen3": _text(1, 64),
    "mobilebert": _text(1, 128),
    "bilstm": _text(8, 64, mask=False),
    "dlrm": _rows(256, 13, 26),
    "dcn": _rows(256, 13, 26),
    "sasrec": _text(16, 50, mask=False),
    "ft-transformer": _rows(64, 14, 8),
    "tabular-resnet": _rows(256, 54, 4),
    "nbeats": _rows(64, 168, 0),
    "deeplab": _images(384),
    "video-resnet": Inputs(photographs, (8, 56, 56), (5, 56, 56), {0: "frames"}),
    "small-image-resnet": _images(32, any_size=False),
    "inception": _images(288),
    "quartznet": _frames(400, 64),
    "dcgan": _rows(4, 100, 0),
}
"""The architectures of the suite `wide`."""

INPUTS = UNTUNED | {
    "yolov8n-300": _images(640),
    "yolov8n-10000": _images(640),
    "mobilenetv2": _images(224, any_size=False),
    "conformer": _frames(500, 80),
    "detr": Inputs(photographs, (1, 480, 640), (1, 353, 417), {2: "height", 3: "width"}),
}


def _workload(architecture: str, exporter: str, sizes: str, name: str = "") -> Workload:
    inputs, name = INPUTS[architecture], name or f"{architecture}-{exporter}-{sizes}"
    others = {"other size": partial(inputs.feed, *inputs.other_sizes)} if sizes == "dynamic" else {}
    return Workload(name, seeded(name, architecture, exporter, sizes), partial(inputs.feed, *inputs.sizes), others)


def _by_class_and_anchor(outputs: Outputs) -> Outputs:
    """Sort detections, since scores that differ only by rounding may come in either order."""
    order = np.lexsort(outputs[0].T)
    return [x[order] for x in outputs]


_PAIRS = (("dynamo", "fixed"), ("torchscript", "dynamic")), (("dynamo", "dynamic"), ("torchscript", "fixed"))
_WIDE = [_workload(name, *variant) for i, name in enumerate(UNTUNED) for variant in _PAIRS[i % 2]]

WIDE = {workload.name: workload for workload in _WIDE}
"""Each architecture twice: once from each exporter, once with fixed and once with dynamic sizes."""

_MOBILENET = _workload("mobilenetv2", "torchscript", "dynamic", "mobilenetv2")
_MOBILENET_INT8 = statically_quantized("mobilenetv2-int8", _MOBILENET.model)
_VARIED = [
    *(
        replace(_workload(name, "torchscript", "fixed", name), canonical=_by_class_and_anchor)
        for name in ("yolov8n-300", "yolov8n-10000")
    ),
    _MOBILENET,
    replace(_MOBILENET, name=_MOBILENET_INT8.name, model=_MOBILENET_INT8, unquantized=_MOBILENET.model),
    _workload("conformer", "dynamo", "dynamic", "conformer"),
    _workload("detr", "torchscript", "dynamic", "detr"),
]

VARIED = {workload.name: workload for workload in _VARIED}
"""Whole models with detection, light convolutions or sizes that are hard to follow."""
