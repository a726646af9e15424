"""Eight evenly spaced Gaussians from two exponentials: `exp(-(d - j)²) = exp(-d²) exp(2 d)^j exp(-j²)`."""

import math

from lightning_kan._native.functions import LOG2_E, clamp, power_of_two
from lightning_kan._native.language import Value

RUN = 8
OFFSETS = [k - (RUN - 1) / 2 for k in range(RUN)]
"""Of their centres from the middle of the run, in spacings."""
_REACH = 8.6  # Here the outermost is 5e-12, and every power is still a normal number or a harmless zero.


def gaussians(distance: Value) -> list[Value]:
    """Return the Gaussians at a distance from the middle of the run, in spacings."""
    distance = clamp(distance, -_REACH, _REACH)
    up = power_of_two(distance, 2 * LOG2_E)
    down = 1.0 / up
    above = [power_of_two(distance, (1.0 - distance) * LOG2_E)]
    below = [above[0] * down]
    while len(above) < RUN // 2:
        above.append(above[-1] * up)
        below.append(below[-1] * down)
    return [power * math.exp(-(j**2)) for power, j in zip(below[::-1] + above, OFFSETS, strict=True)]
