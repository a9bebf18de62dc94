"""An object as bytes: a pickle, and beside it the arrays, aligned so that they can be used in place."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from glassine.ir import Node, Op, Value
from glassine.ir.op import find, lookup
from glassine.jit.tensor import ALIGNMENT

_HOMES_OF_OPERATORS = ("glassine.ops", "glassine.onnxio", "glassine.lower")


class Arrays:
    """The arrays of an image, one after another and aligned."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._offsets: dict[tuple[int, int], int] = {}
        self.size = ALIGNMENT
        """Their bytes, which end with room for a kernel to read a whole vector."""

    def add(self, array: np.ndarray) -> int:
        """Add a dense array and return its offset. Arrays that view the same bytes share one."""
        place = array.ctypes.data, array.nbytes
        if place not in self._offsets:
            self._offsets[place] = self.size - ALIGNMENT
            self._arrays.append(array)
            self.size += array.nbytes + -array.nbytes % ALIGNMENT
        return self._offsets[place]

    def data(self) -> Iterator[np.ndarray]:
        """Yield the bytes of the arrays and of the gaps between them."""
        for array in self._arrays:
            yield array.reshape(-1).view(np.uint8)
            yield np.zeros(-array.nbytes % ALIGNMENT, np.uint8)
        yield np.zeros(ALIGNMENT, np.uint8)


class Image(NamedTuple):
    """A serialised object, whose arrays are kept apart from the rest."""

    pickled: bytes
    arrays: Arrays


def pickle_object(root: Any) -> Image:
    """Serialise anything that pickles, deep graphs included. Compiled programs use `records.dump` instead."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(root)
    while unfilled := pickler.unfilled:
        pickler.unfilled = []
        pickler.dump([(shell, shell.__getstate__()[1]) for shell in unfilled])
    pickler.dump([])
    return Image(stream.getvalue(), pickler.arrays)


def read_only_view(data: np.ndarray) -> np.ndarray:
    """Return a view of `data` that cannot be written to."""
    view = data.view()
    view.flags.writeable = False
    return view


def unpickle_object(pickled: bytes, data: np.ndarray) -> Any:
    """Return what `pickle_object` was given. Its arrays are read-only views of `data`."""
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.data = read_only_view(data)
    root = unpickler.load()
    while unfilled := unpickler.load():
        for shell, fields in unfilled:
            for name, value in fields.items():
                setattr(shell, name, value)
    return root


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.arrays = Arrays()
        self.unfilled: list[Any] = []
        """Nodes and values go in empty and are filled in later: following a graph's edges would exhaust the stack."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is np.ndarray and item.size and item.flags.c_contiguous and not item.dtype.hasobject:
            kind = item.dtype.type if item.dtype.isbuiltin else item.dtype  # a type gives NumPy's own dtype object
            return _array, (self.arrays.add(item), kind, item.shape)
        if isinstance(item, Node | Value):
            self.unfilled.append(item)
            return object.__new__, (type(item),)
        if isinstance(item, Op) and find(item.name, item.domain) is item:
            return import_operator, (item.name, item.domain)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    data: np.ndarray

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_array, data=self.data) if found is _array else found


def _array(offset: int, dtype: Any, shape: tuple[int, ...], *, data: np.ndarray) -> np.ndarray:
    return np.ndarray(shape, dtype, data, offset)


def import_operator(name: str, domain: str) -> Op:
    """Look an operator up, importing no more than it takes. A plan with no NumPy step names none."""
    for home in _HOMES_OF_OPERATORS:
        if find(name, domain) is None:
            importlib.import_module(home)
    return lookup(name, domain)


_operator = import_operator  # the name in pickles of version 0.1.0
