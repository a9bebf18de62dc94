"""PyTorch's graphs of ATen operators, translated into ours. Of this package, only this module loads without PyTorch."""

from __future__ import annotations

import hashlib
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from glassine.errors import UnsupportedError

if TYPE_CHECKING:
    from glassine.ir import Graph


def is_program(source: object) -> bool:
    """Say whether `source` is an `ExportedProgram`."""
    return "torch.export" in sys.modules and isinstance(source, sys.modules["torch.export"].ExportedProgram)


def is_exported(source: object) -> bool:
    """Say whether `source` is an `ExportedProgram`, or the path of a file that `torch.export.save` made of one.

    Only the suffix tells. PyTorch unpickles parts of such a file, so one that passes for ONNX must never reach it.
    """
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source).endswith(".pt2") and not os.fsdecode(source).startswith("hf:/")
    return is_program(source)


def read(source: Any) -> Graph:
    """Return the graph of something that `is_exported`, or of the bytes of such a file."""
    try:
        from glassine.torchio import exported
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "sympy"):
            raise
        raise UnsupportedError("reading a .pt2 file needs PyTorch: pip install 'glassine[torch]'") from error
    return exported.read(source)


def describe(graph: Graph) -> list[Any]:
    """Return plain data that tells a translated graph from every other, for the key of the disk cache."""
    numbers = {value: number for number, value in enumerate(value for node in graph for value in node.outputs)}
    nodes = [
        (
            str(node.op),
            node.name,
            [None if value is None else numbers[value] for value in node.inputs],
            {name: _describe_attribute(attribute) for name, attribute in node.attributes.items()},
            [(str(value.type), [*value.origins], [*value.exports]) for value in node.outputs],
        )
        for node in graph
    ]
    return [nodes, list(graph.outputs), list(map(str, graph.guards))]


def _describe_attribute(attribute: Any) -> str:
    return hashlib.sha256(attribute.tobytes()).hexdigest() if isinstance(attribute, np.ndarray) else repr(attribute)
