"""One server's limits: measured costs, the simulation's check against threads, and what it projects."""

import os
from dataclasses import replace
from functools import partial

from benchmarks.sizing import real_server
from benchmarks.sizing.inputs import Inputs
from benchmarks.sizing.markdown import duration, show
from benchmarks.sizing.networks import BATCH, Network
from benchmarks.sizing.real_server import FEW, MANY, Cost
from benchmarks.sizing.simulation import MOST_WORKERS, Job, Rates, saturation, simulate
from lightning_kan._distributed.exchange.rules import RULES

Costs = dict[tuple[Network, str], Cost]

BARE_BATCH = 65_536
_LINKS = {"One machine": None, "100 Gbit/s": 100e9, "10 Gbit/s": 10e9}
_EXCHANGES = 1000
_CHECKED = {"running": (4, 16, 48), "ensemble": (2, 8, 16)}
_CHECKED_STEP, _PAUSE = 0.01, 0.005


def job_of(cost: Cost, step: float, bits_per_second: float | None, sync_every: int, workers: int) -> Job:
    wire = 0.0 if bits_per_second is None else 8 * cost.size / bits_per_second
    return Job(workers, sync_every, step, cost.locked(workers), cost.copying, wire)


def measure_costs(networks: list[Network], rounds: int) -> Costs:
    """The last network is the large one, whose exchanges are too long to time many of."""
    costs = {
        (network, mode): real_server.measure(mode, network.weights, rounds * (3 if network is networks[-1] else 20))
        for network in networks
        for mode in RULES
    }
    columns = ["Mode", "Weights", f"Lock, {FEW} workers", f"Lock, {MANY}", "Connection", "Training thread", "CPU step"]
    rows = [
        [
            *(network.name, mode, f"{network.weights:,}"),
            *map(duration, (cost.locked_few, cost.locked_many, cost.copying, cost.own)),
            duration(network.step) if network.step and mode == "running" else "",
        ]
        for (network, mode), cost in costs.items()
    ]
    show("Measured: an exchange", columns, rows)
    return costs


def _figures(job: Job, rates: Rates) -> list[str]:
    return [f"{rates.exchanges:,.0f}", f"{rates.interval:.1f}", f"{rates.pace(job):.2f}"]


def show_check(network: Network, costs: Costs, inputs: Inputs, rounds: int, shrink: int) -> None:
    """The first rows test the queueing alone, whatever the cores. The rest test the measured costs too."""
    seconds, rows = max(0.05, rounds / shrink), []

    def compare(name: str, job: Job, real: Rates) -> None:
        pairs = zip(_figures(job, real), _figures(job, simulate(job, _EXCHANGES // shrink)), strict=True)
        rows.append([name, *map(" / ".join, pairs)])

    for workers, claims in ((4, True), (12, True), (24, True), (24, False)):
        job = Job(workers, inputs.sync_every, _CHECKED_STEP, _PAUSE, claims=claims)
        name = f"A lock of {duration(_PAUSE)}, {workers} workers{'' if claims else ', no claims'}"
        compare(name, job, real_server.run_threads("running", 1, job, seconds, _PAUSE))
    for mode, counts in _CHECKED.items():
        cost = costs[network, mode]
        for workers in counts:
            job = job_of(cost, _CHECKED_STEP, None, inputs.sync_every, workers)
            job = replace(job, own=cost.own, cores=os.cpu_count())
            compare(f"`{mode}`, {workers} workers", job, real_server.run_threads(mode, network.weights, job, seconds))
    show("Measured / simulated", ["Exchanges a second", "Steps between exchanges", "Pace"], rows)


def show_saturation(networks: list[Network], costs: Costs, inputs: Inputs, shrink: int) -> None:
    default, narrow, large = networks
    workers = {
        "CPU thread, batch 512": (default, default.step),
        "GPU, batch 512": (default, BATCH / inputs.gpu_rate_512),
        "GPU, batch 8,192": (default, 8192 / inputs.gpu_rate_8192),
        f"GPU, the bare step of {narrow.name}": (narrow, inputs.gpu_bare_step_ms / 1e3),
        f"CPU thread, {large.name}": (large, large.step),
    }
    most, rows = max(4, MOST_WORKERS // shrink), []
    for name, (network, step) in workers.items():
        for mode in RULES:
            jobs = (partial(job_of, costs[network, mode], step, link, inputs.sync_every) for link in _LINKS.values())
            found = (saturation(each, _EXCHANGES // shrink, most) for each in jobs)
            rows.append([name, mode, *(count or f"over {most:,}" for count in found)])
    show("Projected: workers that saturate one server", ["Mode", *_LINKS], rows)

    rows = []
    for count in (5, 10, 20, 40, 80):
        job = job_of(costs[default, "running"], BATCH / inputs.gpu_rate_512, 10e9, inputs.sync_every, count)
        jobs = job, replace(job, claims=False)
        claiming, free = (_figures(each, simulate(each, _EXCHANGES // shrink)) for each in jobs)
        rows.append([count, *claiming, *free[1:]])
    columns = ["Exchanges a second", "Steps between", "Pace", "Steps between, no claims", "Pace, no claims"]
    show("Projected: GPU workers at batch 512 on 10 Gbit/s", columns, rows)
