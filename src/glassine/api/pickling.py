"""Pickle a model for another process, which may be on another kind of CPU."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine.api.recipe import Compiled, Recipe
from glassine.cache import records, toolchain
from glassine.cache.image import Image, pickle_object, unpickle_object
from glassine.errors import OptionError
from glassine.jit.direct import aligned
from glassine.jit.launch import requested_target

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True)
class PickledModel:
    """A model's recipe, and its compiled program if that is plain data."""

    recipe: tuple[bytes, bytes]
    compiled: tuple[bytes, bytes] | None
    toolchain: str

    @staticmethod
    def of(recipe: Recipe, compiled: Compiled) -> PickledModel:
        """Serialise a model."""
        if _try_to(pickle_object, recipe.options.passes) is None:
            recipe = replace(recipe, options=replace(recipe.options, passes=_MissingPasses()))
        program = _try_to(records.dump, compiled)
        return PickledModel(_pack(pickle_object(recipe)), _pack(program) if program else None, toolchain.identity())

    def open(self) -> tuple[Recipe, Compiled]:
        """Return the recipe and the program, which is compiled again if the CPU, toolchain or format differs."""
        recipe = _unpack(unpickle_object, *self.recipe)
        if self.compiled is not None and self.toolchain == toolchain.identity():
            with contextlib.suppress(records.StaleFormat):
                return recipe, _unpack(records.load, *self.compiled)
        recipe = replace(recipe, options=replace(recipe.options, target=requested_target()))
        return recipe, recipe.build(general=False)


class _MissingPasses:
    """Stands for passes that could not be pickled. Most models never need them again."""

    def __iter__(self) -> Iterator[Any]:
        raise OptionError("the model must be compiled again, but its passes could not be pickled; compile it here")


# Pickles of version 0.1.0 use these names.
Parcel = PickledModel
_LeftBehind = _MissingPasses


def _pack(image: Image) -> tuple[bytes, bytes]:
    return image.pickled, b"".join(part.data for part in image.arrays.data())


def _try_to(serialise: Callable[[object], Image], root: object) -> Image | None:
    try:
        return serialise(root)
    except _UNPICKLABLE:
        return None


def _unpack(load: Callable[[bytes, np.ndarray], Any], pickled: bytes, data: bytes) -> Any:
    copy = aligned(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    return load(pickled, copy)
