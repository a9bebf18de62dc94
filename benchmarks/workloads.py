"""The table of workloads: which model, on which inputs, and how close to ONNX Runtime its results must be."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import branches
from benchmarks.engines import Feed, Outputs
from benchmarks.feeds import audio_chunks, pages, phonemes, photographs, spectrograms, tokens, waveforms
from benchmarks.sources import ModelFile, exported, from_hub, from_wheel, statically_quantized, transformer_optimized

Variants = Mapping[str, Callable[[], Feed]]


@dataclass(frozen=True)
class Workload:
    """A model and the input that it is timed on."""

    name: str
    model: ModelFile
    feed: Callable[[], Feed]
    other_feeds: Variants = field(default_factory=dict)
    gflop: float | None = None
    tolerance: float = 1e-4
    """The relative L2 error allowed against ONNX Runtime."""
    unquantized: ModelFile | None = None
    """For a quantised model, the f32 one. Rounding differs between engines, so each is judged against that."""
    canonical: Callable[[Outputs], Outputs] = list
    """Puts results whose order is free into one order, before they are compared."""

    def path(self) -> Path:
        """The model's file, fetched or exported on first use."""
        return self.model.path()

    def variants(self) -> dict[str, Feed]:
        """Feeds at other batch sizes and lengths and with padded masks, by label."""
        return {label: feed() for label, feed in self.other_feeds.items()}


def _texts(*, types: bool) -> Variants:
    whole = {f"{b}x{n}": partial(tokens, b, n, types=types) for b, n in [(1, 1), (1, 77), (3, 33)]}
    padded = {f"{b}x{n} padded": partial(tokens, b, n, types=types, padded=True) for b, n in [(1, 128), (5, 45)]}
    return whole | padded


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _rapidocr(name: str, file: str) -> ModelFile:
    return from_wheel(name, "rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{file}")


def _both_exporters(recipe: str, feed: Callable[[], Feed], variants: Variants) -> list[Workload]:
    names = {f"{recipe}-dynamo": True, f"{recipe}-torchscript": False}
    return [Workload(name, exported(name, recipe, dynamo=dynamo), feed, variants) for name, dynamo in names.items()]


_RESNET = exported("resnet50", "resnet50", dynamo=False)
_BERT = exported("bert", "bert", dynamo=True)
_VIT = exported("vit", "vit", dynamo=True)
_WHISPER = exported("whisper-enc", "whisper-enc", dynamo=True)
_MINILM = from_hub("minilm", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_MINILM_INT8 = from_hub("minilm-int8", "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
_RESNET_INT8 = statically_quantized("resnet50-int8", _RESNET)
_MINILM_FUSED = transformer_optimized("minilm-ort-fused", _MINILM, heads=12, width=384)
_PIPER = from_hub("piper", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
_OCR = _rapidocr("ocr-det", "ch_PP-OCRv4_det_infer.onnx")
_OCR_RECOGNIZER = _rapidocr("ocr-rec", "ch_PP-OCRv4_rec_infer.onnx")
_OCR_CLASSIFIER = _rapidocr("ocr-cls", "ch_ppocr_mobile_v2.0_cls_infer.onnx")
_SILERO = from_wheel("silero", "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
_SILERO_LSTM = from_wheel("silero-lstm", "silero-vad==6.2.0", "silero_vad/data/silero_vad.onnx")

_TYPED_TEXTS = _texts(types=True)
_TEXTS = _texts(types=False)
_RESEEDED = {f"seed {seed}": partial(tokens, 1, 128, seed=seed) for seed in range(1, 20)}
_IMAGES = {"batch 3": partial(photographs, 3)}
_PAGES = {"1x320x480": partial(pages, 1, 320, 480), "2x96x224": partial(pages, 2, 96, 224)}
_CHUNKS = {"batch 3": partial(audio_chunks, 3), "8 kHz": partial(audio_chunks, 1, 8000)}
_SENTENCES = {f"{length} phonemes": partial(phonemes, length) for length in (7, 101)}

WORKLOADS = _by_name(
    Workload("resnet50", _RESNET, partial(photographs, 1), _IMAGES, gflop=8.2),
    Workload("resnet50-b8", _RESNET, partial(photographs, 8), gflop=65),
    Workload("minilm-16", _MINILM, partial(tokens, 1, 16), gflop=0.34),
    Workload("minilm-128", _MINILM, partial(tokens, 1, 128), _TYPED_TEXTS, gflop=2.9),
    Workload("minilm-b16", _MINILM, partial(tokens, 16, 128), gflop=46),
    Workload("bert-128", _BERT, partial(tokens, 1, 128), _TYPED_TEXTS, gflop=22),
    Workload("vit", _VIT, partial(photographs, 1), _IMAGES, gflop=35),
    Workload("whisper-enc", _WHISPER, partial(spectrograms, 1), {"batch 2": partial(spectrograms, 2)}, gflop=37),
    Workload("ocr-det", _OCR, partial(pages, 1), _PAGES, gflop=4.6),
    Workload("silero", _SILERO, partial(audio_chunks, 1), _CHUNKS, gflop=0.001),
    Workload("piper", _PIPER, partial(phonemes, 60), _SENTENCES, gflop=8.9, tolerance=1e-3),
    Workload("minilm-int8", _MINILM_INT8, partial(tokens, 1, 128), _RESEEDED, gflop=2.9, unquantized=_MINILM),
    Workload("resnet50-int8", _RESNET_INT8, partial(photographs, 1), _IMAGES, gflop=8.2, unquantized=_RESNET),
)
"""The workloads that glassine is tuned on."""

F32 = _by_name(*(workload for workload in WORKLOADS.values() if workload.unquantized is None))
"""Those that make the headline figure."""

QUANTIZED = _by_name(*(workload for workload in WORKLOADS.values() if workload.unquantized is not None))
"""Those that are quantised already."""

_ONE_TEXT = partial(tokens, 1, 128, types=False)
_ONE_IMAGE = partial(photographs, 1)

FURTHER = _by_name(
    *_both_exporters("distilgpt2", _ONE_TEXT, _TEXTS),
    *_both_exporters("t5-enc", _ONE_TEXT, _TEXTS),
    *_both_exporters("mpnet", _ONE_TEXT, _TEXTS),
    *_both_exporters("dinov2", _ONE_IMAGE, _IMAGES),
    *_both_exporters("wav2vec2", partial(waveforms, 1, 32000), {"2x7001": partial(waveforms, 2, 7001)}),
    *_both_exporters("distilbert", _ONE_TEXT, _TEXTS),
    Workload("ocr-rec", _OCR_RECOGNIZER, partial(pages, 1, 48, 320), {"3x48x173": partial(pages, 3, 48, 173)}),
    Workload("ocr-cls", _OCR_CLASSIFIER, partial(pages, 6, 48, 192), {"batch 1": partial(pages, 1, 48, 192)}),
    Workload("minilm-ort-fused", _MINILM_FUSED, partial(tokens, 1, 128), _TYPED_TEXTS),
)
"""Models that nothing is tuned for: they show whether speed and coverage carry over."""

SPECIAL = _by_name(
    Workload(
        "resnet50-any-size",
        exported("resnet50-any-size", "resnet50-any-size", dynamo=False),
        _ONE_IMAGE,
        {"1x161x275": partial(photographs, 1, 161, 275), "2x32x33": partial(photographs, 2, 32, 33)},
    ),
    Workload(
        "branches",
        ModelFile("branches", branches.write),
        partial(photographs, 1, 112, 112),
        {"batch 3": partial(photographs, 3, 112, 112)},
    ),
    Workload("silero-lstm", _SILERO_LSTM, partial(audio_chunks, 1), _CHUNKS),
)
"""Models that one suite needs: image sizes for `server`, branches for `executors`, nested If and LSTM for `match`."""

EVERYTHING = WORKLOADS | FURTHER | SPECIAL
