"""What a file says about its model, without the cost of its weights or its graph."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from glassine.onnxio import wire
from glassine.onnxio.proto import ModelProto
from glassine.onnxio.source import _decode, _open, load


def read_outline(source: Path | bytes) -> ModelProto:
    """Return the parsed file. Its tensors hold no data."""
    with ExitStack() as closing:
        try:
            return _decode(_open(source, closing)[0] if isinstance(source, Path) else source, [])
        except wire.Malformed:
            pass
    return load(source)[0]  # which converts another format, or explains what the file is
