"""Detects target leakage: features that are copies of the labels."""

import logging

import numpy as np

from lightning_kan.data.errors import quoted
from lightning_kan.data.io.cells import Cells, categories
from lightning_kan.data.io.table import Table

log = logging.getLogger(__name__)


def copies_of_labels(table: Table, labels: Table, names: list[str]) -> list[str]:
    """The columns of `table` that duplicate the separately given labels, and so must not be features."""

    def is_copy(name: str, column: str) -> bool:
        if labels.column(name).equals(table.column(column)):  # A regression's may be too many for categories.
            return True
        ours, codes = categories(Cells.of(labels, name, limited=True))
        theirs, other_codes = categories(Cells.of(table, column, limited=True))
        return len(ours) == len(theirs) == len(np.unique(codes.astype(np.int64) * len(theirs) + other_codes))

    return [column for name in names if (column := table.find(name)) is not None and is_copy(name, column)]


def warn_of_leakage(x: np.ndarray, y: np.ndarray, names: list[str]) -> None:
    """Warns of a feature that equals a binary label in these rows. x is (n, width) and y (n, labels)."""
    for label in y.T:
        positives, negatives = x[label == 1], x[label == 0]
        if min(len(positives), len(negatives)) >= 10:
            steady = (positives == positives[0]).all(0) & (negatives == negatives[0]).all(0)
            if found := [names[i] for i in np.flatnonzero(steady & (positives[0] != negatives[0]))]:
                log.warning("the feature %s equals a label; if it is one, list it in ignore_columns", quoted(found))
