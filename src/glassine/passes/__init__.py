"""Portable simplification and fusion: what these passes make can always be saved as standard ONNX."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
from glassine.passes.cleanup import IdentityRemoval
from glassine.passes.folding import expand_constants
from glassine.passes.pipeline import COMPACT, DEFAULT, FUSE, SIMPLIFY, optimize, optimize_in_place

__all__ = ["COMPACT", "DEFAULT", "FUSE", "SIMPLIFY", "IdentityRemoval", "optimize", "optimize_in_place"]
