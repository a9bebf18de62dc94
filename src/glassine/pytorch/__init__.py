"""The back end of `torch.compile(module, backend="glassine")`. Importing this package imports PyTorch."""

from glassine.pytorch.backend import FallbackWarning, backend
from glassine.pytorch.segment import Run, recording

__all__ = ["FallbackWarning", "Run", "backend", "recording"]
