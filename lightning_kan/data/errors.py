"""`DataError`, the helpers that word its messages, and the size limits that raise it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Far above real use. A table beyond a limit is refused at once, rather than after it has filled the memory.
MAX_COLUMNS = 100_000
MAX_CELL_BYTES = 131_072
MAX_LINE_CHARACTERS = 16_000_000
MAX_CATEGORIES = 1_000_000


class DataError(ValueError):
    """A `ValueError` for a mistake in the data or its options.

    Args:
        message: The cause, the value and the fix. It is joined into one line, as it may quote a reader's own error.
    """

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


@contextmanager
def after_rows(count: int) -> Iterator[None]:
    """Adds `count` to the "data row" of a DataError raised within, for a chunk that starts after so many rows."""
    try:
        yield
    except DataError as error:
        error.args = (re.sub(r"(?<=data row )\d+", lambda row: str(int(row[0]) + count), str(error), count=1),)
        raise


def quoted(values: Sequence[object], limit: int = 6) -> str:
    """The first `limit` values, each cut to a readable length, and a count of the rest."""
    shown = (
        repr(value[:60] + "..." if isinstance(value, str) and len(value) > 60 else value) for value in values[:limit]
    )
    return ", ".join(shown) + (f" and {len(values) - limit} more" if len(values) > limit else "")


def check_columns(count: int, what: str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"{what} has {count:,} columns, but the limit is {MAX_COLUMNS:,}; if its rows and columns are swapped, "
            "transpose it"
        )


def check_categories(count: int, name: str) -> None:
    if count > MAX_CATEGORIES:
        raise DataError(
            f"column {name!r} has more than {MAX_CATEGORIES:,} distinct values, which is the limit for categories; "
            "name it in id_column or ignore_columns"
        )
