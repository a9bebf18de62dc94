"""Pickle a model for another process, which may be on another kind of CPU."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine.api.recipe import Compiled, Recipe
from glassine.cache import toolchain
from glassine.cache.image import Image, restore
from glassine.errors import OptionError
from glassine.jit.direct import aligned

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True)
class PickledModel:
    """A model's recipe, and its compiled program if that can be pickled."""

    recipe: tuple[bytes, bytes]
    compiled: tuple[bytes, bytes] | None
    toolchain: str

    @staticmethod
    def of(recipe: Recipe, compiled: Compiled) -> PickledModel:
        """Serialise a model."""
        if _try_to_pack(recipe.options.passes) is None:
            recipe = replace(recipe, options=replace(recipe.options, passes=_MissingPasses()))
        return PickledModel(_pack(recipe), _try_to_pack(compiled), toolchain.identity())

    def open(self) -> tuple[Recipe, Compiled]:
        """Return the recipe and the program, which is compiled again if the CPU or the toolchain differs."""
        recipe = _unpack(*self.recipe)
        if self.compiled is not None and self.toolchain == toolchain.identity():
            return recipe, _unpack(*self.compiled)
        return recipe, recipe.build(general=False)


class _MissingPasses:
    """Stands for passes that could not be pickled. Most models never need them again."""

    def __iter__(self) -> Iterator[Any]:
        raise OptionError("the model must be compiled again, but its passes could not be pickled; compile it here")


# Pickles of version 0.1.0 use these names.
Parcel = PickledModel
_LeftBehind = _MissingPasses


def _pack(root: Any) -> tuple[bytes, bytes]:
    image = Image(root)
    return image.pickled, b"".join(part.data for part in image.data())


def _try_to_pack(root: Any) -> tuple[bytes, bytes] | None:
    try:
        return _pack(root)
    except _UNPICKLABLE:
        return None


def _unpack(pickled: bytes, data: bytes) -> Any:
    copy = aligned(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    return restore(pickled, copy)
