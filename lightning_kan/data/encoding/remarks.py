"""Tells the user what reading a table has changed: spellings that were merged, and labels that were lost."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from lightning_kan.data.errors import described, quoted
from lightning_kan.data.io.cells import placeholders
from lightning_kan.data.io.shards import StoredTable
from lightning_kan.data.io.table import Table

log = logging.getLogger(__name__)


class Merges:
    """Gathers the spellings that were taken for one category, in all the columns of a table, for one warning."""

    def __init__(self) -> None:
        self._columns: dict[str, str] = {}
        self._constant: list[str] = []
        self._spellings = self._categories = 0

    def add(self, name: str, cells: Sequence[object], spellings: Sequence[str], counts: np.ndarray) -> None:
        """Notes a column's distinct cells, the category of each, and the number of rows that have each."""
        if len({*spellings} - {""}) == len(spellings) - spellings.count(""):
            return
        written: dict[str, dict[object, int]] = defaultdict(Counter)
        for cell, spelling, count in zip(cells, spellings, counts.tolist(), strict=True):
            if spelling and count:
                written[spelling][cell] += count
        if groups := [group for group in written.values() if len(group) > 1]:
            rows = sum(sum(group.values()) for group in groups)
            self._columns[name] = f"{rows:,} rows, such as {quoted([*groups[0]], 3)}"
            self._spellings += sum(map(len, groups))
            self._categories += len(groups)
            self._constant += [name] * (len(written) == 1)

    def warn(self, origin: str) -> None:
        if not self._columns:
            return
        constant = f"; that leaves only one value in {described(dict.fromkeys(self._constant, ''))}"
        log.warning(
            "%s has %s spellings that differ only in case, padding or a number's form, and are merged into %s: "
            "in %s%s; merge_spellings=False keeps them apart",
            *(origin, f"{self._spellings:,}", f"{self._categories:,}", described(self._columns)),
            constant if self._constant else "",
        )


def report_lost_labels(labels: Table, lacking: Mapping[str, np.ndarray], *, are_words: bool) -> None:
    """Warns once of rows whose label is a word that was read as missing. Labels that are empty are only logged.

    Args:
        labels: The table that holds the targets.
        lacking: For each target's name, which rows (n) have no label.
        are_words: Whether such a word could be a label, as it could not in a regression.
    """
    lost, empty = {}, {}
    fix = "to keep a word as a class, train with a csv.missing that leaves it out, such as []"
    for name, rows in lacking.items():
        if not rows.any():
            continue
        words = placeholders(labels.column(name), rows)
        if isinstance(labels, StoredTable) and (converted := labels.stored(name).placeholders):
            words = words or Counter(converted)
            fix = "to keep a word as a class, convert with the target in text_columns, and a csv.missing such as []"
        if words:
            lost[name] = f"{words.total():,} of {labels.rows:,} rows, with {quoted([*words], 3)}"
        if count := max(int(rows.sum()) - words.total(), 0):
            empty[name] = f"{count:,} of {labels.rows:,} rows"
    if lost:
        log.warning(
            "%s has labels that are read as missing, and so neither train nor score: in %s; %s",
            *(labels.origin, described(lost)),
            fix if are_words else "a regression needs numbers there, whatever csv.missing says",
        )
    if empty:
        log.info("%s has empty labels, which neither train nor score: in %s", labels.origin, described(empty))
