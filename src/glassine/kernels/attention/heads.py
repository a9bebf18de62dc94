"""The keys and values of one head of attention, packed into a task's scratch, in f32 or in bf16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, u16
from glassine.jit import Lanes, Number, Tensor, Variable, at_most, lanes, loop, number, pinned, scratch, select, target
from glassine.jit.bfloat16 import interleave
from glassine.jit.tensor import memory
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.formats import bfloat16
from glassine.kernels.matmul.tile import add_products
from glassine.kernels.movement.transpose import transpose_block

_UNROLL = 2


def split_scale(scale: float) -> tuple[float, float]:
    """Return the factors for a query and for its scores. Scaling the query is cheaper, but must not overflow it."""
    return (scale, 1.0) if abs(scale) <= 1 else (1.0, scale)


class Head:
    """Holds `keys` and `values` as `[panel, word, column]`, the right operands of the two products."""

    per_word = 1
    grain = _UNROLL
    """The words of keys that `weigh` takes at a time."""

    def __init__(self, keys: Any, depth: Any, features: Any) -> None:
        width, wide = self._width(None), self._width(features)
        self.keys = scratch(f32, panels.count(keys, width), self._depth_words(depth), width)
        self.values = scratch(f32, panels.count(features, wide), self._words(keys), wide)

    def pack(self, k: Tensor, v: Tensor) -> None:
        """Lay out `k[key, depth]` and `v[key, feature]`, padded with zeros."""
        (keys, features), size, width, wide = v.shape, target().lanes, self.keys.shape[-1], self.values.shape[-1]
        for panel in loop((keys + width - 1) // width):
            count = at_most(keys - number(panel) * width, width)
            for word in loop(select(count < width, self.keys.shape[1], 0)):
                self.keys[panel, word, Lanes(count & -size, size)] = 0.0
            transpose_block(self._in_words(k.sliced(0, panel * width, count)), self.keys[panel])
        for panel in loop(self.values.shape[0]):
            for word in loop(self._words(keys)):
                for j in range(0, wide, size):
                    start = panel * wide + j
                    columns = Lanes(start, size, None if features % wide == 0 else features - number(start))
                    own = (number(word * self.per_word + i) for i in range(self.per_word))
                    rows = [select(key < keys, v[at_most(key, keys - 1), columns], 0.0) for key in own]
                    self.values[panel, word, Lanes(j, size)] = self._word(rows)

    def stage(self, query: Tensor, words: Tensor, scale: float) -> None:
        """Copy a query, scaled, as `score` reads it."""
        for j in lanes(query.shape[0]):
            words[j] = query[j] * scale

    def score(self, queries: Tensor, key: Any, sums: Sequence[Sequence[Variable]]) -> None:
        """Add the products of each query with some vectors of keys, all of one panel, to its `sums`."""
        _, words, width = self.keys.shape
        panel = self.keys[key >> (width.bit_length() - 1)].sliced(1, key & (width - 1), width)
        self._multiply(queries, panel, sums, _UNROLL if words % _UNROLL == 0 else 1)

    def store(self, weights: Tensor, j: Lanes, weight: Number) -> None:
        """Store weights as `weigh` reads them. They may replace the scores that they come from, in rising order."""
        weights[j] = weight

    def weigh(self, weights: Tensor, key: Any, count: Any, panel: Any, sums: Sequence[Sequence[Variable]]) -> None:
        """Add one panel of `count` values to the `sums` of each row of weights, which zeros fill up to a vector."""
        self._multiply(weights, self.values[panel].sliced(0, key // self.per_word, self._words(count)), sums, _UNROLL)

    def _multiply(self, a: Tensor, b: Tensor, sums: Sequence[Sequence[Variable]], unroll: int) -> None:
        size = target().lanes
        for k in loop(0, b.shape[0], unroll):
            for u in range(unroll):
                columns = [b[k + u, Lanes(j * size, size)] for j in range(len(sums[0]))]
                add_products(sums, (a[i, k + u] for i in range(len(sums))), columns, self._accumulate)

    def _words(self, keys: Any) -> Any:
        step = self.per_word * self.grain
        return (keys + step - 1) // step * self.grain

    def _depth_words(self, depth: Dim) -> Dim:
        return dims.ceildiv(depth, self.per_word)

    def _width(self, columns: Dim | None) -> int:
        return panels.width(columns)

    def _accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return total + a * b

    def _in_words(self, k: Tensor) -> Tensor:
        return k

    def _word(self, rows: Sequence[Number]) -> Number:
        return rows[0]


class Bfloat16Head(Head):
    """The same with every factor rounded to bf16."""

    per_word = 2

    def __init__(self, keys: Any, depth: Any, features: Any) -> None:
        super().__init__(keys, depth, features)
        self._rounded = scratch(f32, self.keys.shape[2], self.keys.shape[1])

    def stage(self, query: Tensor, words: Tensor, scale: float) -> None:
        bfloat16.round_row([(0, query)], words, query.shape[0], scale)

    def store(self, weights: Tensor, j: Lanes, weight: Number) -> None:
        memory(weights.address(), u16)[j] = pinned.to_bf16(weight)

    def _accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return pinned.dot_bf16(total, a, b)

    def _in_words(self, k: Tensor) -> Tensor:
        for key in loop(k.shape[0]):
            self.stage(k[key], self._rounded[key], 1.0)
        return self._rounded.sliced(0, 0, k.shape[0])

    def _word(self, rows: Sequence[Number]) -> Number:
        return interleave(*rows)
