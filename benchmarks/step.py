"""The default KAN's training step on public tables: ``python -m benchmarks.step --data FOLDER``.

Each round times the bare step, with no Trainer or loader, and then a whole fit with background scoring and a best
checkpoint, on each number of threads. A ratio is the median of each round's own.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import peak
from benchmarks.accuracy import BINARY, TARGETS
from benchmarks.report import hardware, positive
from lightning_kan import KANClassifier, TableDataModule
from lightning_kan.models import fused
from lightning_kan.models.options import KANOptions
from lightning_kan.models.planning import Draft, draw_plan
from lightning_kan.models.step import TrainingStep, WeightAverage, make_optimizer, rate_factor
from lightning_kan.runs.comparison import contenders
from lightning_kan.runs.comparison.parts import read_parts


class _Timed(KANClassifier):
    def on_train_start(self) -> None:
        self.began = time.perf_counter()
        super().on_train_start()

    def on_train_end(self) -> None:
        super().on_train_end()
        self.seconds, self.steps = time.perf_counter() - self.began, self.global_step


def arithmetic(network: torch.nn.Module, optimizer: torch.optim.Optimizer, rows: int) -> tuple[int, int]:
    """Return the floating-point operations in the dense products of the two passes, and in SOAP's rotations."""
    passes = rotations = 0
    for name, weight in network.named_parameters():
        if weight.ndim == 2 and name != "levels.table":
            # Nothing needs the gradient of the first layer's input.
            passes += (
                rows
                * weight.numel()
                * (4 if name.startswith("first.") else 6 * network.members if "layers." in name else 6)
            )
        rotations += sum(
            4 * len(basis) * weight.numel() for key, basis in optimizer.state[weight].items() if "basis" in key
        )
    return passes, rotations


def bare(draft: Draft, batches: list, steps: int) -> dict[str, float]:
    """Return the mean seconds of a step and of its two passes alone, and the arithmetic of each."""
    options = KANOptions()
    step = TrainingStep(network := draft.build(options), draft.objective)
    step.average, optimizer = (
        WeightAverage(network, None),
        make_optimizer(network.parameters(), options, draft.defaults),
    )
    began = time.perf_counter()
    for number, batch in zip(range(steps), itertools.cycle(batches)):
        step(batch, optimizer, rate_factor(number, number / steps))
    middle = time.perf_counter()
    for batch in batches:
        fused.backpropagate(network, step.objective, *batch)
    seconds = {"step": (middle - began) / steps, "passes": (time.perf_counter() - middle) / len(batches)}
    passes, rotations = arithmetic(network, optimizer, len(batches[0][0]))
    return seconds | {"passes' work": passes, "step's work": passes + rotations}


def measure(table: TableDataModule, counts: Sequence[int], rounds: int) -> dict[int, dict[str, list[float]]]:
    table.bind(KANClassifier())
    parts, loader = read_parts(table), table.train_dataloader()
    draft, batches = draw_plan(loader, "classification", KANOptions(), table.preprocessing), [*loader][:-1][:32]
    found: dict[int, dict[str, list[float]]] = {threads: defaultdict(list) for threads in counts}
    for _, threads in itertools.product(range(rounds), counts):
        torch.set_num_threads(threads)
        began, model = time.perf_counter(), _Timed()
        contenders.neural(lambda parts, model=model: model)(table, parts, 0, threads)
        figures = {"fit": time.perf_counter() - began, "in a fit": model.seconds / model.steps}
        figures |= bare(draft, batches, model.steps) | {"peak": threads * max(peak.core_flops() for _ in range(3))}
        for name, value in figures.items():
            found[threads][name].append(value)
    return found


def _ratio(above: list[float], below: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with tables/magic.parquet and the others")
    parser.add_argument("--tables", nargs="+", choices=BINARY, default=["magic", "hiv", "give_me_credit"])
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args(argv)
    print(f"{hardware()} Medians of {options.rounds} round(s).\n")
    titles = "Table", "Threads", "Step, ms", "Of peak", "Its passes, of peak", "Fit's rate over step's", "Fit, s"
    print(f"| {' | '.join(titles)} | Speed-up of step | of training | of fit |\n|---|{'--:|' * 9}")
    for name in options.tables:
        table = TableDataModule(options.data / f"tables/{name}.parquet", TARGETS[name], "split")
        found = measure(table, options.threads, options.rounds)
        for threads, times in found.items():
            step, passes = (
                _ratio(times[work], times[part]) / max(times["peak"])
                for work, part in (("step's work", "step"), ("passes' work", "passes"))
            )
            cells = [f"{statistics.median(times['step']) * 1e3:.2f}", f"{step:.0%}", f"{passes:.0%}"]
            cells += [f"{_ratio(times['step'], times['in a fit']):.0%}", f"{statistics.median(times['fit']):.1f}"]
            cells += [
                f"{_ratio(found[options.threads[0]][part], times[part]):.2f}x" for part in ("step", "in a fit", "fit")
            ]
            print(f"| {name} | {threads} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
