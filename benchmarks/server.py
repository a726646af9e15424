"""How many exchanges a second the real server sustains: ``python -m benchmarks.server``.

The callers are threads that do nothing else: each copies an update in, waits for the reply, and copies that out. The
weights and the optimiser are those of `KANClassifier()` on 768 features.
"""

import argparse
import os
import socket
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import torch

from benchmarks.contenders import Problem
from benchmarks.report import hardware, positive
from lightning_kan._distributed.exchange.handle import ServerHandle
from lightning_kan._distributed.exchange.vectors import ModuleVector
from lightning_kan._distributed.launch.child import Start
from lightning_kan._distributed.launch.processes import Children
from lightning_kan._distributed.launch.supervisor import Plan
from lightning_kan._distributed.transport import local
from lightning_kan.models.options import KANOptions
from lightning_kan.models.planning import draw_plan
from lightning_kan.models.step import make_optimizer

_HEADER = {"ask": "exchange", "stop": False, "heard": 0, "steps": 0, "rows": 0, "trained": 0, "seconds": {}}
_CLAIM = {"ask": "claim", "job": {"batches": 1000, "epochs": None, "undone": (0, [])}}


def _exchange_until(end: float, link: local.LocalLink, header: dict, blocks: list[np.ndarray]) -> int:
    count, received = 0, np.empty(blocks[0].nbytes, np.uint8)
    while time.perf_counter() < end:
        link.send(header, blocks)
        for block in link.receive().blocks:
            received[:] = block
        count += 1
    return count


def measure(mode: str, options: KANOptions, callers: int, rounds: int, seconds: float) -> tuple[int, float, float]:
    """Return the weights, the median exchanges a second, and the median seconds of a claim meanwhile."""
    problem = Problem.random((768, 1), 2048, batches=1)
    draft = draw_plan([(problem.x, problem.y)], "classification", options)
    optimizer = make_optimizer((network := draft.build(options)).parameters(), options, draft.defaults)
    weights = ModuleVector(network).read()
    gradient, header = np.random.default_rng(0).normal(0, 1e-3, len(weights)).astype(np.float32), _HEADER
    blocks = {"running": [weights], "ensemble": [weights, gradient], "gradient": [gradient]}[mode]
    if mode == "gradient":
        header = header | {"gradients": 1, "unused": [], "progress": 0, "settings": [{"lr": 1e-4}]}
    with ExitStack() as stack:
        inner, outer = map(stack.enter_context, socket.socketpair())
        sizes = {"door": inner.fileno(), "workers": callers, "min_workers": 1}
        plan = Plan(os.getpid(), [], 2, 60.0, stack.enter_context(local.open_memory_file()).fileno(), server=sizes)
        stack.enter_context(closing(Children(plan, callers, threads=1)))
        links = [[stack.enter_context(closing(link)) for link in local.call(outer, 2)] for _ in range(callers)]
        for rank, (link, _) in enumerate(links):
            link.send(Start(rank, rank).hello())
        server = stack.enter_context(closing(ServerHandle(local.call(outer, 2), 60.0)))
        server.begin(mode, weights, callers, optimizer if mode == "gradient" else None)
        pool, rates, claims = stack.enter_context(ThreadPoolExecutor(callers)), [], []
        for _ in range(rounds + 1):  # The first warms up.
            end = (began := time.perf_counter()) + seconds
            counts = [pool.submit(_exchange_until, end, link, header, blocks) for link, _ in links]
            while (asked := time.perf_counter()) < end:
                links[0][1].send(_CLAIM)
                links[0][1].receive()
                claims.append(time.perf_counter() - asked)
                time.sleep(0.02)
            rates.append(sum(count.result() for count in counts) / (time.perf_counter() - began))
        server.raise_if_failed(True)
    return sum(weight.numel() for weight in network.parameters()), *map(statistics.median, (rates[1:], claims))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--callers", type=positive, default=48)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of a round (default: 2)")
    parser.add_argument("--modes", nargs="+", default=["running", "ensemble", "gradient"])
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{hardware()} {options.callers} callers, medians of {options.rounds} round(s).\n")
    print("| Mode | Weights | Exchanges a second | A claim meanwhile, ms |\n|---|--:|--:|--:|")
    for mode in options.modes:
        weights, rate, claim = measure(mode, KANOptions(), options.callers, options.rounds, options.seconds)
        print(f"| `{mode}` | {weights:,} | {rate:,.0f} | {claim * 1e3:.2f} |", flush=True)


if __name__ == "__main__":
    main()
