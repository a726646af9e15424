"""Binary search among Arrow's strings, which Arrow itself lacks. Importing this loads Numba."""

import numpy as np

from lightning_kan._core.jit import compiled


@compiled
def find_sorted(starts: np.ndarray, text: np.ndarray, own_starts: np.ndarray, own_text: np.ndarray) -> np.ndarray:
    """Return the place of each of the second strings among the first, which are sorted by their bytes, or -1."""
    rows = np.full(len(own_starts) - 1, -1)
    for k in range(len(rows)):
        low, high, at, length = 0, len(starts) - 1, own_starts[k], own_starts[k + 1] - own_starts[k]
        while low < high:
            middle, same = (low + high) >> 1, 0
            first, other = starts[middle], starts[middle + 1] - starts[middle]
            while same < min(length, other) and own_text[at + same] == text[first + same]:
                same += 1
            if same == length == other:
                rows[k] = middle
                break
            if same == length or (same < other and own_text[at + same] < text[first + same]):
                high = middle
            else:
                low = middle + 1
    return rows
