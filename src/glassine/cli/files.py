"""Files that commands write: checked before the work, and whole or absent after it."""

from __future__ import annotations

import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from glassine.dtypes import DType
from glassine.errors import OptionError


def check_writable(path: Path, *sources: str | Path) -> None:
    """Refuse a `path` that cannot be written, or that is one of the `sources`."""
    if path.is_dir():
        raise OptionError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise OptionError(f"cannot write {path}: this command reads it")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has succeeded."""
    if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def save_arrays(outputs: Mapping[str, Any], path: Path) -> None:
    """Write named values as a NumPy archive."""
    # Not numpy.savez, which takes the names as keywords and so cannot save an output called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in _arrays("", outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Flatten sequences and maps into `name/key`, and widen the types that NumPy's files cannot hold."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(str)
        elif array.dtype.type.__module__ != "numpy":
            array = array.astype(np.float32 if DType.of(array.dtype).is_float else np.int8)
        yield name, array
