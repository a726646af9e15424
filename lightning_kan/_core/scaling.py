"""Reading a job's figures: what holds it back, and what to do."""

from collections import defaultdict

from lightning_kan._core.protocols import JobReport

_BOUNDS = {
    "data": (0.3, "data-bound", "waiting for batches; speed up the loader or give it num_workers"),
    "evaluation": (0.25, "evaluation-bound", "in validation; validate less often, or use BackgroundAUPR"),
    "exchange": (0.2, "exchange-bound", "exchanging weights; raise sync_every"),
    "other": (0.4, "overhead-bound", "in Lightning's loop, callbacks and loggers; raise the batch size"),
}
_SLOW = 0.5
_SHORT = 10.0  # Seconds. Starting a worker takes half of that.


def shares_of_time(seconds: dict[str, float]) -> dict[str, float]:
    """Turn measured seconds into shares that add up to 1. The exchange takes place within the step."""
    exchange = seconds.get("exchange", 0.0)
    parts = {"compute": max(0.0, seconds["step"] - exchange), "exchange": exchange}
    parts |= {name: seconds[name] for name in ("data", "evaluation")}
    parts["other"] = max(0.0, seconds["total"] - sum(parts.values()))
    return {name: part / sum(parts.values()) for name, part in parts.items()}


def verdict(report: JobReport, workers_here: int, cores: int | None) -> str:
    """Return one line. `cores` is the number on this machine, or None if the workers compute on accelerators."""
    lost = [f"worker {worker.rank} was lost ({worker.lost}); " for worker in report.workers if worker.lost]
    return "".join(lost) + _bottleneck(report, workers_here, cores)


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
