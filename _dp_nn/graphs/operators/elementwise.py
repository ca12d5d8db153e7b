"""Arithmetic, comparisons, casts and activations. At a kink, the gradient is PyTorch's."""

import functools
import math

import jax
import numpy as np
import scipy.special

from _dp_nn import layers
from _dp_nn.graphs import element_types
from _dp_nn.graphs.operators import registry
from _dp_nn.graphs.operators.registry import Array, Call, Layout, require_modest

operator = functools.partial(registry.operator, layout=Layout.ELEMENTWISE)

_AS_IN_NUMPY = {
    "Add": "add",
    "And": "logical_and",
    "Ceil": "ceil",
    "Cos": "cos",
    "Equal": "equal",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
}


def _broadcasting(function: str, call: Call, *operands: Array) -> Array:
    require_modest(call, np.broadcast_shapes(*(x.shape for x in operands)))
    return getattr(call.xp, function)(*operands)


def _folding(function: str, call: Call, *operands: Array) -> Array:
    return functools.reduce(functools.partial(_broadcasting, function, call), operands)


for _name, _function in _AS_IN_NUMPY.items():
    operator(_name)(functools.partial(_broadcasting, _function))
for _name, _function in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    operator(_name)(functools.partial(_folding, _function))


@operator("Mean")
def mean(call: Call, *operands: Array) -> Array:
    return _folding("add", call, *operands) / len(operands)


@operator("Abs")
def absolute(call: Call, x: Array) -> Array:
    return call.xp.where(x == 0, call.xp.zeros_like(x), abs(x))


@operator("Div")
def divide(call: Call, x: Array, y: Array) -> Array:
    if element_types.is_float(x.dtype):
        return _broadcasting("divide", call, x, y)
    return (x - _broadcasting("fmod", call, x, y)) // y  # rounds towards zero


@operator("Mod")
def modulo(call: Call, x: Array, y: Array, *, fmod: int = 0) -> Array:
    return _broadcasting("fmod" if fmod else "mod", call, x, y)


@operator("Pow")
def power(call: Call, x: Array, y: Array) -> Array:
    return _broadcasting("power", call, x, y).astype(x.dtype)


@operator("IsInf")
def is_infinite(call: Call, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return call.xp.isinf(x) & call.xp.where(x > 0, bool(detect_positive), bool(detect_negative))


def _converted(call: Call, x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype if call.xp is np else jax.dtypes.canonicalize_dtype(dtype))


# `saturate` and `round_mode` bear only on 8-bit floats, which are refused.
@operator("Cast", modes={"to": element_types.SUPPORTED})
def cast(call: Call, x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return _converted(call, x, element_types.SUPPORTED[to])


@operator("CastLike")
def cast_like(call: Call, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _converted(call, x, like.dtype)


@operator("Identity")
def identity(_: Call, x: Array) -> Array:
    return x


@operator("Dropout", static=[2], outputs=2)
def dropout(
    _: Call, x: Array, ratio: Array = None, training_mode: bool = False, *, seed: int = 0
) -> tuple[Array, Array]:
    if training_mode:
        raise ValueError("it is in training mode; export the model in evaluation mode")
    return x, np.ones(x.shape, bool)


@operator("Relu")
def relu(call: Call, x: Array) -> Array:
    return call.xp.where(x <= 0, call.xp.zeros_like(x), x)


@operator("Clip")
def clip(call: Call, x: Array, low: Array = None, high: Array = None) -> Array:
    """The gradient at a bound is 0, as that of ReLU6 is."""
    if low is not None:
        x = call.xp.where(x <= low, low, x)
    return x if high is None else call.xp.where(x >= high, high, x)


@operator("LeakyRelu")
def leaky_relu(call: Call, x: Array, *, alpha: float = 0.01) -> Array:
    return call.xp.where(x > 0, x, alpha * x)


@operator("PRelu")
def parametric_relu(call: Call, x: Array, slope: Array) -> Array:
    return call.xp.where(x > 0, x, slope * x)


@operator("Elu")
def elu(call: Call, x: Array, *, alpha: float = 1.0) -> Array:
    negative = call.xp.where(x > 0, 0, x)  # an overflow in the unused branch would spoil the gradient
    return call.xp.where(x > 0, x, alpha * call.xp.expm1(negative))


@operator("Selu")
def selu(
    call: Call, x: Array, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Array:
    return gamma * elu(call, x, alpha=alpha)


@operator("Celu")
def celu(call: Call, x: Array, *, alpha: float = 1.0) -> Array:
    return alpha * elu(call, x / alpha)


@operator("Sigmoid")
def sigmoid(call: Call, x: Array) -> Array:
    return scipy.special.expit(x).astype(x.dtype) if call.xp is np else jax.nn.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(call: Call, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return clip(call, alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(call: Call, x: Array) -> Array:
    return x * clip(call, x + 3, 0, 6) / 6


@operator("Swish")
def swish(call: Call, x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(call, alpha * x)


@operator("Softplus")
def softplus(call: Call, x: Array) -> Array:
    return call.xp.logaddexp(x, 0)


@operator("Softsign")
def softsign(_: Call, x: Array) -> Array:
    return x / (1 + abs(x))


@operator("Mish")
def mish(call: Call, x: Array) -> Array:
    return x * call.xp.tanh(softplus(call, x))


@operator("Erf")
def erf(call: Call, x: Array) -> Array:
    return scipy.special.erf(x).astype(x.dtype) if call.xp is np else jax.lax.erf(x)


@operator("Gelu", modes={"approximate": ["none", "tanh"]})
def gelu(call: Call, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return x * (1 + call.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(call, x / math.sqrt(2))) / 2 if call.xp is np else layers.gelu(x)
