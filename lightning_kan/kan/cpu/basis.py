"""The Gaussians, the SiLU and their derivatives, on panels with a feature in each row and a sample in each lane."""

import math

import numpy as np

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
_ROOT_LOG2_E = float(np.float32(math.sqrt(_LOG2_E)))

# A run of evenly spaced Gaussians is worked out from the one at _ANCHOR, in both directions.
_RUN, _ANCHOR = 8, 3
_REACH = 5.3  # In spacings. A Gaussian has ended there.
_UNEVENNESS = 1e-6  # In spacings: about what rounding the centres to float32 leaves.
# The powers in a run span 2 ** -205 to 2 ** 23. Raised by this many doublings, they are all normal numbers.
_LIFT = 100.0
_LOWERED = tuple(2.0 ** (-(((k - _ANCHOR) * _ROOT_LOG2_E) ** 2) - _LIFT) for k in range(_RUN))


@inline_kernel
def _doublings(a: Vector, b: Vector, lift: float) -> tuple[Vector, Vector]:
    """Two factors of ``2 ** (a * b + lift)``, for a whole ``lift``. The product is not rounded, and a NaN is kept."""
    rounded = fma(a, b, _ROUNDER + lift)
    rest = fma(a, b, (_ROUNDER + lift) - rounded)
    # The least-squares polynomial for 2 ** rest on [-0.5, 0.5] that is 1 at 0. A run multiplies its error by five.
    power = fma(rest, 0.000153707155, 0.00133998578)
    power = fma(rest, power, 0.00961837328)
    power = fma(rest, power, 0.0555032901)
    power = fma(rest, power, 0.240226485)
    power = fma(rest, power, 0.693147206)
    return fma(rest, power, 1.0), low_bits_as_exponent(rounded)


@inline_kernel
def halve(times: Vector) -> Vector:
    """``2 ** -times`` for ``times >= 0``. It is exactly zero from 40 on, and keeps a NaN."""
    fraction, whole = _doublings(if_less(_LAST_HALVING, times, _LAST_HALVING, times), splat(-1.0), 0.0)
    return fma(fraction, whole, -_SMALLEST)


@inline_kernel
def _sigmoid(x: Vector) -> Vector:
    tail = halve(magnitude(x) * _LOG2_E)
    return if_less(x, 0.0, tail, 1.0) / (tail + 1.0)


@inline_kernel
def _store_from_power(basis: Pointer, k: int, power: Vector) -> None:
    gaussian = fma(power, _LOWERED[k], -_SMALLEST)
    store(basis + k * PANEL, if_less(gaussian, 0.0, 0.0, gaussian))


@inline_kernel
def _even_run(basis: Pointer, z: Pointer, samples: int, anchor: float, spacing: float) -> None:
    """Eight Gaussians from two exponentials: ``exp(-(d - j) ** 2) = exp(-d ** 2) * exp(2 * d) ** j * exp(-j ** 2)``."""
    scale = splat(_ROOT_LOG2_E / spacing)
    least, most = splat((-_ANCHOR - _REACH) * _ROOT_LOG2_E), splat((_RUN - 1 - _ANCHOR + _REACH) * _ROOT_LOG2_E)
    # Two loops, since one's chain of dependent instructions would be too long for the processor to overlap its rounds.
    for lane in range(0, samples, LANES):
        distance = (load(z + lane) - anchor) * scale
        distance = if_less(distance, least, least, distance)
        distance = if_less(most, distance, most, distance)
        fraction, whole = _doublings(distance, 0.0 - distance, _LIFT)
        store(basis + lane, fraction * whole)
        fraction, whole = _doublings(distance, splat(2 * _ROOT_LOG2_E), 0.0)
        store(basis + (PANEL + lane), fraction * whole)
    for lane in range(0, samples, LANES):
        rows = basis + lane
        power, up = load(rows), load(rows + PANEL)
        down = 1.0 / up
        _store_from_power(rows, _ANCHOR, power)
        above, below = power * up, power * down
        _store_from_power(rows, _ANCHOR + 1, above)
        _store_from_power(rows, _ANCHOR - 1, below)
        above, below = above * up, below * down
        _store_from_power(rows, _ANCHOR + 2, above)
        _store_from_power(rows, _ANCHOR - 2, below)
        above, below = above * up, below * down
        _store_from_power(rows, _ANCHOR + 3, above)
        _store_from_power(rows, _ANCHOR - 3, below)
        _store_from_power(rows, _ANCHOR + 4, above * up)


@kernel
def count_in_even_runs(grid: Pointer, grids: int, spacing: float) -> int:
    """Return how many of the first centres make whole runs of eight that lie ``spacing`` apart."""
    for k in range(grids - grids % _RUN):
        anchor = k - k % _RUN + _ANCHOR
        if not abs(grid[k] - grid[anchor] - (k - anchor) * spacing) <= _UNEVENNESS * spacing:
            return k - k % _RUN
    return grids - grids % _RUN


@kernel
def gaussians(basis: Pointer, z: Pointer, samples: int, grid: Pointer, grids: int, even: int, spacing: float) -> None:
    """Fill the panel ``basis`` (grids, samples) from a feature's row ``z``. See :func:`count_in_even_runs`."""
    for k in range(0, even, _RUN):
        _even_run(basis + k * PANEL, z, samples, grid[k + _ANCHOR], spacing)
    scale = splat(_ROOT_LOG2_E / spacing)
    for k in range(even, grids):
        for lane in range(0, samples, LANES):
            distance = (load(z + lane) - grid[k]) * scale
            store(basis + (k * PANEL + lane), halve(distance * distance))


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
