"""Every operator, under its ONNX name and in its newest version. Importing this package registers them all."""

# ruff: noqa: F401, F403

from glassine.ir import Constant
from glassine.ops.activations import (
    Celu,
    Clip,
    Dropout,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    PRelu,
    Relu,
    Selu,
    Shrink,
    Sigmoid,
    Softplus,
    Softsign,
    Swish,
    ThresholdedRelu,
)
from glassine.ops.arithmetic import (
    Add,
    And,
    BitShift,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    Div,
    Equal,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
    Max,
    Mean,
    Min,
    Mod,
    Mul,
    Or,
    Pow,
    Sub,
    Sum,
    Where,
    Xor,
)
from glassine.ops.cast import BitCast, Cast, CastLike
from glassine.ops.control import If, Loop, Scan
from glassine.ops.cumulative import CumProd, CumSum, LogCumSumExp
from glassine.ops.einsum import Einsum
from glassine.ops.gather import Gather, GatherElements, GatherND
from glassine.ops.generate import ConstantOfShape, Range
from glassine.ops.linalg import Det, Gemm, MatMul
from glassine.ops.masks import EyeLike, OneHot, Trilu
from glassine.ops.movement import Concat, Expand, Pad, Slice, Split
from glassine.ops.nn import *
from glassine.ops.packing import Pack, Unpack
from glassine.ops.rearrange import CenterCropPad, DepthToSpace, ReverseSequence, SpaceToDepth, Tile
from glassine.ops.reduce import (
    ArgMax,
    ArgMin,
    Hardmax,
    LogSoftmax,
    ReduceL1,
    ReduceL2,
    ReduceLogSum,
    ReduceLogSumExp,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    ReduceSumSquare,
    Softmax,
)
from glassine.ops.scatter import ScatterElements, ScatterND, TensorScatter
from glassine.ops.search import Compress, NonZero, TopK, Unique
from glassine.ops.shapes import Flatten, Identity, Reshape, Shape, Size, Squeeze, StopGradient, Transpose, Unsqueeze
from glassine.ops.tail import *
from glassine.ops.unary import (
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    BitwiseNot,
    Ceil,
    Cos,
    Cosh,
    Erf,
    Exp,
    Expm1,
    Floor,
    IsInf,
    IsNaN,
    Log,
    Log1p,
    Neg,
    Not,
    Reciprocal,
    Round,
    Sign,
    Sin,
    Sinh,
    Sqrt,
    Tan,
    Tanh,
)
