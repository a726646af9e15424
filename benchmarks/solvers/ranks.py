"""Two one-thread ranks against one, and how much memory a large fit takes. The memory figures need Linux."""

import ctypes
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from lightning.pytorch import Callback, Trainer
from scipy.sparse import save_npz
from scipy.spatial.distance import cdist

from benchmarks.report import Row
from benchmarks.solvers import problems
from benchmarks.solvers.supervised import generated
from benchmarks.solvers.timing import Setting, fit, process_status, quietly
from lightning_kan import solvers
from lightning_kan.data import InteractionsDataModule, MatrixDataModule, ScanDataModule, SurvivalDataModule
from lightning_kan.matrix import Communicator
from lightning_kan.solvers.pet import phantom, ring_system

_STEPS = 8


class Meter(Callback):
    """The seconds of the steps after the first, and the most that any rank's resident memory grew until the last.

    `warm_up` is a tiny problem of the same types, so that loading the compiled code does not count as memory.
    """

    def __init__(self, warm_up: Any) -> None:
        self._warm_up, self._times = warm_up, list[float]()

    def setup(self, trainer: Trainer, solver: Any, stage: str) -> None:
        twin = type(solver)(**solver.hparams)
        with quietly():
            engine = twin.engine_class()(twin._open(self._warm_up), twin._spec.job(Communicator()))
            engine.start(None)
            engine.step()
            engine.step()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._before = process_status("VmRSS")

    def on_train_start(self, *_: Any) -> None:
        self.peak = process_status("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")

    def on_train_batch_end(self, *_: Any) -> None:
        self._times.append(time.perf_counter())

    def on_train_end(self, trainer: Trainer, solver: Any) -> None:
        self.seconds = (self._times[-1] - self._times[0]) / max(1, len(self._times) - 1)
        self.peak = max(self.peak, stepping := process_status("VmHWM"))
        growths = [self.peak - self._before, stepping - self._before]
        self.growth, self.growth_in_steps = solver.communicator.reduce_numbers(growths, "max")


def _saved(folder: Path, array: np.ndarray) -> Path:
    np.save(path := folder / f"{array.size}.npy", array)
    return path


def _nmf(folder: Path, scaled: Callable[..., list[int]]) -> tuple[str, Any, int]:
    x = problems.low_rank(*scaled(60_000, 4000), 20)
    return f"{len(x):,} x {x.shape[1]:,}, rank 20", MatrixDataModule(_saved(folder, x)), x.nbytes


def _mds(folder: Path, scaled: Callable[..., list[int]]) -> tuple[str, Any, int]:
    points = problems.clusters(*scaled(12_000))
    gaps = cdist(points, points).astype(np.float32)
    return f"{len(gaps):,} dissimilarities", MatrixDataModule(_saved(folder, gaps)), gaps.nbytes


def _pet(folder: Path, scaled: Callable[..., list[int]]) -> tuple[str, Any, int]:
    (size,) = scaled(320)
    system = ring_system(size, size * 5 // 2)
    save_npz(path := folder / f"{size}.npz", system, compressed=False)
    counts = np.random.default_rng(0).poisson(system @ phantom(size).ravel())
    return f"{size} x {size}", ScanDataModule(counts, system=path), 8 * system.nnz


def _cox(folder: Path, scaled: Callable[..., list[int]]) -> tuple[str, Any, int]:
    x = np.random.default_rng(0).integers(3, size=scaled(150_000, 5000), dtype=np.int8).T
    return f"{len(x):,} x {x.shape[1]:,} int8", SurvivalDataModule(_saved(folder, x), problems.outcomes(x)), x.nbytes


def _als(folder: Path, scaled: Callable[..., list[int]]) -> tuple[str, Any, int]:
    users, items, count = scaled(1_000_000, 10_000, 10_000_000)
    pq.write_table(problems.interactions(users, items, count), path := folder / f"{users}.parquet")
    return (
        f"{users:,} x {items:,}, {count:,} pairs, 128 factors",
        InteractionsDataModule(path),
        (users + items) * 128 * 4,
    )


def _table(rows: int, *, binary: bool) -> Callable[..., tuple[str, Any, int]]:
    return lambda folder, scaled: (f"{scaled(rows)[0]:,} x 28", generated(max(200, *scaled(rows)), binary=binary)(), 0)


PROBLEMS = {
    "nmf": (lambda: solvers.NMF(20), _nmf, _STEPS),
    "mds": (lambda: solvers.MDS(precomputed=True), _mds, _STEPS),
    "pet": (solvers.PET, _pet, _STEPS),
    "cox": (solvers.CoxLasso, _cox, _STEPS),
    "falkon": (lambda: solvers.Falkon(memory="400MB"), _table(400_000, binary=False), 4),
    "als": (lambda: solvers.ALS(128), _als, 3),
    "trees": (solvers.BoostedTrees, _table(2_000_000, binary=True), 20),
}


def _memory(what: str, taken: float, size: int, held: str) -> Row:
    return Row(what, f"{taken / 1e6:.0f} MB", f"{size / 1e6:.0f} MB, the {held}", taken / size, "of it")


def comparison(name: str) -> Callable[[Setting], Iterator[Row]]:
    def compare(setting: Setting) -> Iterator[Row]:
        make, problem, steps = PROBLEMS[name]
        meters: dict[int, list[Meter]] = {1: [], 2: []}
        with tempfile.TemporaryDirectory() as folder:
            (what, data, size), tiny = (
                problem(Path(folder), scaled) for scaled in (setting.scaled, Setting(None, 1, 1, 500).scaled)
            )
            torch.set_num_threads(1)
            for devices in [1, 2] * setting.rounds:
                meters[devices].append(Meter(tiny[1]))
                fit(make(), data, strategy="kan_ps", devices=devices, max_steps=steps, callbacks=meters[devices][-1:])
            if name == "als":  # What the interactions, the ids and the readers take, whatever the factors.
                fit(solvers.ALS(1), data, strategy="kan_ps", devices=2, max_steps=2, callbacks=[bare := Meter(tiny[1])])
            torch.set_num_threads(setting.threads)
        one, two = (statistics.median(meter.seconds for meter in meters[devices]) for devices in (1, 2))
        yield Row(
            f"{type(make()).__name__}, {what}: a step on two ranks",
            f"{two:.3g} s",
            f"{one:.3g} s, one",
            one / two,
            "x as fast",
        )
        growth = statistics.median(meter.growth for meter in meters[2])
        if name == "als":
            yield _memory("the larger rank's peak memory, with its interactions", growth, size, "factors")
            excess = statistics.median(meter.growth_in_steps for meter in meters[2]) - bare.growth_in_steps
            yield _memory("its peak in the steps, less that of a fit with one factor", excess, size, "factors")
        elif size:
            yield _memory("the larger rank's peak memory", growth, size, "data")

    return compare


def large(setting: Setting) -> Iterator[Row]:
    """Whole fits. That of MDS counts the whole process, and Falkon's what the fit adds to the encoded table."""
    points, meter = problems.clusters(*setting.scaled(50_000)), Meter(problems.clusters(10))
    solver = fit(solvers.MDS(tolerance=1e-4), points, callbacks=[meter])
    what = f"MDS, {len(points):,} points ({len(solver.history)} steps, {solver.last_effort.seconds:.0f} s): the peak"
    yield Row(what, f"{meter.peak / 1e6:.0f} MB", "", meter.peak / 1e9, "GB")
    (rows,) = setting.scaled(1_000_000)
    (data := generated(rows)()).bind(solver := solvers.Falkon(memory="1GB"))
    data.encoded_train_rows()
    fit(solver, data, callbacks=[meter := Meter(generated(200)())])
    what = (
        f"Falkon, {rows:,} x 28, memory=1GB ({len(solver.history)} steps, {solver.last_effort.seconds:.0f} s): its peak"
    )
    yield Row(what, f"{meter.growth / 1e6:.0f} MB", "", meter.growth / 1e9, "GB")


def centres(setting: Setting) -> Iterator[Row]:
    """What a fit with many centres adds to the larger rank, with no cache of the kernel. Float64 is the reference."""
    rows, count = setting.scaled(20_000, 10_000)
    data, runs = generated(max(rows, 200))(), {"one rank": (1, 32), "two ranks": (2, 32), "one, in float64": (1, 64)}
    for name, (devices, precision) in runs.items():
        dtype = torch.float32 if precision == 32 else torch.float64
        budget = (
            solvers.Falkon(count, memory="64GB").plan((max(rows, 200), 28), dtype=dtype, devices=devices).needs.least
        )
        options = {"strategy": "kan_ps", "devices": devices, "precision": precision, "max_steps": 10}
        solver = fit(
            solvers.Falkon(count, memory=budget + 10**7), data, callbacks=[meter := Meter(generated(200)())], **options
        )
        error = torch.cat([solver(x) - y for x, y in data.test_dataloader()]).square().mean().sqrt()
        what = f"Falkon, {count:,} centres, {name} (test RMSE {error:.4f}): its peak"
        yield Row(what, f"{meter.growth / 1e6:.0f} MB", "", meter.growth / count**2, "bytes for a pair of centres")
