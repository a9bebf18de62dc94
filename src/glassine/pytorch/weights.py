"""Notice every write to a weight, without reading it at each call.

A tensor's version counter misses writes through `.data`. The copy-on-write mark of its storage does not: whoever asks
for a writable pointer clears it. We set the mark and keep no second owner, so clearing it copies nothing. Where the
mark has gone, a digest says whether the contents changed.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch

from glassine.cache import digests
from glassine.torchio.tensors import storage_bytes

_is_marked = torch._C._is_cow_tensor
_address = torch.Tensor.const_data_ptr


@dataclass
class _Watched:
    """What is known of a storage."""

    address: int = 0
    digest: str = ""
    former: torch.UntypedStorage | None = None
    """The memory that it had before `_mark` moved it, which arrays may still point into."""


_watched: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watched] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_markings = 0
"""Counts the marks set. A mark that was set since a snapshot may hide a write from it."""


class Snapshot:
    """The contents of some tensors at one moment. One that is `ignored`, or cannot be watched, has no digest."""

    def __init__(self, tensors: Sequence[torch.Tensor], ignored: Container[int]) -> None:
        with _lock:
            self.digests = [None if i in ignored else _digest(x) for i, x in enumerate(tensors)]
            self._markings = _markings
        self._addresses = list(map(_address, tensors))
        self._watched_addresses = list(itertools.compress(self._addresses, self.digests))

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Say whether `tensors` are certain to be unchanged. If not, take another snapshot and compare."""
        watched = list(itertools.compress(tensors, self.digests))
        is_marked = all(map(_is_marked, watched)) and self._markings == _markings
        return is_marked and self._watched_addresses == list(map(_address, watched))

    def differences(self, other: Snapshot) -> frozenset[int]:
        """Return the positions of the tensors that have other contents, or have moved."""
        mine, theirs = (zip(snapshot.digests, snapshot._addresses) for snapshot in (self, other))
        return frozenset(index for index, (a, b) in enumerate(zip(mine, theirs)) if a != b)


def _digest(tensor: torch.Tensor) -> str | None:
    """Return a digest of the storage of `tensor` and of its place in it, unless writes to it could go unnoticed."""
    storage = tensor.untyped_storage()
    if storage.is_shared():  # with other processes
        return None
    watched = _watched.setdefault(storage, _Watched())
    if not _is_marked(tensor) or watched.address != torch._C._data_address(tensor):
        _mark(tensor, watched)
        watched.address = torch._C._data_address(tensor)
        watched.digest = digests.of_bytes(storage_bytes(tensor).data)
    if not storage.resizable():  # which is the trace that `Tensor.numpy` leaves. Its array writes past the mark
        return None
    return f"{watched.digest} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()} {tensor.storage_offset()}"


def _mark(tensor: torch.Tensor, watched: _Watched) -> None:
    global _markings
    _markings += 1
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # only PyTorch's own memory takes the mark, so a mapped checkpoint has to move there
        storage = tensor.untyped_storage()
        watched.former = storage.clone()
        storage._swap_data_ptr_(watched.former)
        torch._lazy_clone(tensor.detach())
