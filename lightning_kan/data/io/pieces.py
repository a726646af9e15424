"""A checksum for each few rows of large shards, by which a reader verifies only what it reads.

A record is taken as 32-bit words w_j. Its value is 1 + the sum of w_j * ((2 j + 1) * 0x9E3779B1 mod 2^32). A piece's
checksum is the sum of its records' values, each times (2 * its row in the table + 1), mod 2^64. Every factor is odd, so
no change of one word goes unseen, and the sum can be taken in any order.
"""

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_kan.data.io.cache import cache_folder, digest, identity

PIECE_BYTES = 1 << 14


def note_of(files: Sequence[Path], checksums: Sequence[int]) -> Path:
    """Where the cache says what this machine has verified of these files, until one is changed or copied."""
    marks = [(identity(file), file.stat().st_ctime_ns) for file in files]
    return cache_folder() / "checked" / digest(platform.node(), marks, [*checksums])


def shared_flags(note: Path, pieces: int) -> np.ndarray:
    """Whether each piece has been verified, which all processes on this machine see and set."""
    with suppress(OSError, ValueError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with note.open("ab") as file:  # It only ever grows, since another process may have mapped it.
            file.write(bytes(max(pieces - file.tell(), 0)))
        return np.asarray(np.memmap(note, bool, "r+", shape=pieces))
    return np.zeros(pieces, bool)  # With no cache to write to, each process verifies for itself.


def add_to_sums(records: np.ndarray, first_row: int, piece_rows: int, sums: np.ndarray) -> None:
    """Adds records that begin at the table's `first_row` to the checksums of their pieces."""
    from lightning_kan.data.io import summing

    summing.add_rows(_words(records), first_row, piece_rows, sums)


def have_their_sums(records: np.ndarray, first_row: int, piece_rows: int, sums: np.ndarray, pieces: np.ndarray) -> bool:
    """Tells whether these pieces, which lie among the records, are as they were written."""
    from lightning_kan.data.io import summing

    return bool(summing.all_match(_words(records), first_row, piece_rows, sums, pieces))


def _words(records: np.ndarray) -> np.ndarray:
    words = records.view(np.uint32).reshape(len(records), -1)
    words.flags.writeable = False  # Numba would compile each kind apart.
    return words
