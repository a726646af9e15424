"""The scaling verdict: what a job's figures say holds it back, and what to do about that."""

from collections import defaultdict
from dataclasses import dataclass, field

_BOUNDS = {
    "data": (0.3, "data-bound", "waiting for batches; speed up the loader or give it num_workers"),
    "evaluation": (0.25, "evaluation-bound", "in validation; validate less often, or use BackgroundAUPR"),
    "exchange": (0.2, "exchange-bound", "exchanging weights; raise sync_every"),
    "other": (0.4, "overhead-bound", "in Lightning's loop, callbacks and loggers; raise the batch size"),
}
_SLOW = 0.5
_SHORT = 10.0  # Seconds. Starting a worker takes half of that.


@dataclass
class WorkerReport:
    """One worker's figures in a fit.

    Attributes:
        rank: The worker's rank.
        steps: Its optimiser steps.
        rows: The rows that it trained on.
        exchanges: Its exchanges with the parameter server.
        staleness: The mean number of other workers' updates that the server took between two of this worker's.
        seconds: Where its time went, if a `ScalingReport` is measuring that.
        refused: Its updates that were turned away for holding NaN or infinity.
        lost: Why the job went on without it, if it did, even for a while.
        restarts: How often it was started again after that.

    Example:
        >>> worker = WorkerReport(0, rows=5000, seconds={"total": 2.0})
        >>> worker.rows / worker.seconds["total"]
        2500.0
    """

    rank: int
    steps: int = 0
    rows: int = 0
    exchanges: int = 0
    staleness: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    refused: int = 0
    lost: str | None = None
    restarts: int = 0


@dataclass
class JobReport:
    """All workers' figures in a fit, as `ScalingReport.report` holds them.

    Attributes:
        workers: A `WorkerReport` for each rank.
        seconds: From the start of training to the last worker's last step.

    Example:
        >>> job = JobReport([WorkerReport(0, rows=300), WorkerReport(1, rows=200)], seconds=2.0)
        >>> sum(worker.rows for worker in job.workers) / job.seconds
        250.0
    """

    workers: list[WorkerReport]
    seconds: float


def shares_of_time(seconds: dict[str, float]) -> dict[str, float]:
    """Turn measured seconds into shares that add up to 1. The exchange takes place within the step."""
    exchange = seconds.get("exchange", 0.0)
    parts = {"compute": max(0.0, seconds["step"] - exchange), "exchange": exchange}
    parts |= {name: seconds[name] for name in ("data", "evaluation")}
    parts["other"] = max(0.0, seconds["total"] - sum(parts.values()))
    return {name: part / sum(parts.values()) for name, part in parts.items()}


def verdict(report: JobReport, workers_here: int, cores: int | None) -> str:
    """Judge a fit by gradient in one line. `cores` are this machine's, or None for workers on accelerators."""
    lost = [f"worker {worker.rank} was lost ({worker.lost}); " for worker in report.workers if worker.lost]
    return "".join(lost) + _bottleneck(report, workers_here, cores)


def solver_verdict(ranks: int, waiting: float) -> tuple[str, bool]:
    """Judge a solver's fit, by the share of its steps' time that went on collectives. Also tell if splitting paid."""
    gain = ranks * (1 - waiting)  # One rank would do all ranks' computing, less whatever they each repeat.
    cause = f"communicate or wait for {waiting:.0%} of each step"
    if gain >= 1:
        return f"{ranks} ranks are at most {gain:.1f}x as fast as one, and {cause}.", True
    slower = f"Splitting this data over {ranks} ranks is slower than one process, which would take at most {gain:.2f}"
    return f"{slower} of the time: the ranks {cause}. Use devices=1.", False


def _bottleneck(report: JobReport, workers_here: int, cores: int | None) -> str:
    if cores is not None and workers_here > cores:
        return f"more workers than cores: use {cores}"
    timed = [worker for worker in report.workers if worker.seconds.get("total")]
    if not timed:
        return "no steps were taken"
    seconds: dict[str, float] = defaultdict(float)
    for worker in timed:
        for name, value in worker.seconds.items():
            seconds[name] += value
    shares = shares_of_time(seconds)
    worst = max(_BOUNDS, key=lambda name: shares[name] / _BOUNDS[name][0])
    limit, label, advice = _BOUNDS[worst]
    if shares[worst] > limit:
        return f"{label}: {shares[worst]:.0%} of the time is spent {advice}"
    rates = {worker.rank: worker.rows / worker.seconds["total"] for worker in timed}
    slowest = min(rates, key=rates.__getitem__)
    if rates[slowest] < _SLOW * max(rates.values()):
        return f"uneven: worker {slowest} runs at {rates[slowest] / max(rates.values()):.0%} of the fastest one's rate"
    advice = "so more devices should help" if report.seconds >= _SHORT else "but this fit is too short for more devices"
    return f"compute-bound: {shares['compute']:.0%} of the time is in the steps, {advice}"
