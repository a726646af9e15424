"""A user's options for a table, and the target, split, id and weight columns that they stand for."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import Task
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io import names_files
from lightning_kan.data.io.cells import as_text
from lightning_kan.data.io.sparse import default_targets
from lightning_kan.data.io.table import Columns, CsvOptions, Hints, Table, fold, names_among
from lightning_kan.data.io.values import read_values
from lightning_kan.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Choices:
    """The reading options of `TableDataModule`. `target` names columns, and `sample_weight` one or is the weights."""

    target: Any
    task: Task | None
    split_column: str | int | None
    id_column: str | int | None
    sample_weight: Any
    val_fraction: float
    seed: int
    positive_label: object
    ignore_columns: Columns
    text_columns: Columns
    max_categories: int
    csv: CsvOptions | None
    stream: bool | None
    merge_spellings: bool
    group_column: str | int | None = None
    time_column: str | int | None = None
    all_rows: bool = False
    """Whether the validation rows are trained on too."""

    def __post_init__(self) -> None:
        options = {name: value for name, value in vars(self).items() if np.isscalar(value) or name != "sample_weight"}
        vars(self).update(as_builtins(options))

    @property
    def weight_column(self) -> str | int | None:
        return self.sample_weight if isinstance(self.sample_weight, str | int) else None

    def hints(self, fitted: Preprocessing | None) -> Hints:
        """What these options and the training table say about the file that is about to be read."""
        asked = names_among(
            [self.target, self.split_column, self.id_column, self.weight_column, self.group_column, self.time_column]
        )
        known = fitted.hints if fitted else Hints()
        return Hints([*known.names, *asked], known.fallback)


class Labels(Protocol):
    """The type of an array, tensor, series or list of labels. Under `Any`, the CLI would read `a: b` as a dict.

    It is not for an option that takes a file, whose text a command line would then put in place of its path.
    """

    def __len__(self) -> int: ...


def plain_names(option: Any, source: Any = None) -> Any:
    """An option that may name columns or files, in Python's own types. Arrays of anything else pass unchanged.

    Text in an array or a pandas index is names unless it repeats, or has an item for each row of `source`.
    """
    if not hasattr(option, "tolist") or (dimensions := getattr(option, "ndim", 1)) > 1:
        return option
    if dimensions == 0:
        return option.tolist()
    rows = next(iter(getattr(source, "shape", ())), None)
    if len(option) != rows and all(isinstance(item, str) for item in option) and len({*option}) == len(option):
        return [*map(str, option)]
    return option


def plain_labels(labels: Any) -> Any:
    """Keeps NaN missing in a list of words, where NumPy would make the word "nan" of it."""
    if isinstance(labels, list | tuple) and any(isinstance(label, str) for label in labels):
        return [None if isinstance(label, float | np.floating) and np.isnan(label) else label for label in labels]
    return plain_names(labels) if getattr(labels, "ndim", None) == 0 else labels


def names_columns(target: Any, source: Any) -> bool:
    """Whether `target` names columns. Otherwise it is the labels themselves."""
    if not isinstance(target, list | tuple):
        return target is None or isinstance(target, str | int)
    if not all(isinstance(item, str | int | np.integer) for item in target):
        return False
    # Labels repeat and columns do not, which tells [0, 1, 0] from a list of positions.
    return names_files(source) or len(set(target)) == len(target)


def labels_of_rows(labels: Table, table: Table, id_column: str | None) -> Table:
    """Aligns separate labels with the table's rows: by `id_column` if both have it, and otherwise in order."""
    key = None if id_column is None else labels.find(id_column)
    if id_column is None or key is None:
        if labels.rows != table.rows:
            raise DataError(
                f"the table has {table.rows} rows but {labels.origin} has {labels.rows} labels; give one for each row"
            )
        return labels
    wanted, held = (
        pc.utf8_trim_whitespace(as_text(side.column(name))) for side, name in ((table, id_column), (labels, key))
    )
    if pc.count_distinct(held).as_py() < len(held):
        raise DataError(f"column {key!r} of {labels.origin} has an empty or repeated id; give each id one row")
    if (rows := pc.index_in(wanted, held)).null_count:
        row = pc.index(rows.is_null(), True).as_py()
        raise DataError(
            f"{labels.origin} has no id {wanted[row].as_py()!r}, which data row {row + 1} has; add its label"
        )
    names = [name for name in labels.names if name != key]

    def read(position: int) -> pa.Array:
        return labels.take(names[position], rows)

    return Table(labels.origin, names, table.rows, read, labels.named, labels.typed, labels.options)


def find_targets(table: Table, target: Any, fitted: Preprocessing | None, *, apart: bool) -> list[str]:
    """The names of the target columns, in the order of y. `apart` says that the table holds only labels.

    Raises DataError for a mismatch.
    """
    if target is not None:
        names = table.select(target, "target")
    elif apart and not (fitted and all(map(table.find, fitted.target_names))):
        names = table.names
    elif fitted is not None:
        if missing := [name for name in fitted.target_names if table.find(name) is None]:
            raise DataError(
                f"{table.origin} lacks the target column {quoted(missing)}; add it, or name another in target"
            )
        names = table.select(fitted.target_names, "target")
    else:
        names = default_targets(table)
    if not names:
        raise DataError(f"no target is given; set target to the column of labels, among {quoted(table.names, 12)}")
    if fitted is None:
        return names
    if len(names) != len(fitted.targets):
        raise DataError(
            f"target gives {len(names)} columns, but training had {len(fitted.targets)} "
            f"({quoted(fitted.target_names)}); give as many"
        )
    # A glob follows this table's column order, which need not be that of training.
    by_name = {fold(name): name for name in names}
    trained = [fold(name) for name in fitted.target_names]
    return [by_name[name] for name in trained] if sorted(by_name) == sorted(trained) else names


def find_column(table: Table, asked: str | int | None, known: str | None, option: str) -> str | None:
    """The column that was asked for, which must exist, or else the one `known` from training, if this table has it."""
    if asked is None:
        return None if known is None else table.find(known)
    names = table.select(asked, option)
    if len(names) > 1:
        raise DataError(f"{option} {asked!r} matches {quoted(names)}; name one of them")
    return names[0]


def read_weights(table: Table, train: np.ndarray) -> np.ndarray:
    """Sample weights from a one-column table, as float32 (n): with a mean of 1 over the rows `train`, else 0.

    Raises DataError for a training row's weight that is missing or negative, or if all are 0.
    """
    name = table.names[0]
    given = read_values(table, name, "number", None, 1)[train, 0]
    if not (given >= 0).all():
        place = int((given >= 0).argmin())
        held = "is empty" if np.isnan(given[place]) else f"is {given[place]:g}"
        raise DataError(f"sample_weight {name!r} {held} in data row {train[place] + 1}; give a weight of 0 or more")
    if not given.any():
        raise DataError(f"sample_weight {name!r} is 0 in every training row; give some of them a weight")
    given /= given.max()
    weights = np.zeros(table.rows, np.float32)
    weights[train] = given / given.mean()
    return weights


def weightless_rows(table: Table, parts: np.ndarray | None) -> np.ndarray | None:
    """Which rows (n) have a weight of 0 in a table's only column, or None if none has.

    Where a whole part of the split has 0, the weights were only filled in for training, and its rows do not count.
    """
    zero: np.ndarray = read_values(table, table.names[0], "number", None, 1)[:, 0] == 0
    for rows in [slice(None)] if parts is None else [parts == part for part in np.unique(parts)]:
        if zero[rows].all():
            zero[rows] = False
    return zero if zero.any() else None
