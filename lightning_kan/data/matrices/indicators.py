"""Text among a model's features, as an indicator for each level but the first, which is the reference."""

import numpy as np

from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io.cells import Cells, categories, category
from lightning_kan.data.io.table import Table

Levels = dict[str, list[str]]
"""The sorted levels of each text column."""

_MOST_LEVELS = 100


def _read(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    cells = Cells.of(table, name, limited=True)
    return categories(cells, lambda cell: category(cell, cells.missing))


def levels_in(table: Table, name: str) -> list[str]:
    """Raises DataError for what looks like ids, or like numbers with a few words among them."""
    levels = [*filter(None, _read(table, name)[0])]
    if len(levels) > min(_MOST_LEVELS, max(table.rows // 2, 2)):
        raise DataError(
            f"column {name!r} of {table.origin} holds {len(levels):,} different words, such as {quoted(levels[:3])}; "
            "group them into fewer, or list it in ignore_columns"
        )
    return levels


def names_of(name: str, levels: list[str]) -> list[str]:
    return [f"{name}={level}" for level in levels[1:]]


def indicators(table: Table, name: str, levels: list[str]) -> np.ndarray:
    """Return (n, levels - 1), with NaN for an empty cell. Raises DataError for another level."""
    found, codes = _read(table, name)
    if (unknown := np.array([bool(level) and level not in levels for level in found])[codes]).any():
        raise DataError(
            f"column {name!r} has {found[codes[unknown.argmax()]]!r} in data row {unknown.argmax() + 1}, "
            f"but the fit knew only {quoted(levels)}; correct it, or leave it empty"
        )
    rows = [[float(level == other) if level else np.nan for other in levels[1:]] for level in found]
    return np.array(rows).reshape(len(found), max(len(levels) - 1, 0))[codes]
