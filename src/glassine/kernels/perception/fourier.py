"""Fourier transforms of any length. Each lane of a vector works on a signal of its own.

A length with only small factors takes Stockham's algorithm. Any other becomes a convolution whose length is a power of
two, by Bluestein's.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f64, i64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    Variable,
    at_most,
    cases,
    kernel,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
    vector,
    when,
)
from glassine.jit.control import forever, unravel
from glassine.jit.math import cos, sin
from glassine.jit.numbers import Index
from glassine.kernels.traversal import wide

_RADICES = (13, 11, 7, 5, 3, 4, 2)

_LONG = 1 << 14
"""Longer signals are taken four at a time, which bounds a task's scratch."""


@dataclass(frozen=True)
class _Complex:
    real: Number
    imag: Number

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: _Complex) -> _Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return _Complex(a.intrinsic("fmuladd", c, -(b * d)), a.intrinsic("fmuladd", d, b * c))

    def scaled(self, factor: Number | float) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imag)

    def turned(self) -> _Complex:
        """Return the product with -i."""
        return _Complex(self.imag, -self.real)


def _read(x: Tensor, index: Index) -> _Complex:
    """Load from a table, [index, part], or from signals, [index, part, lane]."""
    lane = [Lanes(0, width) for width in x.shape[2:]]
    return _Complex(x[index, 0, *lane], x[index, 1, *lane])


def _write(y: Tensor, index: Index, value: _Complex) -> None:
    lane = [Lanes(0, width) for width in y.shape[2:]]
    y[index, 0, *lane], y[index, 1, *lane] = value.real, value.imag


@dataclass(frozen=True)
class Tables:
    """What a transform of one length needs. Each table is [index, part]."""

    length: Dim
    roots: Tensor
    """The roots of unity for Stockham's algorithm, with room to spare if the length is not fixed."""
    chirp: Tensor | None = None
    response: Tensor | None = None
    """The spectrum of the chirp's conjugate, over the number of roots."""

    def size(self) -> Index:
        """Return the number of roots."""
        if isinstance(self.length, int):
            return int(self.roots.shape[0])
        size = variable(1)
        with forever() as leave:
            leave(size >= 2 * self.length - 1)
            size.set(size * 2)
        return size.snapshot()


def _factors(length: int) -> list[int]:
    """Return the radices that divide `length`, as the passes take them out."""
    radix = next((radix for radix in _RADICES if length % radix == 0), None)
    return [] if radix is None else [radix, *_factors(length // radix)]


def fixed_tables(length: int) -> list[np.ndarray]:
    """Return the arrays of the `Tables` for a length that is known."""
    size = length if math.prod(_factors(length)) == length else 1 << (2 * length - 2).bit_length()
    tables = [np.exp(-2j * np.pi * np.arange(size) / size)]
    if size != length:
        chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
        wrapped = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]])
        tables += [chirp, np.fft.fft(wrapped.conj()) / size]
    return [np.stack([table.real, table.imag], -1) for table in tables]


@kernel
def fill_tables(length: Dim, roots: Out, chirp: Out, response: Out) -> None:
    """Compute the `Tables` for a length that only the run knows. `roots` and `response` have room for four times it."""
    size, dtype = Tables(length, roots).size(), roots.dtype
    work, side = scratch(dtype, 2, roots.shape[0], 2), variable(0)

    def root(turn: Number, whole: Index) -> _Complex:
        angle = turn.to(f64) * (-2 * math.pi) / whole
        return _Complex(cos(angle).to(dtype), sin(angle).to(dtype))

    for t in loop(size):
        _write(roots, t, root(t, size))
        work[0, t, 0] = work[0, t, 1] = 0.0
    for t in loop(length):
        _write(chirp, t, value := root(t * t % (2 * length), 2 * length))
        for place in (t, (size - t) % size):
            _write(work[0], place, value.conjugate().scaled(1.0 / number(size, dtype)))
    _stockham(work, side, roots, size)
    for t in loop(size):
        _write(response, t, _read(work[side], t))


def _butterfly(a: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of two, four or an odd number of values."""
    radix = len(a)
    if radix == 2:
        return [a[0] + a[1], a[0] - a[1]]
    if radix == 4:
        even, odd = _butterfly(a[::2]), _butterfly(a[1::2])
        return [even[0] + odd[0], even[1] + odd[1].turned(), even[0] - odd[0], even[1] - odd[1].turned()]
    half = range(1, radix // 2 + 1)
    sums, differences = [a[j] + a[-j] for j in half], [a[j] - a[-j] for j in half]
    result = [sum(sums, a[0])] * radix
    # The cosines add up to -1/2, so the first value can come off beforehand. A constant then leaves exact zeros.
    centred = [term - (a[0] + a[0]) for term in sums]
    for k in half:
        roots = [cmath.exp(2j * math.pi * j * k / radix) for j in half]
        first, *others = (term.scaled(root.real) for term, root in zip(centred, roots))
        cosines = sum(others, first)
        first, *others = (term.scaled(root.imag) for term, root in zip(differences, roots))
        sines = sum(others, first).turned()
        result[k], result[-k] = cosines + sines, cosines - sines
    return result


def _stockham(work: Tensor, side: Variable, roots: Tensor, size: Index) -> None:
    """Transform work[side]. Each pass writes the other side, and `side` follows."""
    radices = list(dict.fromkeys(_factors(size))) if isinstance(size, int) else [4, 2]
    if not radices:
        return
    left, done = variable(size), variable(1)
    with forever() as leave:
        leave(left <= 1)
        chosen = number(radices[-1])
        for radix in radices[-2::-1]:
            chosen = select(left % radix == 0, radix, chosen)
        source, result, stride = work[side], work[1 - side], done.snapshot()
        for radix in cases(chosen, radices):
            rest = left // radix
            for p in loop(rest):
                twiddles = [_read(roots, k * p * stride) for k in range(1, radix)]
                for q in loop(stride):
                    first, *others = _butterfly([_read(source, q + stride * (p + j * rest)) for j in range(radix)])
                    for k, value in enumerate((first, *(a * b for a, b in zip(others, twiddles)))):
                        _write(result, q + stride * (radix * p + k), value)
            left.set(rest)
            done.set(stride * radix)
        side.set(1 - side)


def _starts(x: Tensor, signals: Sequence[tuple[Index, ...]]) -> tuple[Tensor, Number]:
    """Return `x` as [offset, time, part], and the offsets of `signals`."""
    offsets = vector([sum(i * stride for i, stride in zip(at, x.strides)) for at in signals], i64)
    return replace(x, shape=(1, *x.shape[-2:]), strides=(1, *x.strides[-2:])), offsets


@kernel
def transform(x: In, window: In | None, y: Out, tables: Tables, inverse: bool) -> None:
    """y = the first bins of the transform of window · x, cut or padded. Both are [*signals, time, parts].

    If `y` is real, `x` is the first half of a symmetric spectrum.
    """
    *batch, given, parts = x.shape
    length, count, room, is_real = tables.length, dims.prod(batch), tables.roots.shape[0], y.shape[-1] == 1
    width = min(wide(count, 1), 4 if dims.estimate(length) > _LONG else target().lanes * 4 // x.dtype.itemsize)
    work, zero = scratch(x.dtype, 2, room, 2, width), number(0.0, x.dtype)
    for task in parallel(dims.ceildiv(count, width), cost=100 * room):
        # Lanes past the last signal repeat it.
        signals = [unravel(at_most(number(task) * width + lane, count - 1), batch) for lane in range(width)]
        (source, reads), (result, writes) = _starts(x, signals), _starts(y, signals)
        size, side = tables.size(), variable(0)
        for t in loop(size):
            t = number(t)
            mirrored = is_real and 2 * t > length
            at = select(mirrored, length - t, t)
            _write(work[0], t, _Complex(zero, zero))
            with when((t < length) & (at < given)):
                value = _Complex(source[reads, at, 0], source[reads, at, 1] if parts == 2 else zero)
                if inverse:  # the inverse is the conjugate of the transform of the conjugate
                    value = _Complex(value.real, select(mirrored, value.imag, -value.imag))
                if window is not None:
                    value = value.scaled(window[t])
                _write(work[0], t, value if tables.chirp is None else value * _read(tables.chirp, t))
        for turn in loop(1 if tables.response is None else 2):
            _stockham(work, side, tables.roots, size)
            if tables.response is not None:
                with when(turn == 0):
                    for t in loop(size):
                        _write(work[side], t, (_read(work[side], t) * _read(tables.response, t)).conjugate())
        for t in loop(y.shape[-2]):
            value = _read(work[side], t)
            if tables.chirp is not None:
                value = value.conjugate() * _read(tables.chirp, t)
            if inverse:
                value = value.conjugate().scaled(1.0 / number(length, x.dtype))
            result[writes, t, 0] = value.real
            if not is_real:
                result[writes, t, 1] = value.imag
