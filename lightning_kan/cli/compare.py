"""`lightning-kan compare`."""

import csv
import logging
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_kan._core.criteria import BY_AUPR, Criterion
from lightning_kan._core.files import AnyPath, as_path, make_folder, reaching, replacing, set_aside
from lightning_kan._core.hyperparameters import chosen_options
from lightning_kan.cli.parser import Parser, UsageError, parser_of
from lightning_kan.data import DataError, TableDataModule
from lightning_kan.kan import FastKANLayer
from lightning_kan.models import KANClassifier, KANRegressor
from lightning_kan.runs.comparison import bootstrap, contenders
from lightning_kan.runs.comparison.parts import read_parts
from lightning_kan.runs.comparison.trial import Trial, run_trial, truth

log = logging.getLogger(__name__)

TABLE, PICTURE = "compare.csv", "precision_recall.png"
_TEST_FRACTION = 0.2


def run_compare(arguments: list[str]) -> None:
    options = (parser := _parser()).parse_args(arguments)
    for name in ("threads", "draws", "folds"):
        if options[name] < 1:
            raise UsageError(f"--{name} is {options[name]}; give 1 or more")
    with reaching(out := as_path(options.out), "open"):
        is_file = out.is_file()
    if is_file:
        raise UsageError(f"--out '{out}' is a file: name a folder")
    contenders.check_trees_are_installed()
    model = chosen_options(KANClassifier, options.model.as_dict())
    table = parser.instantiate(options).data
    kind = KANRegressor if options.data.task == "regression" else KANClassifier
    if foreign := model.keys() - chosen_options(kind, model).keys():
        raise UsageError(f"--model.{min(foreign)} is no option of {kind.__name__}")
    table.bind(kind(**model))
    fits = {"KAN": contenders.kan(**model), "CatBoost": contenders.catboost, "LightGBM": contenders.lightgbm}
    trials, truths = {name: list[Trial]() for name in fits}, []
    for fold in _folds(table, options.folds):
        criterion, y = truth(parts := read_parts(fold))
        if not (y == 1 if criterion == BY_AUPR else ~y.isnan()).any():
            raise DataError(f"the {len(y)} test rows hold nothing to score {criterion.title} by; change the split")
        make_folder(out)  # A folder that cannot be written shows before the fits.
        FastKANLayer(3, 1)(torch.ones(8, 3))  # The kernels load once, as the other two libraries do, and not in a fit.
        truths.append(y)
        for name, fit in fits.items():
            log.info("Fitting %s on %d rows, with %d thread(s)...", name, len(parts.train.y), options.threads)
            trials[name].append(run_trial(fit, fold, parts, options.seed_everything, options.threads))
    rows, y = _rows(criterion, trials, truths, options.draws, options.seed_everything), torch.cat(truths)
    print(_markdown(rows, criterion))
    scores = {name: torch.cat([trial.scores for trial in own]) for name, own in trials.items()}
    _write(out, rows, scores if criterion == BY_AUPR else None, y)
    folds = f" in {options.folds} folds" * (options.folds > 1)
    print(f"\n{len(y):,} test rows{folds}; 95% intervals from {options.draws:,} draws of them. Written to {out}")


def _folds(table: TableDataModule, count: int) -> Iterator[TableDataModule]:
    if count > 1:
        yield from (table.with_test_fold(number, count) for number in range(count))
        return
    if not table.has_test_split:
        table.hold_out_test(_TEST_FRACTION)
        log.info("The table has no test rows, so %.0f%% of it is held out as such.", 100 * _TEST_FRACTION)
    yield table


def _rows(
    criterion: Criterion, trials: dict[str, list[Trial]], truths: list[torch.Tensor], draws: int, seed: int
) -> list[dict[str, Any]]:
    """Each figure is the mean over the folds, and each fold's rows are drawn again apart."""
    scores = [{name: own[fold].scores for name, own in trials.items()} for fold in range(len(truths))]
    redrawn = [bootstrap.redrawn_scores(criterion, scores[k], y, draws, seed + k) for k, y in enumerate(truths)]
    drawn = {name: np.mean([fold[name] for fold in redrawn], 0) for name in trials}
    by_fold = {
        name: [bootstrap.score(criterion, fold[name], y) for fold, y in zip(scores, truths, strict=True)]
        for name in trials
    }
    return [
        {
            "model": name,
            criterion.name: statistics.fmean(by_fold[name]),
            **dict(zip(("low", "high"), bootstrap.interval(drawn[name]), strict=True)),
            **dict(zip(("gap_low", "gap_high"), bootstrap.interval(drawn["KAN"] - drawn[name]), strict=True)),
            "fit_seconds": statistics.fmean(trial.fit_seconds for trial in own),
            "predicted_rows_per_second": statistics.fmean(trial.rows_per_second for trial in own),
            **{f"fold_{k}": score for k, score in enumerate(by_fold[name], start=1) if len(truths) > 1},
        }
        for name, own in trials.items()
    ]


def _parser() -> Parser:
    import joblib

    parser = parser_of("compare")
    parser.add_argument("--config", action="config", help="A YAML file of these options.")
    parser.add_class_arguments(TableDataModule, "data")
    parser.add_class_arguments(KANClassifier, "model", instantiate=False)
    parser.add_argument("--threads", type=int, default=joblib.cpu_count(), help="CPU threads for each model.")
    parser.add_argument("--folds", type=int, default=1, help="Cross-validate over this many folds of test rows.")
    parser.add_argument("--draws", type=int, default=1000, help="Bootstrap draws of the test rows.")
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the models and the draws.")
    parser.add_argument("--out", type=str, default="comparison", help="The folder for the table and the picture.")
    return parser


def _markdown(rows: list[dict[str, Any]], criterion: Criterion) -> str:
    shown, ours = criterion.shown, rows[0][criterion.name]
    digits = "+.4f" if criterion == BY_AUPR else "+.3g"
    lines = [("Model", f"Test {criterion.title}", "95% interval", "KAN minus it", "Fit", "Prediction")]
    for row in rows:
        gap = f"{ours - row[criterion.name]:{digits}} ({row['gap_low']:{digits}} to {row['gap_high']:{digits}})"
        lines.append(
            (
                row["model"],
                shown(row[criterion.name]),
                f"{shown(row['low'])} to {shown(row['high'])}",
                "" if row is rows[0] else gap,
                f"{row['fit_seconds']:.1f} s",
                f"{row['predicted_rows_per_second']:,.0f} rows/s",
            )
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = [[cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _write(out: AnyPath, rows: list[dict[str, Any]], curves: dict[str, torch.Tensor] | None, y: torch.Tensor) -> None:
    from lightning_kan._core import figures  # The other commands may never need matplotlib.

    with reaching(out, "list"):
        earlier = [out / name for name in (TABLE, PICTURE) if (out / name).exists()]
    if moved_to := set_aside(out, earlier):
        log.info("Moved an earlier comparison to %s.", moved_to)
    with replacing(out / TABLE, text=True) as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    if curves is not None:
        figures.save(figures.precision_recall(curves, y, "Test rows"), out / PICTURE)
