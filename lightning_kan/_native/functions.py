"""Elementary functions for kernels, to about float32's precision. Each keeps a NaN."""

import math
from collections.abc import Sequence

from lightning_kan._native.language import FLOAT, INT32, Operand, Value, constant, intrinsic, shuffle, where

LOG2_E = math.log2(math.e)
# Adding this rounds a float32 to an integer, and leaves that integer plus the exponent's bias in the low bits.
_ROUNDER = 1.5 * 2.0**23 + 127.0
# The least-squares polynomial for 2 ** x on [-0.5, 0.5] that is 1 at 0.
_POWER = 1.0, 0.693147206, 0.240226485, 0.0555032901, 0.00961837328, 0.00133998578, 0.000153707155
_ROOT_OF_HALF = 0x3F3504F3  # Its bits.


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, in one instruction where there is one."""
    return intrinsic("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def at_least(x: Value, low: Operand) -> Value:
    return where(x < low, low, x)


def at_most(x: Value, high: Operand) -> Value:
    return where(x > high, high, x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return at_most(at_least(x, low), high)


def whole(x: Value) -> Value:
    """Cut off towards zero, as int32. What is too large becomes a billion, and NaN minus that."""
    return where(x > -1e9, at_most(x, 1e9), -1e9).to(INT32)


def total(x: Value) -> Value:
    """The sum of the lanes."""
    while (half := x.lanes // 2) > 1:
        x = shuffle(x, x, range(half)) + shuffle(x, x, range(half, 2 * half))
    return x if x.lanes == 1 else x.lane(0) + x.lane(1)


def power_of_two(a: Value, b: Operand) -> Value:
    """`2 ** (a * b)`, where that is a normal number. The product is not rounded."""
    rounded = fma(a, b, _ROUNDER)
    return _polynomial(fma(a, b, _ROUNDER - rounded), _POWER) * (rounded.bits_as(INT32) << 23).bits_as(FLOAT)


def decay(x: Value) -> Value:
    """`exp(-x)` for `x >= 0`. It levels off at 4e-18, whose square is still a normal number."""
    return power_of_two(at_most(x, 40.0), -LOG2_E)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + power_of_two(clamp(x, -40.0, 40.0), -LOG2_E))


def tanh(x: Value) -> Value:
    tail = decay(abs(x) * 2.0)
    return with_sign((1.0 - tail) / (1.0 + tail), x)


def with_sign(size: Value, sign: Value) -> Value:
    return intrinsic("copysign", size, sign)


def log1p(x: Value) -> Value:
    """`log(1 + x)` for a finite `x >= 0`: the exponent, and the series of `2 artanh` for the mantissa."""
    exponent = ((x + 1.0).bits_as(INT32) - _ROOT_OF_HALF) >> 23
    mantissa = ((x + 1.0).bits_as(INT32) - (exponent << 23)).bits_as(FLOAT)
    excess = where(x >= math.sqrt(2) - 1, mantissa - 1.0, x)
    ratio = excess / (excess + 2.0)
    series = _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)]) * ratio
    return fma(where(x >= math.sqrt(2) - 1, exponent.to(FLOAT), 0.0), math.log(2), series)


def sine(turns: Value) -> Value:
    """`sin(2 pi turns)`."""
    near = turns - ((turns + _ROUNDER) - _ROUNDER)
    angle = where(abs(near) > 0.25, with_sign(constant(0.5, FLOAT, near.lanes), near) - near, near) * (2 * math.pi)
    return _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]) * angle


def chance(probability: Value | float, seed: Value, stream: Value | int, rows: Value) -> Value:
    """Whether an event happens to each of `rows`. It is a hash, so it does not depend on which thread asks."""
    draws = _scrambled(_scrambled((seed + stream).to(INT32)) + rows) >> 8
    return draws < (constant(probability) * 2.0**24).to(INT32)


def _scrambled(bits: Value) -> Value:
    """The finaliser of MurmurHash3 (Appleby), without its last shift, which only changes low bits."""
    bits = (bits ^ (bits >> 16)) * (0x85EBCA6B - 2**32)
    return (bits ^ (bits >> 13)) * (0xC2B2AE35 - 2**32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(x, result, coefficient)
    return result
