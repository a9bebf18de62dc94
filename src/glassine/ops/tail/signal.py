"""Fourier transforms, windows and mel filters. A signal's last axis holds its real part and any imaginary part."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, f32, f64, i64
from glassine.errors import ShapeError
from glassine.ir import Value, agree, fresh, op
from glassine.ir.sizes import normalize_axis, require_at_most, require_equal
from glassine.ops.arithmetic import Max
from glassine.ops.cast import Cast
from glassine.ops.generate import Range
from glassine.ops.nn.arrays import wide
from glassine.ops.spelling import reshape
from glassine.ops.tail._common import or_fresh, scalar, scalar_size, shape_of_rank
from glassine.ops.unary import Cos


def _require_parts(signal: TensorType) -> None:
    if signal.rank < 2:
        raise ShapeError(f"a signal must have at least 2 axes, not {signal.rank}")
    parts = signal.shape[-1]
    require_equal((parts - 1) * (parts - 2), 0, "the last axis of a signal must have size 1 or 2, not {}", parts)


def _to_complex(signal: np.ndarray) -> np.ndarray:
    parts = wide(signal)
    return parts[..., 0] + 1j * parts[..., 1] if signal.shape[-1] == 2 else parts[..., 0]


def _to_parts(spectrum: np.ndarray) -> np.ndarray:
    return np.stack([spectrum.real, spectrum.imag], -1)


def _bins(length: Dim | None, onesided: Any) -> Dim:
    return fresh() if length is None else length // 2 + 1 if onesided else length


@op
def DFT(
    x: TensorType,
    dft_length: TensorType | None = None,
    axis: TensorType | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> TensorType:
    """The discrete Fourier transform along `axis`, cut or zero-padded to `dft_length`.

    A one-sided spectrum is the non-redundant half of a real signal's.
    """
    _require_parts(x)
    to_real = bool(inverse and onesided)
    shape: list[Dim] = [*x.shape[:-1], 1 if to_real else 2]
    along = -2 if axis is None else scalar(axis, "the axis")
    if not isinstance(along, int):
        resized = onesided or dft_length is not None
        return x.with_shape((*(fresh() if resized else size for size in shape[:-1]), shape[-1]))
    along = normalize_axis(along, x.rank)
    if along == x.rank - 1:
        raise ShapeError("the last axis holds the parts of each number and cannot be transformed")
    length: Dim | None
    if dft_length is None:
        length = 2 * (shape[along] - 1) if to_real else shape[along]
        require_at_most(1, length, "the transform must have at least {} point, not {}")
    else:
        length = scalar_size(dft_length, "dft_length", least=1)
    shape[along] = _bins(length, onesided and not inverse)
    return x.with_shape(tuple(shape))


@DFT.reference
def _(
    x: np.ndarray, dft_length: np.ndarray | None = None, axis: np.ndarray | None = None, *, inverse: int, onesided: int
) -> np.ndarray:
    along = (-2 if axis is None else axis.item()) % x.ndim
    length = None if dft_length is None else dft_length.item()
    if inverse and onesided:
        return np.fft.irfft(_to_complex(x), length, along)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(_to_complex(x), length, along)
    return _to_parts(spectrum.take(range(spectrum.shape[along] // 2 + 1), along) if onesided else spectrum)


@op
def STFT(
    signal: TensorType,
    frame_step: TensorType,
    window: TensorType | None = None,
    frame_length: TensorType | None = None,
    *,
    onesided: int = 1,
) -> TensorType:
    """The Fourier transform of each windowed frame of `signal`: [batch, frames, bins, 2]."""
    # PyTorch exports a real signal without the axis for its parts.
    if signal.rank != 2:
        shape_of_rank(signal, 3, "the signal")
        _require_parts(signal)
    batch, samples = signal.shape[:2]
    step = scalar_size(frame_step, "frame_step", least=1)
    length = samples if frame_length is None else scalar_size(frame_length, "frame_length", least=1)
    if window is not None:
        (width,) = shape_of_rank(window, 1, "the window")
        stated = frame_length is not None and length is not None
        length = agree((width, length), "the window's size and frame_length") if stated else width  # type: ignore[arg-type]
    if length is not None:
        require_at_most(length, samples, "a frame of {} samples does not fit in a signal of {}")
    frames = fresh() if length is None or step is None else (samples - length) // step + 1
    return signal.with_shape((batch, frames, _bins(length, onesided), 2))


@STFT.reference
def _(
    signal: np.ndarray,
    frame_step: np.ndarray,
    window: np.ndarray | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int,
) -> np.ndarray:
    samples = _to_complex(np.atleast_3d(signal))
    if window is None:
        window = np.ones(samples.shape[1] if frame_length is None else frame_length.item())
    frames = np.lib.stride_tricks.sliding_window_view(samples, len(window), 1)[:, :: frame_step.item()]
    spectrum = np.fft.fft(frames * window.astype(np.float64))
    return _to_parts(spectrum[..., : len(window) // 2 + 1] if onesided else spectrum)


def _window_type(size: TensorType, dtype: DType | None) -> TensorType:
    return TensorType(dtype or f32, (or_fresh(scalar_size(size, "the size")),))


def _cosine_sum(size: np.ndarray, periodic: int, *coefficients: float) -> np.ndarray:
    count = size.item()
    phase = 2 * np.pi * np.arange(count) / max(count if periodic else count - 1, 1)
    return np.sum([coefficient * np.cos(k * phase) for k, coefficient in enumerate(coefficients)], 0)


def _spelled_cosine_sum(size: Value, periodic: int, dtype: DType | None, *coefficients: float) -> Value:
    count = Cast(reshape(size), to=i64)
    period = Cast(Max(count if periodic else count - 1, 1), to=f64)
    phase = Cast(Range(0, count, 1), to=f64) * (2 * np.pi) / period
    first, *others = coefficients
    waves = [Cos(phase * float(k)) * coefficient for k, coefficient in enumerate(others, 1)]
    return Cast(sum(waves[1:], waves[0] + first), to=dtype or f32)


@op
def HannWindow(size: TensorType, *, output_datatype: DType | None = f32, periodic: int = 1) -> TensorType:
    """0.5 - 0.5 cos(phase), over one period."""
    return _window_type(size, output_datatype)


@HannWindow.reference
def _(size: np.ndarray, *, periodic: int, **_: Any) -> np.ndarray:
    return _cosine_sum(size, periodic, 0.5, -0.5)


@HannWindow.decomposition
def _(size: Value, *, output_datatype: DType | None, periodic: int) -> Value:
    return _spelled_cosine_sum(size, periodic, output_datatype, 0.5, -0.5)


@op
def HammingWindow(
    size: TensorType, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: DType | None = f32, periodic: int = 1
) -> TensorType:
    """alpha - beta cos(phase), over one period."""
    return _window_type(size, output_datatype)


@HammingWindow.reference
def _(size: np.ndarray, *, alpha: float, beta: float, periodic: int, **_: Any) -> np.ndarray:
    return _cosine_sum(size, periodic, alpha, -beta)


@HammingWindow.decomposition
def _(size: Value, *, alpha: float, beta: float, output_datatype: DType | None, periodic: int) -> Value:
    return _spelled_cosine_sum(size, periodic, output_datatype, alpha, -beta)


@op
def BlackmanWindow(size: TensorType, *, output_datatype: DType | None = f32, periodic: int = 1) -> TensorType:
    """0.42 - 0.5 cos(phase) + 0.08 cos(2 phase), over one period."""
    return _window_type(size, output_datatype)


@BlackmanWindow.reference
def _(size: np.ndarray, *, periodic: int, **_: Any) -> np.ndarray:
    return _cosine_sum(size, periodic, 0.42, -0.5, 0.08)


@BlackmanWindow.decomposition
def _(size: Value, *, output_datatype: DType | None, periodic: int) -> Value:
    return _spelled_cosine_sum(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@op
def MelWeightMatrix(
    num_mel_bins: TensorType,
    dft_length: TensorType,
    sample_rate: TensorType,
    lower_edge_hertz: TensorType,
    upper_edge_hertz: TensorType,
    *,
    output_datatype: DType | None = f32,
) -> TensorType:
    """Triangular filters, evenly spaced in mel, that take a one-sided spectrum to `num_mel_bins` bands."""
    scalar_size(sample_rate, "sample_rate", least=1)
    rows = _bins(scalar_size(dft_length, "dft_length"), onesided=True)
    return TensorType(output_datatype or f32, (rows, or_fresh(scalar_size(num_mel_bins, "num_mel_bins"))))


@MelWeightMatrix.reference
def _(*inputs: np.ndarray, **_: Any) -> np.ndarray:
    bands, length, rate, *edges = (x.item() for x in inputs)
    lowest, highest = 2595 * np.log10(1 + np.array(edges, np.float64) / 700)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.where((left < bins) & (bins < right), slopes, 0))
