"""ONNX files: the reader and the writer, which alone know about opset versions."""

import glassine.ops  # noqa: F401  (registers the operators that files name)
from glassine.onnxio.reader import read
from glassine.onnxio.source import resolve
from glassine.onnxio.target import save, to_bytes

__all__ = ["read", "resolve", "save", "to_bytes"]
