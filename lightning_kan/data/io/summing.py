"""The compiled loops for the checksums of `pieces.py`. Importing this loads Numba."""

import numpy as np

from lightning_kan._core.jit import compiled


@compiled
def _checksum(words: np.ndarray, first_row: int) -> np.uint64:
    total = np.uint64(0)
    for i in range(len(words)):
        row, own = words[i], np.uint64(1)
        for j in range(len(row)):
            own += np.uint64(row[j]) * np.uint64(np.uint32((2 * j + 1) * 0x9E3779B1))
        total += own * np.uint64(2 * (first_row + i) + 1)
    return total


@compiled
def add_rows(words: np.ndarray, first_row: int, piece_rows: int, sums: np.ndarray) -> None:
    """Adds to each piece's sum the share of these records (n, words), which begin at the table's `first_row`."""
    for piece in range(first_row // piece_rows, (first_row + len(words) - 1) // piece_rows + 1):
        start = max(piece * piece_rows - first_row, 0)
        sums[piece] += _checksum(words[start : (piece + 1) * piece_rows - first_row], first_row + start)


@compiled
def all_match(words: np.ndarray, first_row: int, piece_rows: int, sums: np.ndarray, pieces: np.ndarray) -> bool:
    """Tells whether these pieces have their sums. They lie whole among the records, which begin at `first_row`."""
    for piece in pieces:
        start = piece * piece_rows - first_row
        if _checksum(words[start : start + piece_rows], first_row + start) != sums[piece]:
            return False
    return True
