"""The LightningDataModule for times to an event."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from lightning.pytorch import LightningDataModule

from lightning_kan._core.files import as_path, is_path
from lightning_kan._core.hyperparameters import as_builtins
from lightning_kan._core.protocols import internal
from lightning_kan._core.rng import hashed
from lightning_kan.data.columns import Labels, labels_of_rows
from lightning_kan.data.errors import DataError, quoted
from lightning_kan.data.io import open_labels
from lightning_kan.data.io.arrays import as_array, open_memory
from lightning_kan.data.io.cells import Cells, categories, category
from lightning_kan.data.io.table import CsvOptions, Hints, Table, names_among
from lightning_kan.data.io.values import interpret, read_values
from lightning_kan.data.matrices import MatrixSource, open_matrix
from lightning_kan.data.matrices.indicators import Levels, indicators, levels_in, names_of
from lightning_kan.data.matrices.tabular import COPIES, TableSource, is_text
from lightning_kan.data.splits import TRAIN, VAL, read_parts

_USUAL_VAL_FRACTION = 0.2
_EVENTS = dict.fromkeys(("1", "true", "yes", "y", "t", "event", "dead", "deceased"), True)
_EVENTS |= dict.fromkeys(("0", "false", "no", "n", "f", "censored", "alive", "living"), False)


@dataclass(frozen=True)
class Cohort:
    """Survival data: the features, not yet read, and each row's (n) time, event, weight and part of the split.

    `covariates` (k, n) are the features that came with the labels, and `covariate_names` their names. `levels` are
    those of the text among either. `strata` (n) index `stratum_names`. `entry` (n) is None without late entry.
    """

    features: MatrixSource
    time: np.ndarray
    event: np.ndarray
    weight: np.ndarray
    parts: np.ndarray
    covariates: np.ndarray
    covariate_names: list[str]
    levels: Levels
    strata: np.ndarray
    stratum_names: list[str]
    stratum_columns: list[str]
    entry: np.ndarray | None
    entry_columns: list[str]


class SurvivalDataModule(LightningDataModule):
    """Features (n, p) and right-censored times (n) for `CoxLasso`. Each rank reads only its own features, unscaled.

    Args:
        path: The features, in any form that `MatrixDataModule` reads. int8 and PLINK genotypes stay int8. A text
            column becomes an indicator for each level but the first in sorted order.
        target: The columns of the time and of the event (1, true or yes, against 0, false or no), in that order. From
            Python, also a pair of arrays, an (n, 2) array, or scikit-survival's structured array.
        split_column: A column that holds train, val or test. Only train rows are fitted.
        labels: A table in which `target`, `covariates` and any split or weight column are found, in place of `path`.
            Its rows are matched by `id_column` if that is given, and otherwise in order.
        covariates: Columns of `labels` to add as unpenalised features.
        sample_weight: A column of weights, or from Python the weights.
        val_fraction: The share of events and of censored rows to hold out. By default none, or a fifth where
            `regularization="auto"` needs some and no row is marked val.
        seed: Chooses those rows.
        id_column: The column that names the rows. For a bed file it is the column of `labels` with its sample ids.
        ignore_columns: Columns that are not features, as names, positions or globs.
        dtype: The type in which to hold the features. Sums are always float64.
        csv: Settles what a text file leaves ambiguous.
        strata: Columns whose every combination has a baseline hazard of its own. They are no features.
        entry: The column of the times after which rows are at risk, for late entry.
        impute: With "mean", an empty feature counts as its mean over the fitted rows. Otherwise it is refused.

    Example:
        >>> data = SurvivalDataModule(np.eye(3), (np.array([5.0, 2.0, 9.0]), np.array([1, 1, 0])))
        >>> genotypes = SurvivalDataModule("cohort.bed", ["time", "event"], labels="outcomes.csv", id_column="IID")
    """

    def __init__(
        self,
        path: str | Any,
        target: Sequence[str | int] | Labels | None = None,
        split_column: str | int | None = None,
        *,
        labels: str | Any = None,
        covariates: str | int | Sequence[str | int] = (),
        sample_weight: str | int | Labels | None = None,
        val_fraction: float | None = None,
        seed: int = 0,
        id_column: str | int | None = None,
        ignore_columns: str | int | Sequence[str | bool | int] = (),
        dtype: Literal["int8", "float32", "float64"] | None = None,
        csv: CsvOptions | None = None,
        strata: str | int | Sequence[str | int] = (),
        entry: str | int | None = None,
        impute: Literal["mean"] | None = None,
    ) -> None:
        super().__init__()
        split_column, covariates, id_column = as_builtins((split_column, covariates, id_column))
        val_fraction, seed, dtype = as_builtins((val_fraction, seed, dtype))
        if isinstance(sample_weight, np.generic):
            sample_weight = sample_weight.item()
        if val_fraction is not None and not 0 <= val_fraction < 1:
            raise DataError(f"val_fraction is {val_fraction}; give a share from 0 to below 1, such as 0.2")
        if dtype not in (None, "int8", "float32", "float64"):
            raise DataError(f"dtype is {dtype!r}; give 'int8', 'float32' or 'float64'")
        if impute not in (None, "mean"):
            raise DataError(f"impute is {impute!r}; give 'mean', or leave it out")
        self.impute = impute
        self._are_outcomes_given = target is not None and not _names_columns(target)
        if self._are_outcomes_given:
            if labels is not None:
                raise DataError("both target and labels hold labels; give one, or let target name columns")
            outcomes = _outcomes_as_table(target)
            labels, target = outcomes, outcomes.column_names
        covariates = None if as_builtins(covariates) in ([], None) else covariates  # type: ignore[assignment]
        if labels is None and covariates is not None:
            raise DataError("covariates names columns of labels; for columns of path, use CoxLasso(unpenalized=...)")
        self.path, self.labels, self.dtype, self.csv = path, labels, dtype, csv
        self.val_fraction, self.seed = val_fraction, seed
        self._weights = None if isinstance(sample_weight, str | int) else sample_weight
        self._special = {"target": as_builtins(target), "split_column": split_column, "covariates": covariates}
        self._special["sample_weight"] = sample_weight if self._weights is None else None
        self._special |= {
            "strata": None if (strata := as_builtins(strata)) == [] else strata,
            "entry": as_builtins(entry),
        }
        self._id_column, self._ignored = id_column, ignore_columns

    @internal
    def read_cohort(
        self, *, hold_out: bool = False, only: list[str] | None = None, known: Levels | None = None
    ) -> Cohort:
        """Read all but the features. With `hold_out` there will be validation rows. Raises DataError for a mistake.

        After a fit, give its features' names as `only`, and its levels as `known`.
        """
        if self._special["target"] is None:
            raise DataError("no target is given; name the columns of the time and the event, as in '[time,event]'")
        features, table, chosen = self._open_with(self._special, only, known or {})
        if len(chosen["target"]) != 2:
            raise DataError(f"target gives {quoted(chosen['target'])}; name two columns, the time and then the event")
        time, event = _numbers(table, chosen["target"][0]), _events(table, chosen["target"][1])
        weight = self._read_weights(table, chosen.get("sample_weight"), len(time))
        parts = np.full(len(time), TRAIN, np.int8)
        if "split_column" in chosen:
            parts = read_parts(table, chosen["split_column"][0])
        if not (parts == VAL).any():
            usual = _USUAL_VAL_FRACTION if hold_out else 0.0
            _mark_validation(parts, event, usual if self.val_fraction is None else self.val_fraction, self.seed)
        if known is None and not (event & (parts == TRAIN) & (weight > 0)).any():
            raise DataError(
                f"column {chosen['target'][1]!r} has no event among the rows to fit, so there is nothing to estimate; "
                "mark events with 1 and censored rows with 0"
            )
        names = chosen.get("covariates", [])
        levels = {name: (known or {}).get(name) or levels_in(table, name) for name in names if is_text(table, name)}
        covariates, names = _covariates(table, names, levels, gaps=self.impute is not None)
        covariates = covariates.reshape(len(names), len(time))
        levels |= features.levels if isinstance(features, TableSource) else {}
        columns = chosen.get("strata", [])
        entry = _numbers(table, chosen["entry"][0]) if "entry" in chosen else None
        if entry is not None and (late := entry >= time).any():
            raise DataError(
                f"data row {late.argmax() + 1} enters at {entry[late][0]:g}, which is not before its time, "
                f"{time[late][0]:g}; correct it, or remove the row"
            )
        strata = _strata(table, columns, len(time))
        return Cohort(
            features,
            time,
            event,
            weight,
            parts,
            covariates,
            names,
            levels,
            *strata,
            columns,
            entry,
            chosen.get("entry", []),
        )

    @internal
    def read_strata(self, columns: list[str], only: list[str] | None, levels: Levels) -> tuple[np.ndarray, list[str]]:
        """Return each row's index among the distinct strata, and those."""
        features, table, chosen = self._open_with({"strata": columns}, only, levels)
        return _strata(table, chosen["strata"], features.shape[0])

    def _read_weights(self, table: Table, columns: list[str] | None, rows: int) -> np.ndarray:
        if columns is not None:
            weight = _numbers(table, columns[0])
        else:
            weight = np.ones(rows) if self._weights is None else as_array(self._weights).astype(np.float64)
        if weight.shape != (rows,):
            raise DataError(f"sample_weight is shaped {weight.shape}; give one for each of {rows} rows")
        if (wrong := ~(np.isfinite(weight) & (weight >= 0))).any():
            row = int(wrong.argmax())
            raise DataError(f"sample_weight is {weight[row]:g} in data row {row + 1}; give a weight of 0 or more")
        return weight

    @internal
    def open_features(
        self, only: list[str] | None, covariates: list[str], levels: Levels, *, gaps: bool, aside: Sequence[str] = ()
    ) -> tuple[MatrixSource, np.ndarray]:
        """Open the features for prediction, and read the named covariates (k, n), from `labels` or else from `path`."""
        # Without names, the features are found by position, once the other columns are out of the way.
        special: dict[str, Any] = self._special if only is None and self.labels is None else {}
        owners = {coded: name for name, known in levels.items() for coded in names_of(name, known)}
        wanted = [*dict.fromkeys(owners.get(name, name) for name in covariates)]
        features, table, chosen = self._open_with(
            special | {"covariates": wanted or None} | ({"strata": [*aside]} if aside else {}), only, levels
        )
        if not wanted:
            return features, np.empty((0, features.shape[0]))
        own = replace(table, names=wanted, read=lambda k: table.column(chosen["covariates"][k]))
        values, names = _covariates(own, wanted, levels, gaps=gaps)
        return features, values[[names.index(name) for name in covariates]]

    def _open_with(
        self, special: dict[str, Any], only: list[str] | None = None, levels: Levels | None = None
    ) -> tuple[MatrixSource, Table, dict[str, list[str]]]:
        special = {option: wanted for option, wanted in special.items() if wanted is not None}
        aside: dict[str, Any] = {"ignore_columns": self._ignored, "id_column": self._id_column}
        is_bed = is_path(self.path) and as_path(self.path).suffix.lower() == ".bed"
        if self.labels is None:
            if is_bed and special:
                raise DataError(f"a bed file holds no {next(iter(special))}; give a table that does as labels")
            features = open_matrix(self.path, self.csv, aside | special, only, levels)
            if not isinstance(features, TableSource) or not special:
                return features, open_memory(np.empty((0, 0))), {}
            chosen = {option: features.chosen[option] for option in special}
            distinct = dict.fromkeys(name for names in chosen.values() for name in names)
            return features, features.columns(list(distinct)), chosen
        if self._are_outcomes_given and (
            beside := {key: special[key] for key in ("strata", "entry") if key in special}
        ):
            features = open_matrix(self.path, self.csv, aside | beside, only, levels)
            assert isinstance(features, TableSource)
            assert not isinstance(self.labels, str)
            chosen = {option: features.chosen[option] for option in beside} | {"target": self.labels.column_names}
            read = features.columns([*dict.fromkeys(name for option in beside for name in chosen[option])])
            outcomes = labels_of_rows(open_labels(self.labels), read, None)
            columns = [*map(outcomes.column, outcomes.names), *map(read.column, read.names)]
            return features, replace(read, names=[*outcomes.names, *read.names], read=columns.__getitem__), chosen
        table = open_labels(self.labels, self.csv, Hints(names_among(special.values())))
        chosen = {option: table.select(wanted, option) for option, wanted in special.items()}
        taken = [name for option, names in chosen.items() if option != "covariates" for name in names]
        if "covariates" in chosen:
            chosen["covariates"] = [name for name in chosen["covariates"] if name not in (*taken, self._id_column)]
        # An outcome that is still among the features would be all that the model finds.
        aside[COPIES] = [*taken, *chosen.get("covariates", ())] if table.named else []
        features = open_matrix(self.path, self.csv, aside | ({"id_column": None} if is_bed else {}), only, levels)
        key = None if self._id_column is None else table.select(self._id_column, "id_column")[0]
        ids = pa.array(features.row_names() or ()) if key else pa.nulls(0)
        rows = Table(features.origin, [key or "id"], features.shape[0], lambda _: ids)
        return features, labels_of_rows(table, rows, key), chosen


def _mark_validation(parts: np.ndarray, event: np.ndarray, share: float, seed: int) -> None:
    """Mark `share` of the training events, and of the censored training rows, as VAL."""
    for stratum in (event, ~event):
        rows = np.flatnonzero(stratum & (parts == TRAIN))
        parts[rows[hashed(seed, rows).argsort()[: round(share * len(rows))]]] = VAL


def _names_columns(target: Any) -> bool:
    is_text = isinstance(target, np.ndarray) and target.ndim == 1 and target.dtype.kind in "UO"
    items = target if is_text or isinstance(target, list | tuple) else [target]
    return all(isinstance(item, str | int | np.integer) for item in items)


def _outcomes_as_table(target: Any) -> pa.Table:
    if isinstance(target, tuple) and len(target) == 2:
        names, columns = [getattr(part, "name", None) for part in target], [as_array(part) for part in target]
    else:
        table = open_labels(target) if hasattr(target, "columns") else open_memory(target)
        names = [name if table.named else None for name in table.names]
        columns = [table.column(name).to_numpy(zero_copy_only=False) for name in table.names]
        if len(columns) == 2 and columns[0].dtype == bool:  # scikit-survival puts the event first.
            names, columns = names[::-1], columns[::-1]
    if len(columns) != 2 or columns[0].ndim != 1 or columns[0].shape != columns[1].shape:
        raise DataError("target must hold a time and an event for each row: give (time, event), or an (n, 2) array")
    is_named = all(isinstance(name, str) for name in names) and names[0] != names[1]
    return pa.table(columns, names if is_named else ["time", "event"])


def _covariates(table: Table, columns: list[str], levels: Levels, *, gaps: bool) -> tuple[np.ndarray, list[str]]:
    """Return these columns as numbers (k, n), and their k names."""
    values, names = [], []
    for name in columns:
        coded = indicators(table, name, levels[name]).T if name in levels else [_numbers(table, name, gaps=True)]
        if not gaps and (empty := np.isnan(coded).any(0)).any():
            raise DataError(
                f"column {name!r} is empty in data row {empty.argmax() + 1}; fill it in, or set impute='mean'"
            )
        values += [*coded]
        names += names_of(name, levels[name]) if name in levels else [name]
    return np.array(values), names


def _strata(table: Table, columns: list[str], rows: int) -> tuple[np.ndarray, list[str]]:
    if not columns:
        return np.zeros(rows, np.int64), [""]
    read = [categories(cells := Cells.of(table, name), partial(category, missing=cells.missing)) for name in columns]
    for name, (found, codes) in zip(columns, read, strict=True):
        if found[0] == "":
            raise DataError(f"the stratum {name!r} is empty in data row {codes.argmin() + 1}; give every row one")
    distinct, strata = np.unique(np.stack([codes for _, codes in read], 1), axis=0, return_inverse=True)
    return strata.ravel(), [json.dumps([found[k] for (found, _), k in zip(read, row, strict=True)]) for row in distinct]


def _numbers(table: Table, name: str, *, gaps: bool = False) -> np.ndarray:
    if pa.types.is_large_string(table.column(name).type) and interpret(table, name, 0) is None:
        some = table.column(name).drop_null().unique()[:3].to_pylist()
        raise DataError(f"column {name!r} holds {quoted(some)}, not numbers; code it as numbers")
    values = read_values(table, name, "number", None, 1)[:, 0].astype(np.float64)
    if not gaps and (empty := np.isnan(values)).any():
        raise DataError(f"column {name!r} is empty in data row {empty.argmax() + 1}; fill it in, or remove the row")
    return values


def _events(table: Table, name: str) -> np.ndarray:
    found, codes = categories(Cells.of(table, name, limited=True))
    if (unknown := np.array([label not in _EVENTS for label in found])[codes]).any():
        row = int(unknown.argmax())
        held = "is empty" if not found[codes[row]] else f"has {quoted([table.column(name)[row].as_py()])}"
        raise DataError(
            f"the event column {name!r} {held} in data row {row + 1}; "
            "write 1 for an event and 0 for a censored row, and name the time first in target"
        )
    return np.array([_EVENTS[label] for label in found])[codes]
