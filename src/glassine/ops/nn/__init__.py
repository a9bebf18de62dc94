"""Neural-network layers: convolution, pooling, normalisation, recurrence, attention and quantisation."""

from glassine.ops.nn.convolution import Conv, ConvTranspose
from glassine.ops.nn.normalization import (
    LRN,
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    LpNormalization,
    MeanVarianceNormalization,
    RMSNormalization,
)
from glassine.ops.nn.pooling import AveragePool, GlobalAveragePool, GlobalLpPool, GlobalMaxPool, LpPool, MaxPool

__all__ = [
    "LRN", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalLpPool",
    "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "LpPool",
    "MaxPool", "MeanVarianceNormalization", "RMSNormalization",
]  # fmt: skip
