"""How a range of rows is divided among ranks, or into blocks."""

import itertools
from collections.abc import Iterator, Sequence


def even_counts(total: int, ranks: int) -> list[int]:
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def checked_counts(counts: Sequence[int] | None, total: int, ranks: int) -> list[int]:
    """Return the given shares, or even ones. Raises ValueError unless there is one a rank and they make `total`."""
    if counts is None:
        return even_counts(total, ranks)
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != total:
        raise ValueError(f"counts is {list(counts)}; give {ranks} numbers, none negative, that add up to {total}")
    return [int(count) for count in counts]


def parts(counts: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def even_part(total: int, ranks: int, rank: int) -> slice:
    return parts(even_counts(total, ranks))[rank]


def overlaps(part: slice, counts: Sequence[int]) -> list[int]:
    """Return how many rows of `part` fall in each share."""
    return [max(0, min(part.stop, other.stop) - max(part.start, other.start)) for other in parts(counts)]


def steps(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)
