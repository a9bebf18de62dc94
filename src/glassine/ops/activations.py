"""Activation functions, and Dropout."""

from __future__ import annotations

import math

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, boolean, f64
from glassine.errors import RunError, ShapeError
from glassine.ir import Value, op
from glassine.ir.sizes import broadcast_to, common_dtype
from glassine.ops.arithmetic import Greater, Less, Where
from glassine.ops.cast import Cast
from glassine.ops.common import BOOLEAN, FLOATS, IN_PLACE, NUMBERS, require_choice, require_scalar, widen, widened
from glassine.ops.generate import ConstantOfShape
from glassine.ops.shapes import Identity, Shape
from glassine.ops.spelling import in_float32, like
from glassine.ops.unary import Abs, Erf, Exp, Tanh, erf, unary

_activation = op(dtypes={"x": FLOATS}, elementwise=True, in_place=IN_PLACE)
_numeric_activation = op(dtypes={"x": NUMBERS}, elementwise=True, in_place=IN_PLACE)


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-x)), without overflow."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


Relu = unary("Relu", "max(x, 0); NaN stays.", lambda x: np.maximum(x, 0), NUMBERS, lambda x: dims.maximum(x, 0))
Sigmoid = unary("Sigmoid", "1 / (1 + exp(-x)).", sigmoid)
Softplus = unary("Softplus", "log(1 + exp(x)).", lambda x: np.logaddexp(x, 0))
Softsign = unary("Softsign", "x / (1 + |x|).", lambda x: x / (1 + np.abs(x)))
Mish = unary("Mish", "x * tanh(softplus(x)).", lambda x: x * np.tanh(np.logaddexp(x, 0)))

Softsign.decomposition(in_float32(lambda x: x / (Abs(x) + 1.0)))
Mish.decomposition(in_float32(lambda x: x * Tanh(Softplus(x))))


@_numeric_activation
def Clip(x: TensorType, low: TensorType | None = None, high: TensorType | None = None) -> TensorType:
    """min(max(x, low), high), for scalar bounds; NaN stays."""
    common_dtype((x, low, high))
    require_scalar(low, "the lower bound")
    require_scalar(high, "the upper bound")
    return x


@Clip.reference
@widened
def _(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> np.ndarray:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@_activation
def LeakyRelu(x: TensorType, *, alpha: float = 0.009999999776482582) -> TensorType:
    """x, or alpha * x where x is negative."""
    return x


LeakyRelu.reference(widened(lambda x, *, alpha: np.where(x < 0, alpha * x, x)))


@_numeric_activation
def PRelu(x: TensorType, slope: TensorType) -> TensorType:
    """x, or slope * x where x is negative."""
    common_dtype((x, slope))
    broadcast_to(slope.shape, x.shape, "the slope")
    return x


PRelu.reference(widened(lambda x, slope: np.where(x < 0, slope * x, x)))
PRelu.decomposition(lambda x, slope: Where(Less(x, 0), slope * x, x))


@_activation
def ThresholdedRelu(x: TensorType, *, alpha: float = 1.0) -> TensorType:
    """x where it exceeds alpha, else 0."""
    return x


ThresholdedRelu.reference(widened(lambda x, *, alpha: np.where(x > alpha, x, 0)))
ThresholdedRelu.decomposition(in_float32(lambda x, *, alpha: Where(Greater(x, alpha), x, 0.0)))


@_activation
def HardSigmoid(x: TensorType, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> TensorType:
    """clip(alpha * x + beta, 0, 1)."""
    return x


HardSigmoid.reference(widened(lambda x, *, alpha, beta: np.clip(alpha * x + beta, 0, 1)))

HardSwish = unary("HardSwish", "x * clip(x / 6 + 1/2, 0, 1).", lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
HardSwish.decomposition(in_float32(lambda x: x * HardSigmoid(x, alpha=1 / 6, beta=0.5)))


@_activation
def Elu(x: TensorType, *, alpha: float = 1.0) -> TensorType:
    """x, or alpha * (exp(x) - 1) where x is negative."""
    return x


Elu.reference(widened(lambda x, *, alpha: np.where(x < 0, alpha * np.expm1(x), x)))
Elu.decomposition(in_float32(lambda x, *, alpha: Where(Less(x, 0.0), (Exp(x) - 1.0) * alpha, x)))


@_activation
def Selu(x: TensorType, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> TensorType:
    """gamma * elu(x)."""
    return x


Selu.reference(widened(lambda x, *, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(x), x)))
Selu.decomposition(in_float32(lambda x, *, alpha, gamma: Elu(x, alpha=alpha) * gamma))


@_activation
def Celu(x: TensorType, *, alpha: float = 1.0) -> TensorType:
    """x, or alpha * (exp(x / alpha) - 1) where x is negative."""
    return x


Celu.reference(widened(lambda x, *, alpha: np.where(x < 0, alpha * np.expm1(x / alpha), x)))
Celu.decomposition(in_float32(lambda x, *, alpha: Where(Less(x, 0.0), (Exp(x / alpha) - 1.0) * alpha, x)))


@_activation
def Swish(x: TensorType, *, alpha: float = 1.0) -> TensorType:
    """x * sigmoid(alpha * x)."""
    return x


Swish.reference(widened(lambda x, *, alpha: x * sigmoid(alpha * x)))
Swish.decomposition(in_float32(lambda x, *, alpha: x * Sigmoid(x if alpha == 1 else x * alpha)))


@_activation
def Gelu(x: TensorType, *, approximate: str = "none") -> TensorType:
    """x times the normal distribution function of x, or its "tanh" approximation."""
    require_choice("approximate", approximate, ("none", "tanh"))
    return x


@Gelu.reference
@widened
def gelu(x: np.ndarray, *, approximate: str = "none") -> np.ndarray:
    """Return the GELU of `x`."""
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@Gelu.decomposition
@in_float32
def _(x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
    return x * (Erf(x / math.sqrt(2)) + 1.0) * 0.5


@_numeric_activation
def Shrink(x: TensorType, *, bias: float = 0.0, lambd: float = 0.5) -> TensorType:
    """x moved toward zero by `bias` where |x| exceeds `lambd`, else 0."""
    return x


Shrink.reference(widened(lambda x, *, bias, lambd: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))))


@Shrink.decomposition
@in_float32
def _(x: Value, *, bias: float, lambd: float) -> Value:
    if x.dtype.is_integer:
        return Cast(Shrink(Cast(x, to=f64), bias=bias, lambd=lambd), to=x.dtype)
    return Where(Less(x, like(x, -lambd)), x + bias, Where(Greater(x, lambd), x - bias, 0.0))


@op(dtypes={"training_mode": BOOLEAN}, outputs=(1, 2), random=True, in_place=IN_PLACE)
def Dropout(
    x: TensorType,
    ratio: TensorType | None = None,
    training_mode: TensorType | None = None,
    *,
    seed: int | None = None,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """In training, x with a random share `ratio` zeroed and the rest scaled up, else x; and the mask of those kept."""
    if not x.dtype.is_float or not (ratio is None or ratio.dtype.is_float):
        raise ShapeError("its input and its ratio must be floats")
    require_scalar(ratio, "the ratio")
    require_scalar(training_mode, "the training mode")
    return (x, x.with_dtype(boolean))[:outputs]


@Dropout.reference
def _(
    x: np.ndarray,
    ratio: np.ndarray | None = None,
    training_mode: np.ndarray | None = None,
    *,
    seed: int | None,
    outputs: int,
) -> tuple[np.ndarray, ...]:
    if training_mode is None or not training_mode.item():
        return (x, np.ones(x.shape, bool))[:outputs]
    share = 0.5 if ratio is None else widen(ratio).item()
    if not 0 <= share < 1:
        raise RunError(f"the ratio is {share}, but must be at least 0 and below 1")
    kept = np.random.RandomState(None if seed is None else seed % 2**32).random_sample(x.shape) >= share
    return ((widen(x) * kept / (1 - share)).astype(x.dtype), kept)[:outputs]


@Dropout.decomposition
def _(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None, outputs: int
) -> Value | tuple[Value, Value] | None:
    def is_zero(setting: Value | None) -> bool:
        return setting is not None and setting.constant is not None and not setting.constant.any()

    if training_mode is not None and not is_zero(training_mode) and not is_zero(ratio):
        return None
    return Identity(x) if outputs == 1 else (Identity(x), ConstantOfShape(Shape(x), value=np.array([True])))
