"""Read a model of any format into a graph."""

from __future__ import annotations

from typing import Any

from glassine import onnxio, torchio
from glassine.ir import Graph


def load(source: Any) -> Graph:
    """Return the sorted, typed graph of a model: a path, bytes, "hf://owner/repo/file.onnx" or a `ModelProto`.

    It also takes PyTorch's `ExportedProgram`, or the path of one that ends in ".pt2". Such a file can run code.
    """
    return torchio.read(source) if torchio.is_exported(source) else onnxio.read(source)
