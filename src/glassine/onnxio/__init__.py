"""ONNX files: the reader and the writer, which alone know about opset versions."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
import glassine.ops  # registers the operators that files name
from glassine.onnxio.reader import read
from glassine.onnxio.source import resolve
from glassine.onnxio.target import save, to_bytes

__all__ = ["to_bytes"]
