"""The file formats of tables, and which one a file has."""

from __future__ import annotations

from pathlib import Path

from glassine.batch.formats.arrow import ArrowFile, ArrowStream, Parquet
from glassine.batch.formats.base import TableFile, reading, suffix_of
from glassine.batch.formats.npz import Npz
from glassine.batch.formats.text import Csv, JsonLines

__all__ = ["Csv", "Npz", "Parquet", "TableFile", "format_of", "reading", "suffix_of"]

_BY_MAGIC: dict[bytes, type[TableFile]] = {
    b"PAR1": Parquet,
    b"ARROW1": ArrowFile,
    b"\xff\xff\xff\xff": ArrowStream,
    b"PK\x03\x04": Npz,
    b"PK\x05\x06": Npz,
}
_BY_SUFFIX: dict[str, type[TableFile]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), Csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLines),
    # These have lost their magic number. Their readers say what is wrong, so that a folder does not skip them.
    **dict.fromkeys((".parquet", ".parq", ".pq"), Parquet),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), ArrowFile),
}


def format_of(path: Path) -> type[TableFile] | None:
    """Return the reader of a file, or `None` if it is not a table. Binary formats need no suffix."""
    named = _BY_SUFFIX.get(suffix_of(path))
    if named in (Csv, JsonLines):
        return named
    with reading(path), path.open("rb") as file:
        head = file.read(8)
    return next((reader for magic, reader in _BY_MAGIC.items() if head.startswith(magic)), named)
