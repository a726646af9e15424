"""Coordinate descent on a quadratic with an L1 penalty, with Bertrand and Massias's (2021) Anderson extrapolation."""

import numpy as np

from lightning_kan._core.jit import compiled, vectorised

_DEPTH, _MOST_ROUNDS = 5, 400


@compiled
def descend(
    matrix: np.ndarray, is_root: bool, slopes: np.ndarray, start: np.ndarray, penalties: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """Minimise `slopes.d + d.H.d / 2 + penalties.|start + d|`, until no slope is off by more than `allowed`.

    `matrix` is H, or if `is_root` a matrix Z (n, any) with H = Z Z^T. Returns `start + d`.
    """
    n, width = matrix.shape
    diagonal = np.empty(n)
    for j in range(n):
        diagonal[j] = _dot(matrix[j], matrix[j]) if is_root else matrix[j, j]
    # The points, and their d times `matrix`.
    points, images = np.empty((_DEPTH + 1, n)), np.zeros((_DEPTH + 1, width), matrix.dtype)
    point, image = start.copy(), np.zeros(width, matrix.dtype)
    for _ in range(_MOST_ROUNDS):
        for sweep in range(_DEPTH + 1):
            # Only the first sweep of a round looks at the coordinates that are 0.
            if _sweep(matrix, is_root, diagonal, slopes, penalties, allowed, point, image, sweep == 0):
                if sweep == 0:
                    return point
                break
            _copy(point, points[sweep])
            _copy(image, images[sweep])
        else:
            mix = _mixture(points)
            tried, tried_image = np.zeros(n), np.zeros(width, matrix.dtype)
            for k in range(_DEPTH):
                _add(tried, mix[k], points[k + 1])
            # Worked out afresh, since the large weights of the mixture would magnify the images' rounding.
            _copy(image, tried_image)
            for j in range(n):
                tried[j] = tried[j] if tried[j] * point[j] > 0 or not penalties[j] else 0.0
                if tried[j] != point[j]:
                    _add(tried_image, tried[j] - point[j], matrix[j])
            problem = is_root, slopes, start, penalties
            if _value(*problem, tried, tried_image) < _value(*problem, point, image):
                point, image = tried, tried_image
    return point


@compiled
def _sweep(
    matrix: np.ndarray,
    is_root: bool,
    diagonal: np.ndarray,
    slopes: np.ndarray,
    penalties: np.ndarray,
    allowed: np.ndarray,
    point: np.ndarray,
    image: np.ndarray,
    everything: bool,
) -> bool:
    """Update each coordinate once. Return whether all were already close enough."""
    close = True
    for j in range(len(point)):
        if diagonal[j] > 1e-30 and (everything or point[j]):
            free = point[j] * diagonal[j] - slopes[j] - (_dot(matrix[j], image) if is_root else image[j])
            moved = np.sign(free) * max(0.0, abs(free) - penalties[j]) / diagonal[j]
            if moved != point[j]:
                close &= abs(moved - point[j]) * diagonal[j] <= allowed[j]
                _add(image, moved - point[j], matrix[j])
                point[j] = moved
    return close


@compiled
def _mixture(points: np.ndarray) -> np.ndarray:
    """Return the weights, with a sum of 1, of the shortest mixture of the steps between the points."""
    moves, system = points[1:] - points[:-1], np.ones((_DEPTH, _DEPTH + 1))
    for a in range(_DEPTH):
        for b in range(_DEPTH):
            system[a, b] = _dot(moves[a], moves[b]) * (1 + 1e-10 * (a == b))
    for a in range(_DEPTH):
        for b in range(_DEPTH):
            if a != b:
                _add(system[b], -system[b, a] / system[a, a], system[a])
    mix, total = np.empty(_DEPTH), 0.0
    for a in range(_DEPTH):
        mix[a] = system[a, _DEPTH] / system[a, a]
        total += mix[a]
    return mix / total


@compiled
def _value(
    is_root: bool, slopes: np.ndarray, start: np.ndarray, penalties: np.ndarray, point: np.ndarray, image: np.ndarray
) -> float:
    total = 0.0
    for j in range(len(point)):
        total += slopes[j] * (point[j] - start[j]) + penalties[j] * abs(point[j])
    for i in range(len(image)):
        total += np.float64(image[i]) * (image[i] if is_root else point[i] - start[i]) / 2
    return total


@vectorised
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = left.dtype.type(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@vectorised
def _add(target: np.ndarray, amount: float, source: np.ndarray) -> None:
    factor = target.dtype.type(amount)
    for i in range(len(target)):
        target[i] += factor * source[i]


@vectorised
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]
