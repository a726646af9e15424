"""`DataError`, the helpers that word its messages, and the size limits that raise it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

# Far above real use. A table beyond a limit is refused at once, rather than after it has filled the memory.
MAX_COLUMNS = 100_000
MAX_CELL_BYTES = 131_072
MAX_LINE_CHARACTERS = 16_000_000
MAX_CATEGORIES = 1_000_000

_MOST_DESCRIBED, _MOST_NAMED = 5, 1000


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
        _shift_row(error, count)
        raise


def _shift_row(error: DataError, count: int) -> None:
    error.args = (re.sub(r"(?<=data row )\d+", lambda row: str(int(row[0]) + count), str(error), count=1),)


class Refusals:
    """Gathers the first DataError of each column, so that one message can name them all.

    Attributes:
        rows_before: How many rows come before the chunk that is being read, as for `after_rows`.
    """

    def __init__(self) -> None:
        self.rows_before = 0
        self._errors: dict[str, DataError] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def __contains__(self, name: str) -> bool:
        return name in self._errors

    def add(self, name: str, error: DataError) -> None:
        """Keeps an error about column `name`. One about something else, such as a damaged file, is raised at once."""
        _shift_row(error, self.rows_before)
        if repr(name) not in str(error):
            raise error
        self._errors.setdefault(name, error)

    def check(self) -> None:
        """Raises DataError if a column was refused. Columns that have the same fix are told of together."""
        if len(self._errors) == 1:
            raise next(iter(self._errors.values()))
        groups: dict[str, list[str]] = {}
        for name, error in self._errors.items():
            groups.setdefault(str(error).rpartition("; ")[2], []).append(name)
        parts = []
        for number, (fix, names) in enumerate(groups.items(), 1):
            shown = len(names) if len(names) <= _MOST_DESCRIBED else 2
            causes = [str(self._errors[name]).removesuffix(f"; {fix}") for name in names[:shown]]
            others = [f"likewise {quoted(names[shown:], _MOST_NAMED)}"] * (shown < len(names))
            parts.append(f"({number}) {'; '.join([*causes, *others, fix])}.")
        if parts:
            raise DataError(f"{len(self._errors):,} columns need a decision. {' '.join(parts)}")


def described(columns: Mapping[str, str]) -> str:
    """Columns by name, and the first few with their details in brackets."""
    names = [*columns]
    shown = [quoted([name]) + (f" ({columns[name]})" if columns[name] else "") for name in names[:_MOST_DESCRIBED]]
    return ", ".join(filter(None, [*shown, quoted(names[_MOST_DESCRIBED:], _MOST_NAMED)]))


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
