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

from benchmarks.report import hardware, positive
from lightning_kan import FastKAN, KANClassifier, KANRegressor, TableDataModule
from lightning_kan.models.plan import Plan
from lightning_kan.runs.comparison import bootstrap, contenders
from lightning_kan.runs.comparison.parts import Parts, read_parts
from lightning_kan.runs.comparison.trial import run_trial, truth

BINARY = ("adult", "amazon_access", "bank", "coil2000", "diabetes130", "give_me_credit", "hiv", "hotel_bookings")
BINARY += (
    "houston_flights",
    "htru2",
    "jm1",
    "lending_club",
    "magic",
    "mammography",
    "polish_bankruptcy",
    "sales_fraud",
)
REGRESSIONS = ("bike_sharing", "california_housing", "casp")
TARGETS = dict.fromkeys((*BINARY, "covertype7", "tox21", *REGRESSIONS), "label")
TARGETS |= {"tox21": ["NR-*", "SR-*"], "casp": "rmsd"}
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
        task = "regression" if name in REGRESSIONS else "classification"
        table = TableDataModule(options.data / f"tables/{name}.parquet", TARGETS[name], "split", task=task)
        table.bind(KANRegressor() if name in REGRESSIONS else KANClassifier())
        parts = read_parts(table)
        parts = parts._replace(test=getattr(parts, options.on))
        criterion, y = truth(parts)
        scores[name], seconds[name] = ({model: [] for model in options.models} for _ in range(2))
        for seed in range(options.seeds):
            for model in options.models if seed < options.peer_seeds else {"KAN"} & {*options.models}:
                trial = run_trial(FITS[model], table, parts, seed, options.threads)
                scores[name][model].append(score := bootstrap.score(criterion, trial.scores, y))
                seconds[name][model].append(trial.fit_seconds)
                print(f"{name}, seed {seed}, {model}: {score:.4f} in {trial.fit_seconds:.1f} s", file=sys.stderr)
    return scores, seconds


def summary(scores: Figures, seconds: Figures) -> str:
    """Set the KAN against each other model on the binary tables. Times are a geometric mean of each table's ratio."""
    tables = [name for name in scores if name in BINARY]
    lines = [f"| KAN against, on {len(tables)} binary tables | Mean AUPR gap | Ahead on | Worst gap | Time to fit |"]
    lines.append("|---|--:|--:|--:|--:|")
    for peer in (model for model in scores[tables[0]] if model != "KAN"):
        gaps = {name: statistics.mean(scores[name]["KAN"]) - statistics.mean(scores[name][peer]) for name in tables}
        ratios = [statistics.median(seconds[name]["KAN"]) / statistics.median(seconds[name][peer]) for name in tables]
        worst = min(gaps, key=gaps.get)
        lines.append(
            f"| {peer} | {statistics.mean(gaps.values()):+.4f} | {sum(gap > 0 for gap in gaps.values())} "
            f"| {gaps[worst]:+.4f} ({worst}) | {statistics.geometric_mean(ratios):.2f}x |"
        )
    return "\n".join(lines)


def _print(title: str, figures: Figures, models: Sequence[str], cell) -> None:
    print(f"\n| {title} | {' | '.join(models)} |\n|---|{'--:|' * len(models)}")
    for name, by_model in figures.items():
        print(f"| {name} | {' | '.join(cell(by_model[model]) for model in models)} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with tables/adult.parquet and the others")
    parser.add_argument("--tables", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--models", nargs="+", choices=FITS, default=["KAN", "CatBoost", "LightGBM"])
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--peer-seeds", type=positive, default=1, help="how many of those the other models get")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--on", choices=["test", "val"], default="test", help="the rows to score (default: test)")
    options = parser.parse_args(argv)
    print(f"{hardware()} {options.threads} thread(s), {options.seeds} seed(s), {options.on} rows.")
    FastKAN([3, 1])(torch.ones(8, 3))  # The kernels load once, as the libraries do, and not in a fit.
    scores, seconds = measure(options)

    def spread(values: list[float]) -> str:
        digits = ",.0f" if (mean := statistics.mean(values)) > 1000 else ".4f"
        return f"{mean:{digits}}" + (f" ± {statistics.stdev(values):{digits}}" if len(values) > 1 else "")

    _print("AUPR, or RMSE for a regression", scores, options.models, spread)
    _print("Median seconds to fit", seconds, options.models, lambda values: f"{statistics.median(values):.1f}")
    if "KAN" in options.models and len(options.models) > 1 and scores.keys() & {*BINARY}:
        print(f"\n{summary(scores, seconds)}")


if __name__ == "__main__":
    main()
