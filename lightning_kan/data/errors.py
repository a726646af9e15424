"""The error that a user's data can cause, and the wording that its messages share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class DataError(ValueError):
    """A mistake in the data or its options. The message is one line: the cause, the value and the fix."""

    def __init__(self, message: str) -> None:
        # Messages quote readers' own errors, which can span lines.
        super().__init__(" ".join(message.splitlines()))


@contextmanager
def after_rows(count: int) -> Iterator[None]:
    """Within this context a chunk is being read, so a message's "data row" is `count` further into the table."""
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
