"""ONNX files: the reader and the writer, which alone know about opset versions."""

import glassine.ops  # noqa: F401  (registers the operators that files name)
from glassine.onnxio.reader import read
from glassine.onnxio.source import resolve

__all__ = ["read", "resolve"]
