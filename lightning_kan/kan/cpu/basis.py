"""The Gaussians, the SiLU and their derivatives, on panels with a feature in each row and a sample in each lane."""

import math

from lightning_kan.kan.cpu.blocks import PANEL
from lightning_kan.kan.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    fma,
    if_less,
    inline_kernel,
    kernel,
    load,
    low_bits_as_exponent,
    magnitude,
    splat,
    store,
)

# Tails end at 2 ** -40, far below float32's resolution of a sum, and far enough above the subnormal range that their
# products with gradients, and an optimiser's squares of those, stay out of it: subnormals cost about 100 cycles each.
_LAST_HALVING = 40.0
_SMALLEST = 2.0**-_LAST_HALVING
# Adding this rounds a float32 to an integer, and leaves that integer plus the exponent's bias in the low bits.
_ROUNDER = 1.5 * 2.0**23 + 127.0
_LOG2_E = math.log2(math.e)
_ROOT_LOG2_E = math.sqrt(_LOG2_E)


@inline_kernel
def _halve(times: Vector) -> Vector:
    """``2 ** -times`` for ``times >= 0``, to float32's precision. It is exactly zero from 40 on, and keeps a NaN."""
    times = if_less(_LAST_HALVING, times, _LAST_HALVING, times)
    rounded = _ROUNDER - times
    rest = times + (rounded - _ROUNDER)
    # The minimax polynomial for 2 ** -rest on [-0.5, 0.5] that is 1 at 0.
    power = fma(rest, -0.0013264736, 0.00967151585)
    power = fma(rest, power, -0.0555073375)
    power = fma(rest, power, 0.24022242)
    power = fma(rest, power, -0.693146978)
    power = fma(rest, power, 1.0)
    return fma(power, low_bits_as_exponent(rounded), -_SMALLEST)


@inline_kernel
def _sigmoid(x: Vector) -> Vector:
    tail = _halve(magnitude(x) * _LOG2_E)
    return if_less(x, 0.0, tail, 1.0) / (tail + 1.0)


@kernel
def gaussians(basis: Pointer, z: Pointer, samples: int, grid: Pointer, grids: int, spacing: float) -> None:
    """Fill the panel ``basis`` (grids, samples) from one feature's row ``z`` (samples)."""
    scale = splat(_ROOT_LOG2_E / spacing)
    for lane in range(0, samples, LANES):
        value = load(z + lane)
        for k in range(grids):
            distance = (value - grid[k]) * scale
            store(basis + (k * PANEL + lane), _halve(distance * distance))


@kernel
def gaussians_backward(
    z: Pointer,
    basis: Pointer,
    basis_grad: Pointer,
    features: int,
    samples: int,
    grid: Pointer,
    grids: int,
    spacing: float,
) -> None:
    """Replace the panel ``z`` with its gradient, given the panel that :func:`gaussians` made and its gradient."""
    scale = splat(1.0 / spacing)
    for feature in range(features):
        for lane in range(0, samples, LANES):
            value = load(z + (feature * PANEL + lane))
            total = splat(0.0)
            for k in range(grids):
                place = (feature * grids + k) * PANEL + lane
                total = fma(load(basis + place) * (value - grid[k]), load(basis_grad + place), total)
            store(z + (feature * PANEL + lane), total * scale * (scale * -2.0))


@kernel
def silu(activation: Pointer, x: Pointer, features: int, samples: int) -> None:
    """Fill the panel ``activation`` (features) from the panel ``x``."""
    for start in range(0, features * PANEL, PANEL):
        for place in range(start, start + samples, LANES):
            value = load(x + place)
            store(activation + place, value * _sigmoid(value))


@kernel
def silu_backward(x_grad: Pointer, x: Pointer, activation_grad: Pointer, features: int, samples: int) -> None:
    """Fill the panel ``x_grad``, which may be ``x`` itself, from ``x`` and the gradient of its SiLU."""
    for start in range(0, features * PANEL, PANEL):
        for place in range(start, start + samples, LANES):
            value = load(x + place)
            gate = _sigmoid(value)
            store(x_grad + place, load(activation_grad + place) * gate * fma(value, 1.0 - gate, 1.0))
