"""Options that give a value for each of a table's feature columns, by position or by name."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_kan.data.io.table import fold
from lightning_kan.data.preprocessing import Preprocessing


def places_of(fitted: Preprocessing, option: str, column: Any) -> list[int]:
    """Return the columns of x that encode one feature. Positions count the features, so not the target."""
    names = [feature.column for feature in fitted.features]
    if isinstance(column, int):
        found = [column % len(names)] if -len(names) <= column < len(names) else []
    else:
        found = (
            [names.index(column)] if column in names else [k for k, x in enumerate(names) if fold(x) == fold(column)]
        )
    if len(found) != 1:
        close = difflib.get_close_matches(str(column), names, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"give a name, or a position below {len(names)}"
        raise ValueError(f"{option} holds {column!r}, which is no feature column; {advice}")
    places: list[int] = np.flatnonzero(fitted.owners == found[0]).tolist()
    return places


def spread_over_x(fitted: Preprocessing, option: str, given: Any, default: Any) -> list[Any]:
    """Return a value for each column of x, given a list of one for each feature, or a dict for some of them."""
    if not isinstance(given, Mapping):
        if len(given) != len(fitted.features):
            raise ValueError(
                f"{option} has {len(given)} values, but the table has {len(fitted.features)} feature columns; "
                "give one for each, or a dict by name"
            )
        return [given[owner] for owner in fitted.owners]
    values = [default] * fitted.width
    for column, value in given.items():
        for place in places_of(fitted, option, column):
            values[place] = value
    return values
