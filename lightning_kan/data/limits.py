"""Limits far above real use. A table beyond one is refused at once, rather than after it has filled the memory."""

from lightning_kan.data.errors import DataError

COLUMNS = 100_000
CELL_BYTES = 131_072
LINE_CHARACTERS = 16_000_000
CATEGORIES = 1_000_000


def check_columns(count: int, what: str) -> None:
    if count > COLUMNS:
        raise DataError(
            f"{what} has {count:,} columns, but the limit is {COLUMNS:,}; if its rows and columns are swapped, "
            "transpose it"
        )


def too_many_categories(name: str) -> DataError:
    return DataError(
        f"column {name!r} has more than {CATEGORIES:,} distinct values, which is the limit for categories; "
        "name it in id_column or ignore_columns"
    )
