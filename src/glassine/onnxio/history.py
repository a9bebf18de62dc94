"""When ONNX gained each operator and attribute.

The `onnx` package knows this too, but importing it takes longer than optimising most models. A test compares the two.
"""

from __future__ import annotations

OLDEST = 7
"""The oldest opset that can be written."""

# GroupNormalization-18 was withdrawn, and Scan-8 has a batch axis: both count from their next version.
_INTRODUCED = {
    7: """
        Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Constant Conv
        ConvTranspose Cos DepthToSpace Div Dropout Elu Equal Exp Flatten Floor GRU Gather Gemm GlobalAveragePool
        GlobalLpPool GlobalMaxPool Greater HardSigmoid Hardmax Identity If InstanceNormalization LRN LSTM LeakyRelu
        Less Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool MaxRoiPool Mean Min Mul Multinomial Neg Not
        Or PRelu Pad Pow RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
        Selu Shape Sigmoid Sin Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
        Tile TopK Transpose Unsqueeze Upsample Xor
    """,
    8: "Expand",
    9: """
        Acosh Asinh Atanh Compress ConstantOfShape Cosh Erf EyeLike IsNaN MaxUnpool MeanVarianceNormalization NonZero
        OneHot Scan Scatter Shrink Sign Sinh TfIdfVectorizer Where
    """,
    10: """
        ConvInteger DequantizeLinear IsInf MatMulInteger Mod NonMaxSuppression QLinearConv QLinearMatMul QuantizeLinear
        Resize ReverseSequence RoiAlign StringNormalizer ThresholdedRelu
    """,
    11: """
        BitShift ConcatFromSequence CumSum Det DynamicQuantizeLinear GatherElements GatherND Range Round
        ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence Unique
    """,
    12: "Celu Einsum GreaterOrEqual LessOrEqual NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    14: "HardSwish Trilu",
    15: "Bernoulli CastLike Optional OptionalGetElement OptionalHasElement",
    16: "GridSample",
    17: "BlackmanWindow DFT HammingWindow HannWindow LayerNormalization MelWeightMatrix STFT SequenceMap",
    18: "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Mish",
    19: "DeformConv",
    20: "AffineGrid Gelu ImageDecoder RegexFullMatch StringConcat StringSplit",
    21: "GroupNormalization",
    23: "Attention RMSNormalization RotaryEmbedding",
    24: "Swish TensorScatter",
    26: "BitCast CumProd",
    27: "CausalConvWithState LinearAttention",
    28: "SwiGLU",
    29: "DequantizePacked Expm1 GeGLU GroupedMatMul Log1p LogCumSumExp Pack Unpack",
}
FIRST_OPSET = {name: version for version, names in _INTRODUCED.items() for name in names.split()}
"""Every operator of the default domain, with the first opset that it is written for."""

LATER_ATTRIBUTES: dict[str, dict[str, int]] = {
    "ArgMax": {"select_last_index": 12},
    "ArgMin": {"select_last_index": 12},
    "Attention": {"left_window_size": 25, "right_window_size": 25},
    "AveragePool": {"ceil_mode": 10, "dilations": 19},
    "BatchNormalization": {"training_mode": 14},
    "Cast": {"saturate": 19, "round_mode": 24},
    "CastLike": {"saturate": 19, "round_mode": 24},
    "CausalConvWithState": {"dilation": 29},
    "DepthToSpace": {"mode": 11},
    "DequantizeLinear": {"axis": 13, "block_size": 21, "output_dtype": 23},
    "Dropout": {"seed": 12},
    "GRU": {"layout": 14},
    "GatherND": {"batch_dims": 12},
    "HammingWindow": {"alpha": 29, "beta": 29},
    "LSTM": {"layout": 14},
    "LinearAttention": {"v_num_heads": 29},
    "LpPool": {"ceil_mode": 18, "dilations": 18},
    "MaxPool": {"storage_order": 8, "ceil_mode": 10, "dilations": 10},
    "MeanVarianceNormalization": {"epsilon": 29},
    "QuantizeLinear": {"axis": 13, "saturate": 19, "block_size": 21, "output_dtype": 21, "precision": 23},
    "RNN": {"layout": 14},
    "Range": {"stash_type": 27},
    "Reshape": {"allowzero": 14},
    "Resize": {"antialias": 18, "axes": 18, "keep_aspect_ratio_policy": 18},
    "RoiAlign": {"coordinate_transformation_mode": 16},
    "ScatterElements": {"reduction": 16},
    "ScatterND": {"reduction": 16},
    "Shape": {"start": 15, "end": 15},
    "SpaceToDepth": {"mode": 28},
    "TopK": {"largest": 11, "sorted": 11},
}
"""The attributes that came after their operator. Older opsets can express only their defaults."""

LATER_CHOICES: dict[str, dict[tuple[str, str], int]] = {
    "Pad": {("mode", "wrap"): 19},
    "Resize": {("coordinate_transformation_mode", "half_pixel_symmetric"): 19},
    "ScatterElements": {("reduction", "max"): 18, ("reduction", "min"): 18},
    "ScatterND": {("reduction", "max"): 18, ("reduction", "min"): 18},
}
"""The values that came after their attribute."""

_IR_VERSIONS = {7: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}


def ir_version(opset: int) -> int:
    """Return the version of the file format that came with `opset`, or 4, since when weights need not be inputs."""
    return max(version for since, version in _IR_VERSIONS.items() if since <= opset)
