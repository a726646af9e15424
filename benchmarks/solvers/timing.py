"""Timing whole fits side by side, and racing them to the same objective."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from benchmarks.report import Row

GAP = 1e-3
"""A race ends at this share above the best objective that any contender reaches."""

Peer = Callable[[list[int]], Iterator[Any]]
"""Given rising iteration counts, it starts a fit and yields the result at each."""

_QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True)
class Setting:
    data: Path | None
    rounds: int
    threads: int
    shrink: int

    def scaled(self, *sizes: int) -> list[int]:
        return [max(8, size // self.shrink) for size in sizes]


@contextmanager
def quietly() -> Iterator[None]:
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning_kan"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def process_status(name: str) -> int:
    return next(
        1024 * int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if name in line
    )


def fit(solver: Any, data: Any, **options: Any) -> Any:
    Trainer(**{"accelerator": "cpu", "devices": 1, **_QUIET, **options}).fit(solver, data)
    return solver


def side_by_side(rounds: int, *works: Callable[[], Any]) -> list[tuple[float, Any]]:
    """Run the works in turn, and return each one's median seconds and last result."""
    seconds: list[list[float]] = [[] for _ in works]
    results: list[Any] = [None] * len(works)
    for _ in range(rounds):
        for number, work in enumerate(works):
            time.sleep(0.2)  # The other library's threads are still spinning.
            began = time.perf_counter()
            results[number] = work()
            seconds[number].append(time.perf_counter() - began)
    return [*zip(map(statistics.median, seconds), results, strict=True)]


def speedup(what: str, ours: float, peer: float, peer_name: str) -> Row:
    return Row(what, f"{ours:.3g} s", f"{peer:.3g} s, {peer_name}", peer / ours, "x as fast")


def resuming(advance: Callable[[int, Any], Any]) -> Peer:
    """Make a peer of `advance(iterations, result)`, which goes on from its last result, or starts from None."""

    def peer(stops: list[int]) -> Iterator[Any]:
        result = None
        for done, stop in pairwise([0, *stops]):
            yield (result := advance(stop - done, result))

    return peer


def race(
    setting: Setting,
    what: str,
    ours: Callable[..., Any],
    peers: dict[str, Peer],
    objective: Callable[[Any], float],
    result: Callable[[Any], Any],
    longest: int,
) -> Iterator[Row]:
    """Time each contender to within `GAP` of the best objective that any reaches in `longest` iterations.

    The long runs find the iterations that each needs, a peer's to within 3%. Only fits of that length are timed, so no
    peer pays for a stopping test. `ours(max_steps=n)` fits a solver, and `result` takes from it what `objective` needs.
    """
    stops = np.unique(np.geomspace(1, longest, int(np.log(longest) / 0.03) + 2).round().astype(int)).tolist()
    solver = ours(max_steps=longest)
    units = objective(result(solver)) / solver.history[-1]
    traces = {"ours": dict(enumerate(units * np.array(solver.history), 1))}
    traces |= {name: dict(zip(stops, map(objective, peer(stops)), strict=False)) for name, peer in peers.items()}
    best = min(min(trace.values()) for trace in traces.values())
    goal = best * (1 + GAP)
    needed = {name: next((n for n in trace if trace[n] <= goal), None) for name, trace in traces.items()}

    def run(name: str) -> Any:
        return result(ours(max_steps=needed[name])) if name == "ours" else next(peers[name]([needed[name]]))

    finishers = [name for name in needed if needed[name]]
    timed = dict(zip(finishers, side_by_side(setting.rounds, *(partial(run, name) for name in finishers)), strict=True))

    def shown(name: str) -> str:
        if name not in timed:
            return f"never: {min(traces[name].values()) / best - 1:.2%} above after {max(traces[name]):,} iterations"
        seconds, found = timed[name]
        return f"{seconds:.3g} s, {needed[name]:,} iterations, {objective(found) / best - 1:.3%} above"

    for name in peers:
        ratio = timed[name][0] / timed["ours"][0] if {name, "ours"} <= timed.keys() else None
        yield Row(f"{what}, against {name}", shown("ours"), shown(name), ratio, "x as fast")
