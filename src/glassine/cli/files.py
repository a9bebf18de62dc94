"""Files that commands write: checked before the work, and whole or absent after it."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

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
