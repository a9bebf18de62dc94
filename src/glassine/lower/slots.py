"""The slots of a plan and of the plans nested in it, under names that are unique among them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from glassine.dtypes import TensorType, Type
from glassine.jit import Tensor
from glassine.runtime.plan import Slot

Origins = Mapping[str, tuple[int, ...] | None]


class Slots(dict[str, Slot]):
    """Slots by name."""

    def __init__(self, slots: Mapping[str, Slot] = {}) -> None:
        super().__init__(slots)
        self._repeats: Counter[str] = Counter()

    def add(self, name: str, slot: Slot) -> str:
        """Add `slot` under `name`, or under a variation of it if that is taken, and return the name."""
        unique = name
        while unique in self:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name]}"
        self[unique] = slot
        return unique

    def add_storage(self, name: str, held: TensorType, order: Sequence[int], origins: Origins | None = None) -> str:
        """Add a slot that is dense with its axes in memory in `order`. Unless that is row-major, it is a view."""
        logical, origins = held.with_shape(held.shape), origins or {}
        if Tensor.dense("", held.dtype, held.shape).transposed(*order).is_dense:
            return self.add(name, Slot(logical, origins=origins))
        base = self.add(f"{name}/storage", Slot(held.with_shape(tuple(held.shape[axis] for axis in order))))
        return self.add(name, Slot(logical, None, self.tensor(base).transposed(*np.argsort(order).tolist()), origins))

    def tensor(self, name: str) -> Tensor:
        """Return a slot as a view of its storage."""
        slot = self[name]
        assert isinstance(slot.type, TensorType)
        return slot.view or Tensor.dense(name, slot.type.dtype, slot.type.shape)


def same_memory(a: Tensor, b: Tensor) -> bool:
    """Say whether two views of one shape are sure to have each element at the same address."""
    same_steps = all(size == 1 or mine == theirs for size, mine, theirs in zip(a.shape, a.strides, b.strides))
    return same_steps and (a.base, a.offset, a.dtype.itemsize) == (b.base, b.offset, b.dtype.itemsize)


def plain(given: Type | None) -> Type | None:
    """Return a type without its contents."""
    return given.with_shape(given.known_shape) if isinstance(given, TensorType) else given
