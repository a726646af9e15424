"""Tells LightGBM about a table's columns: their names, their categories, and the options that are given by column."""

import re
from typing import Any

import numpy as np

from lightning_kan.data.encoding.encoders import NativeCodes
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.solvers.by_column import places_of, spread_over_x

_DEFAULTS = {"monotone_constraints": 0, "feature_contri": 1, "cegb_penalty_feature_lazy": 0}
_DEFAULTS |= {"cegb_penalty_feature_coupled": 0}


def feature_names(fitted: Preprocessing) -> list[str]:
    """Return names that LightGBM takes: it refuses JSON's marks in a name, and a name that repeats."""
    plain = [re.sub(r'[\s",:\[\]{}]', "_", name) or "_" for name in fitted.feature_names]
    return plain if len(set(plain)) == len(plain) else [f"{name}_{position}" for position, name in enumerate(plain)]


def categories(fitted: Preprocessing) -> dict[int, list[str]]:
    """Return each categorical column's place in x, and its levels as the table wrote them. Booleans are numbers."""
    found = {}
    for owner, feature in enumerate(fitted.features):
        if isinstance(feature, NativeCodes) and feature.levels != ["false", "true"]:
            written = {feature.categories[place]: cell for cell, place in feature.spellings.items()}
            found[int(np.searchsorted(fitted.owners, owner))] = [written.get(level, level) for level in feature.levels]
    return found


def for_columns_of_x(parameters: dict[str, Any], fitted: Preprocessing) -> dict[str, Any]:
    """Turn the options that speak of the table's columns into LightGBM's own, which count those of x."""
    found = dict(parameters)
    for name, default in (_DEFAULTS | {"max_bin_by_feature": parameters.get("max_bin", 255)}).items():
        if isinstance(given := parameters.get(name), dict) or (isinstance(given, list) and len(given) != fitted.width):
            found[name] = spread_over_x(fitted, name, _by_feature(given, fitted), default)
    if isinstance(groups := parameters.get("interaction_constraints"), list):
        if not all(isinstance(group, list) for group in groups):
            raise ValueError("interaction_constraints must hold lists of columns, as in [['a', 'b'], ['c']]")
        found["interaction_constraints"] = [[at for each in group for at in _places(each, fitted)] for group in groups]
    return found


def _by_feature(given: Any, fitted: Preprocessing) -> Any:
    """Of a list that has a value for each column of the standard encoding, keep each feature's first."""
    starts = np.cumsum([0, *(len(feature.names) for feature in fitted.standard or ())])
    return [given[start] for start in starts[:-1]] if isinstance(given, list) and len(given) == starts[-1] else given


def _places(column: Any, fitted: Preprocessing) -> list[int]:
    """A fit from format 1 has no native columns, and its positions count those of x."""
    is_of_x = isinstance(column, int) and fitted.encoding != "native"
    return [column] if is_of_x else places_of(fitted, "interaction_constraints", column)
