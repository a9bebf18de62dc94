"""Seeded inputs that look like the real thing: the same arguments always give the same arrays."""

import numpy as np

from benchmarks.engines import Feed

SAMPLE_RATE = 16000
SMALLEST_VOCABULARY = 28996
VOCABULARY = 8192
"""The rows of an embedding table with seeded weights."""


def tokens(batch: int, length: int, *, padded: bool = False, types: bool = True, seed: int = 0) -> Feed:
    """Token ids and their mask. With `padded`, each row ends early, at a length of its own."""
    random = np.random.default_rng([batch, length, seed])
    lengths = random.integers(max(length // 4, 1), length, (batch, 1)) if padded else np.full((batch, 1), length)
    mask = (np.arange(length) < lengths).astype(np.int64)
    feed = {"input_ids": random.integers(1000, SMALLEST_VOCABULARY, (batch, length)) * mask, "attention_mask": mask}
    return feed | {"token_type_ids": np.zeros_like(mask)} if types else feed


def photographs(batch: int, height: int = 224, width: int = 224) -> Feed:
    """Normalised RGB images with the 1/f spectrum of natural scenes."""
    return {"pixel_values": _pink_noise((batch, 3, height, width))}


def spectrograms(batch: int) -> Feed:
    """Thirty seconds in the range of Whisper's log-mel features."""
    return {"input_features": np.clip(0.4 * _pink_noise((batch, 80, 3000)), -0.7, 1.3)}


def waveforms(batch: int, samples: int) -> Feed:
    """Voiced sound of unit variance."""
    sound = _voice(batch, samples)
    return {"input_values": sound / sound.std()}


def features(batch: int, frames: int, width: int) -> Feed:
    """Normalised spectral features, a row for each frame."""
    return {"features": _pink_noise((batch, frames, width))}


def records(batch: int, numbers: int, categories: int) -> Feed:
    """Rows of a table: standardised numbers, and the ids of categories if it has any."""
    random = np.random.default_rng([batch, numbers, categories])
    feed = {"numbers": random.standard_normal((batch, numbers), np.float32)}
    return feed | {"categories": random.integers(0, VOCABULARY, (batch, categories))} if categories else feed


def audio_chunks(batch: int, rate: int = SAMPLE_RATE) -> Feed:
    """One step of Silero's stream: 32 ms of sound after 4 ms of context, and the recurrent state."""
    state = np.random.default_rng(batch).normal(0, 0.1, (2, batch, 128)).astype(np.float32)
    return {"input": _voice(batch, 36 * rate // 1000, rate), "state": state, "sr": np.array(rate, np.int64)}


def phonemes(length: int) -> Feed:
    """Piper's phoneme ids between its start and end marks. Both noise scales are zero, so speech is repeatable."""
    ids = np.random.default_rng(length).integers(14, 39, (1, length))
    ids[0, 0], ids[0, -1] = 1, 2
    return {"input": ids, "input_lengths": np.array([length], np.int64), "scales": np.array([0, 1, 0], np.float32)}


def pages(batch: int, height: int = 640, width: int = 640) -> Feed:
    """Lines of dark text on paper, scaled to [-1, 1]. A text detector's output on noise is all but zero."""
    from PIL import Image, ImageDraw, ImageFont

    random = np.random.default_rng([batch, height, width])
    words = ["light", "passes", "through", "thin", "paper", "Invoice", "total", "1,024.50", "of", "North", "Road"]
    sheets = []
    for _ in range(batch):
        sheet = Image.new("RGB", (width, height), (245, 243, 236))
        for top in range(8, height - 39, 48):
            font = ImageFont.load_default(int(random.integers(18, 30)))
            line = " ".join(random.choice(words, random.integers(2, 8)))
            ImageDraw.Draw(sheet).text((int(random.integers(10, 60)), top), line, (20, 20, 30), font)
        sheets.append(np.asarray(sheet, np.float32).transpose(2, 0, 1))
    return {"x": np.ascontiguousarray(np.stack(sheets) / 127.5 - 1)}


def _pink_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Noise of unit variance whose amplitude falls with frequency over the last two axes."""
    *_, height, width = shape
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(np.random.default_rng(shape).standard_normal(shape))
    noise = np.fft.irfft2(spectrum / np.maximum(frequency, 1 / max(height, width)), (height, width))
    return np.ascontiguousarray(noise / noise.std(), np.float32)


def _voice(batch: int, samples: int, rate: int = SAMPLE_RATE) -> np.ndarray:
    """Harmonics of a wavering pitch, swelling at the pace of syllables, over a little noise."""
    random = np.random.default_rng([batch, samples])
    time = np.arange(samples) / rate
    pitch = random.uniform(100, 220, (batch, 1)) * (1 + 0.1 * np.sin(2 * np.pi * 3 * time))
    phase = 2 * np.pi * np.cumsum(pitch, axis=1) / rate
    harmonics = sum(np.sin(k * phase) / k for k in range(1, 16))
    loudness = 0.15 + 0.1 * np.cos(2 * np.pi * 4 * time)
    return (loudness * harmonics + random.normal(0, 0.005, (batch, samples))).astype(np.float32)
