"""ONNX's elementwise ops, on generated 32-bit values. Each keeps a NaN, and errs about as XLA's does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .....graph.epilogue import Step
from .code import F32, I8, I32, Value

# erf(x) / x as a quotient of polynomials in x², with the coefficients that XLA uses. Past the bound it rounds to 1.
_ERF_ABOVE = (
    2.2905065861350646e-4,
    3.4082910107109506e-3,
    0.050955695062380861,
    0.18520832239976145,
    1.128379143519084,
)
_ERF_BELOW = (
    *(-1.1791602954361697e-7, 2.3547966471313185e-5, 1.0179625278914885e-3, 0.014070470171167667),
    *(0.11098505178285362, 0.49746925110067538, 1.0),
)
_ERF_BOUND = 3.7439211627767994
_TANH_SERIES, _TANH_SERIES_BOUND = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0), 0.3
_LOG_2_HIGH = 0.693359375  # few enough bits that its multiples are exact
# Adding the first rounds a float to an integer, and leaves that in the low bits. The second adds an exponent's bias.
_WHOLE = 1.5 * 2**23
_ROUNDER = _WHOLE + 127


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.times_plus(*coefficients[:2])
    for coefficient in coefficients[2:]:
        total = total.times_plus(x, coefficient)
    return total


def exp(x: Value) -> Value:
    """Zero below -87.7, and infinite above 88.4."""
    x = x.at_least(-88).at_most(89)
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = power.times_plus(_LOG_2_HIGH - math.log(2), power.times_plus(-_LOG_2_HIGH, x))
    return _polynomial(rest, [1 / math.factorial(k) for k in range(7, -1, -1)]) * (shifted.view(I32) << 23).view(F32)


def _erf(x: Value) -> Value:
    square = x * x
    y = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return (square > _ERF_BOUND**2).choose(x.f.elementwise("copysign", 1, x), y)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(x * -1))


def _tanh(x: Value) -> Value:
    square = x * x
    return (square < _TANH_SERIES_BOUND**2).choose(x * _polynomial(square, _TANH_SERIES), 1 - 2 / (exp(x + x) + 1))


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * _sigmoid(x * (x * x).times_plus(0.044715, 1) * math.sqrt(8 / math.pi))
    return x * _erf(x * math.sqrt(0.5)).times_plus(0.5, 0.5)


def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return x.times_plus(alpha, beta).at_least(0).at_most(1)


def _cast(x: Value, **attrs: Any) -> Value:
    return x if x.is_float else x.cast("sitofp", F32)


def quantize(x: Value, scale: Value | None = None, zero: Value | None = None, *, is_signed: bool) -> Value:
    """A NaN gets the lowest code."""
    zero = x.f.constant(0, I32) if zero is None else zero
    lowest, steps = _cast((-128 if is_signed else 0) - zero), x if scale is None else x / scale
    steps = (steps > lowest).choose(steps, lowest).at_most(lowest + 255)
    return (steps + _WHOLE).view(I32) + (zero - int(np.float32(_WHOLE).view(np.int32)))


def _dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    return _cast(x if zero is None else x - zero) * scale


def load_widened(address: Value, dtype: np.dtype, lanes: int = 1) -> Value:
    """Bytes become 32-bit integers."""
    if dtype.itemsize == 1:
        return address.f.load(address, I8, lanes).cast("sext" if dtype == np.int8 else "zext", I32)
    return address.f.load(address, F32 if dtype == np.float32 else I32, lanes)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": Value.__add__,
    "Cast": _cast,
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Div": Value.__truediv__,
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: (x > 0).choose(x, x * alpha),
    "Mul": Value.__mul__,
    "PRelu": lambda x, slope: (x > 0).choose(x, x * slope),
    "QuantizeLinear": quantize,
    "Relu": lambda x: x.at_least(0),
    "Sigmoid": _sigmoid,
    "Sqrt": lambda x: x.f.elementwise("sqrt", x),
    "Sub": Value.__sub__,
    "Tanh": _tanh,
}


def apply_steps(steps: Sequence[Step], operands: Sequence[Value]) -> list[Value]:
    """The operands, and then each step's result."""
    values = list(operands)
    for step in steps:
        arguments = (None if position is None else values[position] for position in step.positions)
        values.append(FUNCTIONS[step.kind](*arguments, **dict(step.attrs)))
    return values
