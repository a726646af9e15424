"""Compiled loops over the row numbers of users and items. Row `r` is row `r // ranks` of rank `r % ranks`."""

import numpy as np

from lightning_kan._core import rng
from lightning_kan._core.jit import compiled

_mixed = compiled(rng.mixed)


@compiled
def count_rows(rows: np.ndarray, counts: np.ndarray) -> None:
    for row in rows:
        counts[row] += 1


@compiled
def place_entries(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    cursors: np.ndarray,
    all_columns: np.ndarray,
    all_weights: np.ndarray,
) -> None:
    for entry in range(len(rows)):
        place = cursors[rows[entry]]
        all_columns[place], all_weights[place] = columns[entry], weights[entry]
        cursors[rows[entry]] += 1


@compiled
def compact(
    rows: np.ndarray, total: int, rank: int, ranks: int, all_of_them: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the distinct rows that are another rank's, or `all_of_them`, in O(n).

    Return a slot for each of `rows`: its own row number, or `-1 - k` for the k-th distinct one. Then those, as their
    owners number them and grouped by owner; and how many each owner has.
    """
    bits = 1
    while 1 << bits < 2 * min(len(rows), total):
        bits += 1
    table, mask = np.zeros(1 << bits, np.int32), (1 << bits) - 1
    slots, distinct, found = np.empty(len(rows), np.int64), np.empty(min(len(rows), total), np.int64), 0
    counts = np.zeros(ranks, np.int64)
    for entry in range(len(rows)):
        row = np.int64(rows[entry])
        if not all_of_them and row % ranks == rank:
            slots[entry] = row // ranks
            continue
        cell = np.int64((np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
        while table[cell] and distinct[table[cell] - 1] != row:
            cell = (cell + 1) & mask
        if not table[cell]:
            distinct[found], found = row, found + 1
            table[cell] = found
            counts[row % ranks] += 1
        slots[entry] = -table[cell]
    cursors, wanted = np.cumsum(counts) - counts, np.empty(found, np.int64)
    for k in range(found):
        owner = distinct[k] % ranks
        wanted[cursors[owner]], distinct[k] = distinct[k] // ranks, cursors[owner]
        cursors[owner] += 1
    for entry in range(len(rows)):
        if slots[entry] < 0:
            slots[entry] = -1 - distinct[-1 - slots[entry]]
    return slots, wanted, counts


@compiled
def draw_unseen(
    starts: np.ndarray, seen: np.ndarray, keys: np.ndarray, items: int, out: np.ndarray, share: int, shares: int
) -> None:
    """For each seen item draw one, evenly, that the user has not seen. `keys` holds a hash for each user.

    A user who has seen everything gets the seen item itself, which then teaches nothing.
    """
    for user in range(len(keys) * share // shares, len(keys) * (share + 1) // shares):
        first, count = starts[user], starts[user + 1] - starts[user]
        for k in range(count):
            if count == items:
                out[first + k] = seen[first + k]
                continue
            bits = np.int64(_mixed(keys[user] + np.uint64(k)) >> np.uint64(12))
            # The r-th unseen item is r plus the number of seen ones that have at most r unseen ones below them.
            wanted, low, left = np.int64(bits * 2.0**-52 * (items - count)), 0, count
            while left > 1:
                half = left >> 1
                low += half if seen[first + low + half - 1] - (low + half - 1) <= wanted else 0
                left -= half
            out[first + k] = wanted + low + (seen[first + low] - low <= wanted)
