"""Where a model's external data is, and where it may be.

The reader and the disk cache share this, so that a warm start makes the same checks without importing the reader.
"""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath

from glassine.errors import ModelError

_MOST_LINKS = 40
_SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")
_STORE_MARKER, _STORE_VERSION = ".huggingface-shared-blobs", b"1"


def check_location(location: str) -> None:
    """Refuse a name for external data that leads out of the model's folder."""
    if not location or not location.isprintable():
        raise ModelError(f"its external data has no usable file name ({location!r})")
    if PureWindowsPath(location).anchor or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise ModelError(f'its external data "{location}" lies outside the model\'s folder, which is not allowed')


def locate(model: Path, location: str) -> Path:
    """Return the real file that holds the external data `location` of the file `model`.

    If the model is a link, each folder that the link leads through counts as its own. In the hub's cache, those are
    its snapshot and its repository's blobs. The store that all repositories share does not count.
    """
    check_location(location)
    folders = [path.parent for path in _follow(model)]
    for folder in folders:
        path = _follow(folder / location)[-1]
        if not any(path.is_relative_to(allowed) for allowed in folders):
            raise ModelError(f'its external data "{location}" links outside the model\'s folder, which is not allowed')
        if os.path.isfile(path):
            return Path(os.path.realpath(path))
    raise ModelError(f'its external data "{location}" is missing; put that file beside the model, in {model.parent}')


def _follow(path: Path) -> list[Path]:
    """Return `path` and each link's target in turn, in their real folders. A link into the hub's store is the last."""
    chain = [_in_real_folder(path)]
    while len(chain) <= _MOST_LINKS and os.path.islink(link := chain[-1]):
        target = _in_real_folder(link.parent / os.readlink(link))
        if _is_shared_blob(link, target):
            return chain
        chain.append(target)
    chain[-1] = Path(os.path.realpath(chain[-1]))  # it may end in "..", or in more links than were followed
    return chain


def _in_real_folder(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _is_shared_blob(link: Path, target: Path) -> bool:
    """Say whether `link` is CACHE/models--NAME/blobs/ETAG and `target` is CACHE/blobs/ab/ab..., in a store."""
    repository = link.parent.parent
    cache = repository.parent
    if link.parent.name != "blobs" or not re.fullmatch(r"[a-z]+--.+", repository.name) or os.path.islink(target):
        return False
    if not target.is_relative_to(cache) or not _SHARED_BLOB.fullmatch(target.relative_to(cache).as_posix()):
        return False
    try:
        return (cache / "blobs" / _STORE_MARKER).read_bytes().strip() == _STORE_VERSION
    except OSError:
        return False
