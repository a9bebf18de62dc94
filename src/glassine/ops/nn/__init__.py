"""Neural-network layers: convolution, pooling, normalisation, recurrence, attention and quantisation."""

from glassine.ops.nn import (  # noqa: F401 (they register themselves)
    microsoft,
    microsoft_attention,
    microsoft_quantized,
    microsoft_recurrent,
)
from glassine.ops.nn.attention import Attention, FlexAttention, RotaryEmbedding
from glassine.ops.nn.convolution import Conv, ConvTranspose
from glassine.ops.nn.feedforward import GeGLU, GroupedMatMul, SwiGLU
from glassine.ops.nn.integer import ConvInteger, MatMulInteger, QLinearConv, QLinearMatMul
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
from glassine.ops.nn.packed import DequantizePacked
from glassine.ops.nn.patches import Col2Im, DeformConv, MaxUnpool
from glassine.ops.nn.pooling import AveragePool, GlobalAveragePool, GlobalLpPool, GlobalMaxPool, LpPool, MaxPool
from glassine.ops.nn.quantization import DequantizeLinear, DynamicQuantizeLinear, QuantizeLinear
from glassine.ops.nn.recurrent import GRU, LSTM, RNN
from glassine.ops.nn.resize import Resize
from glassine.ops.nn.stateful import CausalConvWithState, LinearAttention

__all__ = [
    "GRU", "LRN", "LSTM", "RNN", "Attention", "AveragePool", "BatchNormalization", "CausalConvWithState", "Col2Im",
    "Conv", "ConvInteger", "ConvTranspose", "DeformConv", "DequantizeLinear", "DequantizePacked",
    "DynamicQuantizeLinear", "FlexAttention", "GeGLU", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool",
    "GroupNormalization", "GroupedMatMul", "InstanceNormalization", "LayerNormalization", "LinearAttention",
    "LpNormalization", "LpPool", "MatMulInteger", "MaxPool", "MaxUnpool", "MeanVarianceNormalization", "QLinearConv",
    "QLinearMatMul", "QuantizeLinear", "RMSNormalization", "Resize", "RotaryEmbedding", "SwiGLU",
]  # fmt: skip
