"""Activation functions of vectors, exact to a few roundings of float32. A NaN stays a NaN."""

import math

from asyncrl.engine.kernels.vectors import Vector, as_exponent, broadcast, if_less, kernel
from asyncrl.engine.layout import ELU, RELU, TANH

_LIMIT = 87.0  # Beyond this, an exponential would leave float32's range.
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # It has so few bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, and leaves that, biased as an exponent, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel
def _exp_in_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return 2^n and exp(r) - 1, where x is n log 2 + r. So r is small, and a series is enough."""
    low, high = broadcast(-_LIMIT), broadcast(_LIMIT)
    x = if_less(x, low, low, if_less(high, x, high, x))
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return as_exponent(rounded), r + r * r * (1 / 2 + r * (1 / 6 + r * series))


@kernel
def expm1(x: Vector) -> Vector:
    """Return exp(x) - 1, which stops growing at the limit."""
    power, rest = _exp_in_parts(x)
    return power * rest + (power - 1.0)


@kernel
def exp(x: Vector) -> Vector:
    """Return exp(x), or 0 where that would be subnormal."""
    near_limit = broadcast(_LIMIT - 8)  # From here on, a factor is taken out, and put back after.
    power, rest = _exp_in_parts(if_less(near_limit, x, x - 8.0, x))
    result = power * rest + power
    result = if_less(near_limit, x, result * math.exp(8.0), result)
    return if_less(x, broadcast(-_LIMIT), broadcast(0.0), result)


@kernel
def tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (grown + 2.0)


@kernel
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (expm1(0.0 - x) + 2.0)


@kernel
def activate(x: Vector, activation: int) -> Vector:
    """Apply one of the activations of `layout.py`."""
    zero = broadcast(0.0)
    if activation == RELU:
        return if_less(x, zero, zero, x)
    if activation == TANH:
        return tanh(x)
    if activation == ELU:
        return if_less(x, zero, expm1(x), x)
    return x


@kernel
def before_activation(gradient: Vector, y: Vector, activation: int) -> Vector:
    """Turn the gradient of an activation's output `y` into that of its input."""
    zero = broadcast(0.0)
    if activation == RELU:
        return if_less(zero, y, gradient, zero)
    if activation == TANH:
        return gradient * (1.0 - y * y)
    if activation == ELU:
        return if_less(y, zero, gradient * (y + 1.0), gradient)
    return gradient
