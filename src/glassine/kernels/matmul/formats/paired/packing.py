"""The weights of a paired product: their rows and columns are scaled, and each column is given its sum of b₀b₁."""

from __future__ import annotations

import numpy as np

from glassine import dims
from glassine.dtypes import f32, f64
from glassine.jit import (
    In,
    Lanes,
    Out,
    Tensor,
    accumulator,
    kernel,
    loop,
    number,
    parallel,
    select,
    target,
    vector,
)
from glassine.jit.direct import on_this_machine, run
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.formats.paired.pattern import Pattern, root


def balance(b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the panels of `b[depth, column]` with even rows and columns, then the extras that `ScaledRows` reads."""
    (depth, columns), pattern = b.shape, Pattern.of_target()
    packed = panels.pack(b, panels.width(columns), dims.round_up(depth, pattern.stretch))
    count, padded, width = packed.shape
    arrays = {
        "panels": packed,
        "rows": np.zeros((count, padded), np.float32),
        "factors": np.zeros(padded, np.float32),
        "columns": np.zeros((2, count, width), np.float32),
    }
    sizes, (p, k) = {"p": count, "k": padded}, (dims.symbol("p"), dims.symbol("k"))
    shapes = {"panels": (p, k, width), "rows": (p, k), "factors": (k,), "columns": (2, p, width)}
    views = {name: Tensor.dense(name, f32, shape) for name, shape in shapes.items()}

    with on_this_machine():
        run(_survey.launch(views["panels"], views["rows"], views["columns"]), arrays, sizes)
    squares = arrays["rows"].sum(0, dtype=np.float64) / columns
    roots = np.exp2(np.rint(np.log2(np.maximum(squares, 1e-40)) / 2))
    seconds = np.isin(np.arange(padded) % pattern.period - 1, pattern.firsts)
    roots[seconds] *= np.random.default_rng(0).choice([-1, 1], seconds.sum())
    arrays["factors"][:] = 1 / roots
    firsts = tuple(map(pattern.first, range(width)))
    with on_this_machine():
        run(
            _even_out.launch(views["panels"], views["factors"], views["columns"], pattern.period, firsts), arrays, sizes
        )

    greatest = np.abs(roots).max()  # A's factors are at most 1, so that it cannot overflow
    of_depth, faint = (roots / greatest)[:depth].astype(np.float32), np.flatnonzero(squares[:depth] == 0)
    of_depth[faint[~b[faint].any(1)]] = 0  # an input that no column reads must not count in its row's scale
    scales, pairs = arrays["columns"].reshape(2, -1)
    return packed, of_depth, np.stack([scales * np.float32(greatest), pairs])


@kernel
def _survey(b: In, rows: Out, columns: Out) -> None:
    """Find the scale of each column, and each panel's part of the squares of the rows once the columns are scaled."""
    count, depth, wide = b.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        squares, sizes = ([accumulator(0.0) for _ in js] for _ in range(2))
        for k in loop(depth):
            for j, square, size in zip(js, squares, sizes):
                square += b[p, k, j] * b[p, k, j]
                size += abs(b[p, k, j])
        factors = []
        for j, square, size in zip(js, squares, sizes):
            scale, factor = root(square / number(depth, f32))
            columns[0, p, j] = select(size == 0.0, 0.0, scale)
            factors.append(factor)
        for k in loop(depth):
            scaled = [b[p, k, j] * factor for j, factor in zip(js, factors)]
            rows[p, k] = sum((x * x for x in scaled[1:]), scaled[0] * scaled[0]).sum()


@kernel
def _even_out(b: Out, factors: In, columns: Out, period: int, firsts: tuple[int, ...]) -> None:
    """Scale the rows and the columns. Then sum each column's b₀b₁, where b₀ is at its `firsts` in each period."""
    count, depth, wide = b.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        own = [select(columns[0, p, j] == 0.0, 0.0, 1.0 / columns[0, p, j]) for j in js]
        pairs = [accumulator(0.0, f64) for _ in js]
        for k in loop(0, depth, period):
            for j, factor, pair, own_firsts in zip(js, own, pairs, np.reshape(firsts, (len(js), -1))):
                entries = [b[p, k + u, j] * factor * factors[k + u] for u in range(period)]
                for first in dict.fromkeys(firsts):
                    is_theirs = vector((own_firsts == first).tolist())
                    pair += select(is_theirs, entries[first] * entries[first + 1], 0.0).to(f64)
                for u, entry in enumerate(entries):
                    b[p, k + u, j] = entry
        for j, pair in zip(js, pairs):
            columns[1, p, j] = pair
