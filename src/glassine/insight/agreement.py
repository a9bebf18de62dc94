"""Decide whether two runs of a model gave the same results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType
from glassine.ir import Graph, Node

SAME, DIFFERENT, NOT_COMPARABLE = "same", "different", "not comparable"

_ROUNDING = 1e-3  # a speech model of 2,000 nodes differs by 1e-4 between engines; most differ by 1e-6
_NARROW_ROUNDING = 5e-2
_REQUANTIZING = 0.15  # ONNX Runtime differs by 9% from its own unoptimised run of an int8 MiniLM
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QAttention", "QGemm")


@dataclass(frozen=True)
class Standard:
    """The tolerance between two correct runs of one model."""

    tolerance: float
    is_random: bool

    @staticmethod
    def of(graph: Graph, precision: str = "f32") -> Standard:
        """Return the standard that the operators and element types of `graph` call for."""
        nodes = list(graph.walk())
        dtypes = {x.dtype for node in nodes for x in node.outputs if isinstance(x.type, TensorType)}
        if precision == "int8" or any(node.op.name.startswith(_QUANTIZERS) for node in nodes):
            tolerance = _REQUANTIZING
        elif precision != "f32" or any(dtype.is_float and dtype.bits < 32 for dtype in dtypes):
            tolerance = _NARROW_ROUNDING
        else:
            tolerance = _ROUNDING
        return Standard(tolerance, any(map(_draws, nodes)))

    def verdict(self, error: float) -> str:
        """Judge a relative error. A random model's results can still agree, as when its noise is scaled by zero."""
        return SAME if error <= self.tolerance else NOT_COMPARABLE if self.is_random else DIFFERENT


def _draws(node: Node) -> bool:
    if node.op.name != "Dropout":
        return node.op.has("random")
    training = node.inputs[2] if len(node.inputs) > 2 else None
    return training is not None and (training.constant is None or bool(training.constant.any()))


def relative_error(found: Any, expected: Any) -> float:
    """Return the L2 norm of the difference over that of `expected`; for a list or a dict, the largest of its parts'.

    It is infinite if shapes, keys or strings differ, or the places of NaNs and infinities.
    """
    if isinstance(expected, Mapping):
        if not isinstance(found, Mapping) or found.keys() != expected.keys():
            return math.inf
        return relative_error([found[key] for key in expected], list(expected.values()))
    if isinstance(expected, list | tuple):
        if not isinstance(found, list | tuple) or len(found) != len(expected):
            return math.inf
        return max(map(relative_error, found, expected), default=0.0)
    if found is None or expected is None:
        return 0.0 if found is expected else math.inf
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return math.inf
    kinds = {DType.of(array.dtype).kind for array in (found, expected)}
    if "string" in kinds:
        return 0.0 if found.tolist() == expected.tolist() else math.inf
    found, expected = (array.astype(complex if "complex" in kinds else float) for array in (found, expected))
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = found[finite], expected[finite]
    # Sums of squares and not numpy.linalg.norm, whose BLAS threads would go on spinning through the caller's timing.
    scale = float(max(np.abs(found).max(initial=0), np.abs(expected).max(initial=0))) or 1.0
    difference, size = (math.sqrt((np.abs(x) ** 2).sum()) for x in (found / scale - expected / scale, expected / scale))
    return difference / size if size else difference * scale
