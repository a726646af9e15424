"""Finds the target and split columns that a user's options, or a fitted preprocessing, stand for."""

import os
from typing import Any, Protocol

import numpy as np

from lightning_kan.data.cells import categories
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.data.sources import open_labels
from lightning_kan.data.table import Hints, Table, fold


class Labels(Protocol):
    """An array, tensor, series or list of labels. Under `Any`, a command line would read the name `a: b` as a dict."""

    def __len__(self) -> int: ...


def names_columns(target: Any, source: Any) -> bool:
    """Whether `target` names columns. Otherwise it is the labels themselves."""
    if not isinstance(target, list | tuple):
        return target is None or isinstance(target, str | int | np.integer)
    if not all(isinstance(item, str | int | np.integer) for item in target):
        return False
    # Labels repeat and columns do not, which tells [0, 1, 0] from a list of positions.
    return isinstance(source, str | os.PathLike) or len(set(target)) == len(target)


def reading_hints(target: Any, split_column: str | int | None, fitted: Preprocessing | None) -> Hints:
    """What the options and the training table say about the file that is about to be read."""
    asked = [*target, split_column] if isinstance(target, list | tuple) else [target, split_column]
    known = fitted.hints if fitted else Hints()
    return Hints([*known.names, *(name for name in asked if isinstance(name, str))], known.fallback)


def find_targets(table: Table, target: Any, labels: Any, fitted: Preprocessing | None) -> tuple[Table, list[str]]:
    """The table that holds the labels, and their columns in the order of y. Raises DataError for a mismatch."""
    if labels is not None:
        table = open_labels(labels, table.rows)
        names = table.names
    elif target is not None:
        names = table.select(target, "target")
    elif fitted is not None:
        if missing := [name for name in fitted.target_names if table.find(name) is None]:
            raise DataError(
                f"{table.origin} lacks the target column {quoted(missing)}; add it, or name another in target"
            )
        names = table.select(fitted.target_names, "target")
    else:
        names = []
    if not names:
        raise DataError(f"no target is given; set target to the column of labels, among {quoted(table.names, 12)}")
    if fitted is None:
        return table, names
    if len(names) != len(fitted.targets):
        raise DataError(
            f"target gives {len(names)} columns, but training had {len(fitted.targets)} "
            f"({quoted(fitted.target_names)}); give as many"
        )
    # A glob follows this table's column order, which need not be that of training.
    by_name = {fold(name): name for name in names}
    trained = [fold(name) for name in fitted.target_names]
    return table, [by_name[name] for name in trained] if sorted(by_name) == sorted(trained) else names


def copies_of_labels(table: Table, labels: Table) -> list[str]:
    """The columns that the labels were cut from and that are still in the table, where they would give them away."""

    def contents(source: Table, name: str) -> tuple[list[str], bytes]:
        found, codes = categories(source.column(name), name)
        return found, codes.tobytes()

    return [name for name in labels.names if name in table.names and contents(table, name) == contents(labels, name)]


def find_split_column(table: Table, split_column: str | int | None, fitted: Preprocessing | None) -> str | None:
    """The column that was asked for, which must exist, or else that of training, if this table has it."""
    if split_column is None:
        return table.find(fitted.split.column) if fitted and fitted.split and fitted.split.column else None
    names = table.select(split_column, "split_column")
    if len(names) > 1:
        raise DataError(f"split_column {split_column!r} matches {quoted(names)}; name one of them")
    return names[0]
