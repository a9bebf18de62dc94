"""What the readers of all formats share."""

from __future__ import annotations

import csv
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from glassine.errors import InputError

BLOCK_BYTES = 1 << 20
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_DAMAGE = (OSError, ValueError, EOFError, csv.Error, pa.ArrowException, zipfile.BadZipFile, zlib.error)


class TableFile(ABC):
    """One file of rows. It holds no open file, so it can be sent to a worker."""

    name: ClassVar[str]
    schema: pa.Schema
    rows: int
    starts: Sequence[int] = (0,)
    """The rows at which reading can begin."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def batches(self, first: int, columns: list[str]) -> Iterator[pa.RecordBatch | pa.Table]:
        """Yield the rows from `starts[first]` to the end, a few at a time, with at least these columns."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a reader's complaint into an error that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def suffix_of(path: Path) -> str:
    """Return the suffix that names the format, in lower case: ".csv" for `A.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


def decompressed(path: Path) -> pa.NativeFile:
    """Open a file, through the codec that its suffix names."""
    return pa.input_stream(path, compression=_CODECS.get(path.suffix.lower()))
