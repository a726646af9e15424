"""Times a training step on a GPU beside its peers, and prints Markdown tables: ``python -m benchmarks.gpu``.

A step is the forward pass, the loss, the backward pass and AdamW on `[768, 64, 1]`, with the batches already on the
device. Every round runs each contender in turn, and a time is the median over the rounds. The whole fits are of
`KANClassifier()` in bf16, on float16 shards of 768 features, which take 16 GB in the temporary folder.
"""

import argparse
import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import Problem, Work
from benchmarks.report import Row, positive, print_table
from benchmarks.solvers import on_device
from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core.quiet import BARE_TRAINER
from lightning_kan.data import convert
from lightning_kan.data import on_device as device_tables
from lightning_kan.kan import GraphedStep
from lightning_kan.kan.triton import ops

_WIDTHS = (768, 64, 1)
_CASES = {
    "float32, 512": ("float32", 512),
    "bf16, 512": ("bf16", 512),
    "float32, 65,536": ("float32", 65536),
    "TF32, 65,536": ("tf32", 65536),
    "bf16, 65,536": ("bf16", 65536),
}
_USUAL_CASES = ["bf16, 512", "TF32, 65,536", "bf16, 65,536"]
_SECONDS_A_TIMING = 0.05
_GRAPHED = ", CUDA graph"
_OURS, _PLAIN, _COMPILED, _MLP = "ours", "plain", "`torch.compile`", "MLP"


def mlp_like(network: nn.Module) -> nn.Module:
    """Return a network of one hidden layer with as many weights."""
    width = round(sum(weight.numel() for weight in network.parameters()) / (_WIDTHS[0] + 2))
    return nn.Sequential(nn.Linear(_WIDTHS[0], width), nn.SiLU(), nn.Linear(width, 1))


def _step(
    model: nn.Module, half: bool, *, compiled: bool, graphed: bool, fused: bool
) -> Callable[[Tensor, Tensor], None]:
    weights = [weight for weight in model.cuda().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=fused or None, capturable=graphed)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=half, cache_enabled=False):
            return F.binary_cross_entropy_with_logits(model(x).float(), y)

    forward = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

    def step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        forward(x, y).backward()
        optimizer.step()

    return GraphedStep(step) if graphed else step


def _seconds(work: Work, steps: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def time_steps(precision: str, batch_size: int, rounds: int) -> dict[str, float]:
    """Return each contender's seconds for a step. Only plain has the stock AdamW; the others have the fused one."""
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    torch.compiler.reset()
    problem, works = Problem.random(_WIDTHS, batch_size, batches=2), {}
    batches = list(zip(problem.x.cuda().split(batch_size), problem.y.cuda().split(batch_size), strict=True))
    models = {
        _OURS: lambda: problem.model("auto"),
        _PLAIN: lambda: problem.model("plain"),
        _COMPILED: lambda: problem.model("plain"),
        _MLP: lambda: mlp_like(problem.model("plain")),
    }
    for (name, build), graphed in itertools.product(models.items(), (False, True)):
        options = {"compiled": _COMPILED in name, "graphed": graphed, "fused": graphed or name != _PLAIN}
        step, turns = _step(build(), precision == "bf16", **options), itertools.cycle(batches)
        works[name + _GRAPHED * graphed] = work = lambda step=step, turns=turns: step(*next(turns))
        _seconds(work, 6)
    if ops.has_given_up():
        raise RuntimeError("the Triton kernels gave way to plain, so there is nothing of ours to time")
    steps = {name: max(3, round(_SECONDS_A_TIMING / _seconds(work, 3))) for name, work in works.items()}
    times = [{name: _seconds(work, steps[name]) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in works}


def _ratios(case: str, seconds: dict[str, float]) -> list[Row]:
    def compare(what: str, ours: str, peer: str) -> Row:
        shown = (f"{seconds[name] * 1e3:.3f} ms" for name in (ours, peer))
        return Row(f"{case}: {what}", *shown, seconds[peer] / seconds[ours], "x as fast")

    ours = _OURS + _GRAPHED
    rows = [compare(f"against {peer}", ours, peer) for peer in (_PLAIN, _COMPILED, _COMPILED + _GRAPHED)]
    precision, batch_size = _CASES[case]
    if precision == "bf16" and batch_size > 512:
        rate = batch_size / seconds[ours]
        rows.append(Row(f"{case}: rate", f"{rate:,.0f} rows/s", "", rate / 1e6, "million rows/s"))
    return rows


class _Stopwatch(L.Callback):
    """Counts each epoch's rows per second."""

    def __init__(self) -> None:
        self.rates: list[float] = []

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        torch.get_device_module(module.device).synchronize()
        self._began = time.perf_counter()

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        torch.get_device_module(module.device).synchronize()
        self.rates.append(len(trainer.train_dataloader.dataset.rows) / (time.perf_counter() - self._began))


def write_shards(folder: Path, rows: int, device: str) -> Path:
    """Return the shards of a table whose last column is a label."""
    matrix = np.lib.format.open_memmap(folder / "table.npy", "w+", np.float16, (rows, _WIDTHS[0] + 1))
    for start in range(0, rows, 1 << 16):
        part = torch.randn(min(1 << 16, rows - start), matrix.shape[1], device=device)
        part[:, -1] = part[:, -1] + part[:, 0] * part[:, 1] > 3
        matrix[start : start + len(part)] = part.half().cpu().numpy()
    matrix.flush()
    convert(folder / "table.npy", folder / "shards", dtype="float16")
    return folder / "shards"


def trainer_rate(shards: Path, device: str, *, streamed: bool, rounds: int) -> float:
    """Return the median rows per second of the epochs after the first."""
    table, stopwatch = TableDataModule(shards, target=-1, val_fraction=0.01, device_batches=True), _Stopwatch()
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed",
        max_epochs=1 + rounds,
        limit_val_batches=0,
        callbacks=[stopwatch],
        **BARE_TRAINER,
    )
    with patch.object(device_tables, "room_on", (lambda _: 0) if streamed else device_tables.room_on):
        trainer.fit(KANClassifier(), table)
    return statistics.median(stopwatch.rates[1:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="rounds to take medians over (default: 5)")
    parser.add_argument("--cases", nargs="*", choices=_CASES, default=_USUAL_CASES, help="precision and batch size")
    parser.add_argument("--rows", type=positive, default=5_000_000, help="of the whole fits' table")
    parser.add_argument("--no-trainer", action="store_true", help="leave out the whole fits")
    parser.add_argument("--no-solvers", action="store_true", help="leave out the solvers")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA GPU.")
        return
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "lightning"))
    print(f"{torch.cuda.get_device_name()}; {libraries}. Medians of {options.rounds} interleaved round(s).")
    times = {}
    for case in options.cases:
        print(f"Measuring {case}...", file=sys.stderr)
        times[case] = time_steps(*_CASES[case], options.rounds)
    if times:
        print(f"\n| Milliseconds a step | {' | '.join(times)} |\n|---|{'--:|' * len(times)}")
        for name in times[options.cases[0]]:
            print(f"| {name} | " + " | ".join(f"{each[name] * 1e3:.3f}" for each in times.values()) + " |")
        print()
        print_table(row for case, seconds in times.items() for row in _ratios(case, seconds))
    if not options.no_trainer:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        print("\n| `KANClassifier()` through `Trainer` | Rows a second |\n|---|--:|")
        with tempfile.TemporaryDirectory() as folder:
            shards = write_shards(Path(folder), options.rows, "cuda")
            for way, streamed in (("From device memory", False), ("Streamed from shards", True)):
                rate = trainer_rate(shards, "cuda", streamed=streamed, rounds=options.rounds)
                print(f"| {way} | {rate:,.0f} |", flush=True)
    if not options.no_solvers:
        print()
        print_table(on_device.compare("cuda", options.rounds))


if __name__ == "__main__":
    main()
