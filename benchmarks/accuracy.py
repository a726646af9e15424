"""The default KAN beside trees and other networks on public tables: ``python -m benchmarks.accuracy --data FOLDER``.

Every model gets the same rows and threads, and stops or is chosen on the validation rows. A figure is the mean over the
seeds, with their standard deviation. `--on val` scores the validation rows in place of the test rows, for tuning.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from benchmarks.report import Row, hardware, positive, print_table
from lightning_kan import FastKAN, KANClassifier, KANRegressor, TableDataModule
from lightning_kan.comparison import bootstrap, contenders
from lightning_kan.comparison.parts import Parts, read_parts
from lightning_kan.comparison.trial import run_trial, truth
from lightning_kan.cores import usable_cores
from lightning_kan.models.plan import Plan

BINARY = ("adult", "bank", "magic", "htru2", "mammography", "hiv")
_TARGETS = dict.fromkeys(BINARY, "label") | {"tox21": ["NR-*", "SR-*"], "casp": "rmsd"}
_MLP_WIDTH = 256


def _mlp(parts: Parts) -> KANClassifier | KANRegressor:
    """Two hidden layers with dropout, trained as plain FastKAN is."""

    class MLP(KANRegressor if parts.fitted.task == "regression" else KANClassifier):
        def _build(self, plan: Plan) -> None:
            super()._build(plan)
            hidden = [
                (nn.Linear(size, _MLP_WIDTH), nn.ReLU(), nn.Dropout(0.1)) for size in (plan.widths[0], _MLP_WIDTH)
            ]
            self.network = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(_MLP_WIDTH, plan.widths[-1]))

    return MLP(recipe="fastkan")


FITS = {
    "KAN": contenders.kan(),
    "CatBoost": contenders.catboost,
    "LightGBM": contenders.lightgbm,
    "MLP": contenders.neural(_mlp),
    "plain FastKAN": contenders.kan(recipe="fastkan"),
}

Figures = dict[str, dict[str, list[float]]]
"""By table and model, a figure for each seed."""


def measure(options: argparse.Namespace) -> tuple[Figures, Figures]:
    """Return the scores, and the seconds of each fit."""
    scores: Figures = {}
    seconds: Figures = {}
    for name in options.tables:
        task = "regression" if name == "casp" else "classification"
        table = TableDataModule(options.data / f"tables/{name}.parquet", _TARGETS[name], "split", task=task)
        parts = read_parts(table)
        parts = parts._replace(test=getattr(parts, options.on))
        criterion, y = truth(parts)
        scores[name], seconds[name] = ({model: [] for model in options.models} for _ in range(2))
        for seed in range(options.seeds):
            for model in options.models:
                trial = run_trial(FITS[model], table, parts, seed, options.threads)
                scores[name][model].append(score := bootstrap.score(criterion, trial.scores, y))
                seconds[name][model].append(trial.fit_seconds)
                print(f"{name}, seed {seed}, {model}: {score:.4f} in {trial.fit_seconds:.1f} s", file=sys.stderr)
    return scores, seconds


def _targets(scores: Figures, seconds: Figures) -> list[Row]:
    def both(figures: Figures, names: Sequence[str], over_seeds=statistics.mean) -> list[list[float]]:
        return [[over_seeds(figures[name][model]) for name in names] for model in ("KAN", "CatBoost")]

    def gap(what: str, ours: float, theirs: float, target: float, at_most: bool = False) -> Row:
        return Row(what, f"{ours:.4f}", f"{theirs:.4f}", 100 * (ours - theirs), "hundredths more", target, at_most)

    ours, theirs = both(scores, BINARY)
    worst = min(range(len(BINARY)), key=lambda place: ours[place] - theirs[place])
    time, their_time = map(sum, both(seconds, BINARY, statistics.median))
    return [
        gap("Mean AUPR of the six binary tables", statistics.mean(ours), statistics.mean(theirs), 0),
        Row("Tables on which it is ahead", "", "", sum(a > b for a, b in zip(ours, theirs, strict=True)), "of 6", 4),
        gap(f"AUPR where it does worst ({BINARY[worst]})", ours[worst], theirs[worst], -1.5),
        Row("Time to fit the six", f"{time:.0f} s", f"{their_time:.0f} s", time / their_time, "of the time", 1, True),
        gap("Macro AUPR on tox21", *(each[0] for each in both(scores, ["tox21"])), 0),
        gap("RMSE on casp", *(each[0] for each in both(scores, ["casp"])), 0, at_most=True),
    ]


def _print(title: str, figures: Figures, models: Sequence[str], cell) -> None:
    print(f"\n| {title} | {' | '.join(models)} |\n|---|{'--:|' * len(models)}")
    for name, by_model in figures.items():
        print(f"| {name} | {' | '.join(cell(by_model[model]) for model in models)} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with tables/adult.parquet and the others")
    parser.add_argument("--tables", nargs="+", choices=_TARGETS, default=list(_TARGETS))
    parser.add_argument("--models", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    parser.add_argument("--on", choices=["test", "val"], default="test", help="the rows to score (default: test)")
    options = parser.parse_args(argv)
    print(f"{hardware()} {options.threads} thread(s), {options.seeds} seed(s), {options.on} rows.")
    FastKAN([3, 1])(torch.ones(8, 3))  # The kernels load once, as the libraries do, and not in a fit.
    scores, seconds = measure(options)

    def spread(values: list[float]) -> str:
        return f"{statistics.mean(values):.4f} ± {statistics.stdev(values) if len(values) > 1 else 0:.4f}"

    _print("AUPR (RMSE for casp)", scores, options.models, spread)
    _print("Median seconds to fit", seconds, options.models, lambda values: f"{statistics.median(values):.1f}")
    if scores.keys() == _TARGETS.keys() and {"KAN", "CatBoost"} <= set(options.models):
        print()
        print_table(_targets(scores, seconds))


if __name__ == "__main__":
    main()
