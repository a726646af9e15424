"""AUPR at equal total rows, by mode and number of workers: ``python -m benchmarks.quality [--data FOLDER]``.

Each figure is the mean over the seeds of the best checkpoint's score. `ddp`'s rate is tuned on the validation rows.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.fits import MODES, Fit
from benchmarks.report import hardware, positive
from benchmarks.tables import GENERATED

_EPOCHS = {GENERATED: 3, "houston_flights": 4, "give_me_credit": 5, "hiv": 20}
_DDP_RATES = {  # About the best for ten workers.
    GENERATED: (0.008, 0.02, 0.05),
    "houston_flights": (0.018, 0.045, 0.11),
    "give_me_credit": (0.03, 0.08, 0.2),
    "hiv": (0.25, 0.5, 1.0),
}
_summary = functools.cache(Fit.run)


class Scores(NamedTuple):
    val: float
    test: float
    spread: float
    """The standard deviation of `test` over the seeds."""


def score(fit: Fit, seeds: int) -> Scores:
    print(f"{fit}...", file=sys.stderr)
    summaries = [_summary(replace(fit, seed=seed)) for seed in range(seeds)]
    val, test = ([summary[name] for summary in summaries] for name in ("best_val_aupr", "test_aupr"))
    return Scores(statistics.mean(val), statistics.mean(test), statistics.stdev(test) if seeds > 1 else 0.0)


def _print_row(what: str, scores: Scores, peer: Scores | None = None) -> None:
    gap = "" if peer is None else f"{scores.test - peer.test:+.4f}"
    print(f"| {what} | {scores.val:.4f} | {scores.test:.4f} ± {scores.spread:.4f} | {gap} |", flush=True)


def compare(one: Fit, options: argparse.Namespace) -> None:
    """Print a table. The most workers are set against `ddp`, and fewer against one worker."""
    print(f"\n### {Path(one.table).stem}, {one.epochs} epochs\n")
    print("| Workers | Validation | Test | Test, against the peer |\n|---|--:|--:|---|")
    _print_row("1", alone := score(one, options.seeds))
    most, tuned = max(options.workers), None
    if rates := _DDP_RATES[Path(one.table).stem] if options.ddp_rates is None else options.ddp_rates:
        # One seed ranks the rates.
        tried = [replace(one, strategy="ddp", workers=most, lr=rate) for rate in rates]
        best = max(tried, key=lambda fit: score(fit, 1).val) if len(tried) > 1 else tried[0]
        if len(tried) > 1 and best.lr in (min(rates), max(rates)):
            print(f"ddp's best rate, {best.lr}, is at the edge of those tried: widen --ddp-rates", file=sys.stderr)
        _print_row(f"{most}, `ddp` at a rate of {best.lr}", tuned := score(best, options.seeds))
    for mode in options.modes:
        for workers in options.workers:
            fit = replace(one, strategy=mode, workers=workers, lr=options.lr, sync_every=options.sync_every)
            peer = tuned if workers == most and tuned else alone
            _print_row(f"{workers}, {mode}", score(fit, options.seeds), peer)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with tables/NAME.parquet, to use in place of generated rows"
    )
    parser.add_argument("--tables", nargs="+", choices=[*_EPOCHS][1:], default=["houston_flights", "give_me_credit"])
    parser.add_argument("--rows", type=positive, default=1_000_000, help="generated training rows (default: 1000000)")
    parser.add_argument("--epochs", type=positive, help=f"default: {_EPOCHS}")
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--workers", type=positive, nargs="+", default=[10])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["gradient"])
    parser.add_argument("--sync-every", type=positive, help="in place of the strategy's default")
    parser.add_argument("--lr", type=float, help="in place of the model's default, under kan_ps")
    parser.add_argument("--ddp-rates", type=float, nargs="*", help="give none to leave ddp out")
    options = parser.parse_args(argv)
    print(f"{hardware()} Means of {options.seeds} seed(s).")
    for name in [GENERATED] if options.data is None else options.tables:
        table = GENERATED if options.data is None else str(options.data.absolute() / f"tables/{name}.parquet")
        compare(Fit(table, options.rows, options.epochs or _EPOCHS[name]), options)


if __name__ == "__main__":
    main()
