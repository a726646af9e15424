"""Times FastKAN's ``cpu`` backend beside its peers, and prints a Markdown report: ``python -m benchmarks.speed``.

Every round runs each contender in turn, so that a change in the machine's speed falls on all alike. A time is the
median over the rounds, and a ratio is the median of each round's own ratio, so it need not be the quotient of the times
shown. The peer ``torch.compile`` needs a C++ compiler.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks import contenders, memory, peak
from benchmarks.contenders import Problem, Work
from benchmarks.report import Row, hardware, positive, print_table
from benchmarks.whole_trainer import WholeTrainer

NARROW, WIDE = (768, 64, 1), (292, 768, 64, 3)
_TILES = (None, 288, 576)


@dataclass(frozen=True)
class Effort:
    """How much to measure."""

    shapes: Sequence[tuple[int, ...]] = (NARROW, WIDE)
    batch_size: int = 512
    rounds: int = 15
    repeats: int = 3
    trainer_steps: int = 30
    compile: bool = True


QUICK = Effort(shapes=[(24, 8, 1), (12, 16, 8, 3)], batch_size=64, rounds=1, repeats=1, trainer_steps=2, compile=False)


def _median_seconds(work: Work, repeats: int) -> float:
    work()  # The contender before this one has emptied the caches.
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _mean_seconds(work: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def compare(problem: Problem, threads: int, effort: Effort) -> list[Row]:
    """Measure every contender on ``threads`` threads."""
    works = {}
    if effort.compile:
        torch.compiler.reset()  # Its code is made for one number of threads.
        works["compiled step"] = contenders.training_step(problem, "plain", fused=True, compiled=True)
    works["step"] = contenders.training_step(problem, "cpu", fused=True)
    works |= {f"products {tile}": contenders.matrix_products(problem, tile) for tile in _TILES}
    works["plain step"] = contenders.training_step(problem, "plain", fused=False)
    works["inference"] = contenders.inference(problem, "cpu")
    works["plain inference"] = contenders.inference(problem, "plain")
    timers: dict[str, Callable[[], float]] = {
        name: functools.partial(_median_seconds, work, effort.repeats) for name, work in works.items()
    }
    # The Trainer's time is a mean over its steps, slow ones included, so it is set against the same of the bare step.
    timers["bare"] = functools.partial(_mean_seconds, works["step"], effort.trainer_steps)
    timers["trainer"] = WholeTrainer(problem, effort.trainer_steps).seconds_per_batch

    for work in works.values():
        work()
    times: dict[str, list[float]] = {name: [] for name in timers}
    core_flops = 0.0
    for _ in range(effort.rounds):
        for name, timer in timers.items():
            times[name].append(timer())
        core_flops = max(core_flops, peak.core_flops(), peak.core_flops())
    times["products"] = min((times[f"products {tile}"] for tile in _TILES), key=statistics.median)
    peak_bytes = [memory.peak_extra_bytes(works[name]) for name in ("step", "plain step")]
    return _rows(problem, times, peak_bytes, threads * core_flops)


def _rows(problem: Problem, times: dict[str, list[float]], peak_bytes: list[int], flops: float) -> list[Row]:
    seconds = {name: statistics.median(values) for name, values in times.items()}

    def ms(name: str) -> str:
        return f"{seconds[name] * 1e3:.1f} ms"

    def ratio(above: str, below: str) -> float:
        return statistics.median(a / b for a, b in zip(times[above], times[below], strict=True))

    def speedup(what: str, ours: str, peer: str) -> Row:
        return Row(what, ms(ours), ms(peer), ratio(peer, ours), "x as fast")

    rows = [speedup("Step, against plain with stock AdamW", "step", "plain step")]
    if "compiled step" in seconds:
        rows.append(speedup("Step, against `torch.compile` with fused AdamW", "step", "compiled step"))
    achieved = problem.step_flops() / seconds["step"]
    return [
        *rows,
        speedup("Inference, against plain", "inference", "plain inference"),
        Row(
            "A step's peak extra memory, against plain",
            f"{peak_bytes[0] / 1e6:.1f} MB",
            f"{peak_bytes[1] / 1e6:.1f} MB",
            peak_bytes[0] / peak_bytes[1],
            "of the memory",
        ),
        Row(
            "Whole `Trainer`, against the bare step",
            f"{problem.batch_size / seconds['trainer']:,.0f} rows/s",
            f"{problem.batch_size / seconds['bare']:,.0f} rows/s",
            ratio("bare", "trainer"),
            "of the rate",
        ),
        Row(
            "Step, against its matrix products alone",
            ms("step"),
            ms("products"),
            ratio("step", "products"),
            "x the time",
        ),
        Row(
            "Step, against the peak FMA rate",
            f"{achieved / 1e9:.0f} GFLOP/s",
            f"{flops / 1e9:.0f} GFLOP/s",
            achieved / flops,
            "of the peak",
        ),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2], help="thread counts (default: 1 2)")
    parser.add_argument("--shape", choices=["narrow", "wide"], help=f"only {list(NARROW)}, or only {list(WIDE)}")
    parser.add_argument("--rounds", type=positive, help=f"rounds to take medians over (default: {Effort.rounds})")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--quick", action="store_true", help="only check that it runs: tiny shapes, no torch.compile")
    options = parser.parse_args(argv)
    effort = QUICK if options.quick else Effort()
    effort = replace(effort, rounds=options.rounds or effort.rounds, compile=effort.compile and not options.no_compile)
    shapes = {"narrow": effort.shapes[:1], "wide": effort.shapes[1:], None: effort.shapes}[options.shape]

    print(f"{hardware()} Medians of {effort.rounds} interleaved round(s).")
    threads_before = torch.get_num_threads()
    try:
        for widths in shapes:
            # Enough rows that a fit stays within its first epoch once the validation rows are held out.
            problem = Problem.random(widths, effort.batch_size, batches=effort.trainer_steps * 5 // 4 + 1)
            for threads in options.threads:
                print(f"Measuring {list(widths)} on {threads} thread(s)...", file=sys.stderr)
                torch.set_num_threads(threads)
                rows = compare(problem, threads, effort)
                print(f"\n### `{list(widths)}`, batch {effort.batch_size}, {threads} thread{'s' * (threads > 1)}\n")
                print_table(rows)
    finally:
        torch.set_num_threads(threads_before)


if __name__ == "__main__":
    main()
