"""Times `kan_ps` beside Lightning's `ddp`, one thread a worker: ``python -m benchmarks.scaling``.

The table is noise in 768 features. `--recipe tabular` is the default network, and `fastkan` is `[768, 64, 1]`.
Every round runs each contender in turn, with the same model and kernel. A ratio is the median of each round's own.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from benchmarks.contenders import Problem
from benchmarks.fits import Fit
from benchmarks.report import Row, hardware, positive, print_table
from benchmarks.tables import RANDOM
from benchmarks.whole_trainer import WholeTrainer

_BATCH_SIZE = 512
_SLOWED = 4
_STEPS_ALONE = 40
_PAIRS_A_ROUND = 8


def measure(rounds: int, batches: int, epochs: int, recipe: str) -> dict[str, list[float]]:
    """Return each contender's rows per second in each round."""
    one = Fit(RANDOM, batches * _BATCH_SIZE, epochs, recipe=recipe)
    ours, ddp = (replace(one, strategy=strategy, workers=2) for strategy in ("kan_ps", "ddp"))
    # A difference of a few percent needs many short fits side by side, and one worker needs no process of its own.
    problem = Problem.random((768, 64, 1), _BATCH_SIZE, batches=_STEPS_ALONE * 5 // 4 + 1)
    alone = {strategy: WholeTrainer(problem, _STEPS_ALONE, strategy) for strategy in ("auto", "kan_ps")}
    rates = defaultdict(list)
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}...", file=sys.stderr)
        for name, fit in {"one": one, "ours": ours, "ddp": ddp}.items():
            rates[name].append(fit.run()["rows_per_second"])
        with ThreadPoolExecutor(2) as pool:  # What the cores allow, since they share caches and memory.
            rates["apart"].append(sum(fit["rows_per_second"] for fit in pool.map(Fit.run, [one, one])))
        delay = (_SLOWED - 1) * _BATCH_SIZE / rates["one"][-1]
        for name, fit in {"slow ours": ours, "slow ddp": ddp}.items():
            rates[name].append(replace(fit, delay=delay, epochs=max(1, epochs // 2)).run()["rows_per_second"])
        for pair in range(_PAIRS_A_ROUND):
            for strategy in sorted(alone, reverse=bool(pair % 2)):
                rates[strategy].append(_BATCH_SIZE / alone[strategy].seconds_per_batch())
    return rates


def _rows(rates: dict[str, list[float]]) -> list[Row]:
    def compare(what: str, ours: str, peer: str) -> Row:
        ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[peer], strict=True))
        shown = (f"{statistics.median(rates[name]):,.0f} rows/s" for name in (ours, peer))
        return Row(what, *shown, ratio, "x the rate")

    return [
        compare("One worker, against the single-device Trainer", "kan_ps", "auto"),
        compare("Two workers, against one", "ours", "one"),
        compare("Two unrelated fits at once, against one", "apart", "one"),
        compare("Two workers, against `ddp`", "ours", "ddp"),
        compare(f"One of two workers slowed {_SLOWED}x, against `ddp`", "slow ours", "slow ddp"),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3, help="rounds to take medians over (default: 3)")
    parser.add_argument("--batches", type=positive, default=200, help="batches in an epoch (default: 200)")
    parser.add_argument("--epochs", type=positive, default=5, help="epochs in a fit (default: 5)")
    parser.add_argument("--recipe", choices=["tabular", "fastkan"], default="tabular")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{hardware()} Medians of {options.rounds} interleaved round(s).\n")
    print_table(_rows(measure(options.rounds, options.batches, options.epochs, options.recipe)))


if __name__ == "__main__":
    main()
