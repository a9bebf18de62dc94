"""Programs on libraries that use ONNX Runtime. They know nothing of glassine: `python -m glassine.ort` switches them.

Usage: python -m benchmarks.programs NAME RESULTS.npz [SECONDS]
"""

import shutil
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.feeds import SAMPLE_RATE, pages
from benchmarks.workloads import WORKLOADS

Job = Callable[[], dict[str, np.ndarray]]

_LEAST_RUNS = 3
_SENTENCES = [
    "Light passes through thin paper.",
    "The ferry leaves the north pier at a quarter past seven, unless there is fog.",
    "Nobody rewrites a program just to try another runtime.",
    "She counted the invoices twice, and the total was still one thousand and twenty four.",
]


def rapidocr(scratch: Path) -> Job:
    """Find, straighten and read the lines of a rendered page."""
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    page = np.rint((pages(1)["x"][0].transpose(1, 2, 0) + 1) * 127.5).astype(np.uint8).copy()

    def job() -> dict[str, np.ndarray]:
        boxes, texts, scores = zip(*reader(page)[0])
        return {"boxes": np.array(boxes), "texts": np.array(texts), "scores": np.array(scores)}

    return job


def silero_vad(scratch: Path) -> Job:
    """Find the speech in sentences with pauses between them."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    pause = np.zeros(SAMPLE_RATE, np.float32)
    sound = torch.from_numpy(np.concatenate([part for text in _SENTENCES for part in (pause, _speak(text, scratch))]))
    model = load_silero_vad(onnx=True)

    def job() -> dict[str, np.ndarray]:
        stretches = [(found["start"], found["end"]) for found in get_speech_timestamps(sound, model)]
        return {"stretches": np.array(stretches), "chances": model.audio_forward(sound, SAMPLE_RATE).numpy()}

    return job


def _speak(text: str, scratch: Path) -> np.ndarray:
    if shutil.which("espeak-ng") is None:
        sys.exit("espeak-ng is not installed")
    subprocess.run(["espeak-ng", "-w", scratch / "speech.wav", text], check=True)
    with wave.open(str(scratch / "speech.wav")) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
    return np.interp(np.arange(0, len(samples), rate / SAMPLE_RATE), np.arange(len(samples)), samples).astype("f4")


def piper_tts(scratch: Path) -> Job:
    """Speak four sentences, with both noise scales at zero."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    config = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    voice = PiperVoice.load(WORKLOADS["piper"].path(), config)
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def job() -> dict[str, np.ndarray]:
        chunks = voice.synthesize(" ".join(_SENTENCES), settings)
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return job


def fastembed(scratch: Path) -> Job:
    """Embed 64 passages of many lengths with MiniLM."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import hf_hub_download

    repository = "Xenova/all-MiniLM-L6-v2"
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(hf_hub_download(repository, name), scratch / name)
    (scratch / "model.onnx").symlink_to(WORKLOADS["minilm-128"].path())
    TextEmbedding.add_custom_model(repository, PoolingType.MEAN, True, ModelSource(hf=repository), 384, "model.onnx")
    embedder = TextEmbedding(repository, cache_dir=str(scratch), specific_model_path=str(scratch))
    random = np.random.default_rng(0)
    passages = [" ".join(random.choice(_SENTENCES, random.integers(1, 8))) for _ in range(64)]
    return lambda: {"vectors": np.stack(list(embedder.embed(passages, batch_size=32)))}


PROGRAMS = {program.__name__.replace("_", "-"): program for program in (rapidocr, silero_vad, piper_tts, fastembed)}


def main(name: str, target: str, seconds: str = "2") -> None:
    """Do a program's job once, and then for some `seconds`. Save its results, its timings, and what ran it."""
    with tempfile.TemporaryDirectory() as scratch:
        job = PROGRAMS[name](Path(scratch))
        results, durations = job(), []
        while sum(durations) < float(seconds) or 0 < len(durations) < _LEAST_RUNS:
            began = time.perf_counter()
            job()
            durations.append(time.perf_counter() - began)
    engine = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    np.savez(target, durations=durations, engine=engine, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
