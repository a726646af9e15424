"""A simulated ring scanner: its system matrix, a head phantom, and the counts of a scan."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_kan._core.partition import steps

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


def image_shape(size: int | Sequence[int]) -> tuple[int, ...]:
    shape = (size, size) if isinstance(size, int | np.integer) else tuple(size)
    if not shape or not all(isinstance(side, int | np.integer) and side >= 1 for side in shape):
        raise ValueError(f"size must be the pixels along a side, or a list of sides; got {size!r}")
    return tuple(map(int, shape))


def detectors_for(bins: int) -> int | None:
    """Return how many detectors have this many pairs, if any number does."""
    detectors = (1 + math.isqrt(1 + 8 * bins)) // 2
    return detectors if detectors * (detectors - 1) == 2 * bins else None


def ring_system(size: int | Sequence[int], detectors: int, bins: slice = slice(None)) -> Any:
    """Return some rows of the float32 SciPy CSR matrix (pairs, pixels) of how far each pair's line runs in each pixel.

    Pairs are in the order of `numpy.triu_indices(detectors, 1)`, and pixels row by row from the top left. The ring
    passes through the image's corners, with detector k at the angle `2 pi (k + 1/2) / detectors`, anticlockwise from
    the right. The tracing is Siddon's (1985).
    """
    from scipy.sparse import csr_array

    if len(shape := image_shape(size)) != 2 or detectors < 2:
        raise ValueError(f"a ring needs a 2-D image and 2 or more detectors; got size {size} and {detectors}")
    angles, middle = 2 * np.pi * (np.arange(detectors) + 0.5) / detectors, np.array(shape) / 2
    places = middle + math.hypot(*middle) * np.stack([-np.sin(angles), np.cos(angles)], 1)
    starts, ends = (places[which[bins]] for which in np.triu_indices(detectors, 1))
    rows, pixels, lengths = np.zeros(len(starts) + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32)
    for part in steps(len(starts), max(1, (1 << 15) // sum(shape))):
        counts, *pieces = _trace(starts[part], ends[part], shape)
        rows[part.start + 1 : part.stop + 1] = rows[part.start] + counts.cumsum()
        for whole, piece in zip((pixels, lengths), pieces, strict=True):
            whole.resize(rows[part.stop], refcheck=False)  # In place, where joining the pieces would hold them twice.
            whole[rows[part.start] :] = piece
    rows = rows.astype(np.int32) if rows[-1] < 2**31 else rows
    system = csr_array((lengths, pixels, rows), shape=(len(starts), math.prod(shape)))
    system.sum_duplicates()
    return system


def _trace(starts: np.ndarray, ends: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each line where it crosses the grid. Return the pieces in each line, and their pixels and lengths."""
    runs = ends - starts
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = [(np.arange(side + 1) - starts[:, [axis]]) / runs[:, [axis]] for axis, side in enumerate(shape)]
    cuts = np.sort(np.nan_to_num(np.concatenate(crossings, 1)).clip(0, 1), 1)
    lengths, middles = np.diff(cuts) * np.hypot(*runs.T)[:, None], (cuts[:, 1:] + cuts[:, :-1]) / 2
    down, across = (np.floor(starts[:, [axis]] + middles * runs[:, [axis]]).astype(np.int32) for axis in (0, 1))
    inside = (lengths > 1e-9) & (down >= 0) & (down < shape[0]) & (across >= 0) & (across < shape[1])
    return inside.sum(1), (down * shape[1] + across)[inside], lengths[inside].astype(np.float32)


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
