"""Translations of the core of ATen. PyTorch's own decompositions reduce the other operators to these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions

from glassine.torchio.aten import elementwise, indexing, layers, movement, reductions, resampling  # noqa: F401
from glassine.torchio.aten.encoder import encoder_layer
from glassine.torchio.aten.table import TRANSLATIONS


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return PyTorch's decompositions into its core, but for the operators that we take whole."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if str(op) not in TRANSLATIONS}
    return table | {torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer}
