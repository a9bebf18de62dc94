"""Portable simplification and fusion: what these passes make can always be saved as standard ONNX."""

from glassine.passes.cleanup import IdentityRemoval
from glassine.passes.folding import expand_constants
from glassine.passes.pipeline import COMPACT, DEFAULT, FUSE, SIMPLIFY, optimize, optimize_in_place

__all__ = [
    "COMPACT", "DEFAULT", "FUSE", "SIMPLIFY", "IdentityRemoval", "expand_constants", "optimize", "optimize_in_place",
]  # fmt: skip
