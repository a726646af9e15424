"""A head phantom, and a simulated scan of it."""

from collections.abc import Sequence

import numpy as np

from lightning_kan.solvers.pet.ring import image_shape, ring_system

# The ellipses of Shepp and Logan (1974) with Toft's (1996) contrasts: value, half axes, centre, and turn in degrees.
_ELLIPSES = (
    (1.0, 0.69, 0.92, 0.0, 0.0, 0),
    (-0.8, 0.6624, 0.874, 0.0, -0.0184, 0),
    (-0.2, 0.11, 0.31, 0.22, 0.0, -18),
    (-0.2, 0.16, 0.41, -0.22, 0.0, 18),
    (0.1, 0.21, 0.25, 0.0, 0.35, 0),
    (0.1, 0.046, 0.046, 0.0, 0.1, 0),
    (0.1, 0.046, 0.046, 0.0, -0.1, 0),
    (0.1, 0.046, 0.023, -0.08, -0.605, 0),
    (0.1, 0.023, 0.023, 0.0, -0.606, 0),
    (0.1, 0.023, 0.046, 0.06, -0.605, 0),
)


def phantom(size: int | Sequence[int] = 128) -> np.ndarray:
    """Return the Shepp-Logan head, with values from 0 to 1."""
    height, width = image_shape(size)
    y, x = 1 - (2 * np.arange(height)[:, None] + 1) / height, (2 * np.arange(width) + 1) / width - 1
    image = np.zeros((height, width))
    for value, a, b, centre_x, centre_y, degrees in _ELLIPSES:
        turned = (x - centre_x + 1j * (y - centre_y)) * np.exp(-1j * np.radians(degrees))
        image += value * ((turned.real / a) ** 2 + (turned.imag / b) ** 2 <= 1)
    return image.round(12).clip(min=0)


def simulate(image: np.ndarray, detectors: int, total: float = 1e6, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return Poisson counts for each pair of a ring, about `total` in all, and the image on their scale."""
    image = np.asarray(image, np.float64)
    if image.ndim != 2 or not (np.isfinite(image).all() and image.min() >= 0 and image.any() and total > 0):
        raise ValueError("simulate needs a 2-D image of values that are 0 or more and not all 0, and a total above 0")
    means = ring_system(image.shape, detectors) @ image.ravel()
    scale = total / means.sum()
    return np.random.default_rng(seed).poisson(means * scale), image * scale
