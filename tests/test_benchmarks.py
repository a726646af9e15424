"""The benchmark runs and counts honestly. Nothing here asserts a time."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import benchmarks.speed
from benchmarks import aupr, gpu, loading, tables
from benchmarks.fits import Fit
from benchmarks.solvers import on_device
from benchmarks.solvers.__main__ import main as compare_solvers
from benchmarks.solvers.timing import Setting, race, resuming
from lightning_kan.data import convert


def test_the_quick_mode_prints_a_table_for_each_shape_and_thread_count(capsys):
    benchmarks.speed.main(["--quick"])
    printed = capsys.readouterr().out
    for measure in ("stock AdamW", "Inference", "memory, against", "`Trainer`", "products alone", "peak FMA"):
        assert printed.count(measure) == 4


def test_the_counted_arithmetic_is_what_plain_and_the_bare_products_do():
    problem = benchmarks.contenders.Problem.random([50, 20, 3], batch_size=16, batches=1)
    works = [benchmarks.contenders.matrix_products(problem, tile) for tile in (None, 64)]
    in_place = {torch.ops.aten.addmm_: lambda result, left, right, **_: 2 * left[0] * left[1] * right[1]}
    for work in (*works, benchmarks.contenders.training_step(problem, "plain", fused=False)):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            work()
        assert counter.get_total_flops() == problem.step_flops()


def test_memory_counts_the_peak_of_tensors_and_arrays():
    def work():
        for _ in range(3):
            torch.empty(3_000_000, dtype=torch.uint8)
            np.empty(2_000_000, np.uint8)

    assert benchmarks.memory.peak_extra_bytes(work) == pytest.approx(5_000_000, rel=0.01)


def test_a_step_takes_under_a_third_of_plains_memory():
    torch.set_num_threads(1)
    problem = benchmarks.contenders.Problem.random([768, 64, 1], batch_size=512, batches=1)
    peaks = []
    for backend in ("cpu", "plain"):
        step = benchmarks.contenders.training_step(problem, backend, fused=True)
        step()
        peaks.append(benchmarks.memory.peak_extra_bytes(step))
    assert 0 < peaks[0] < peaks[1] / 3


def test_a_race_ends_near_the_best_objective_and_names_a_peer_that_never_gets_there():
    def ours(max_steps):
        return SimpleNamespace(history=[1 + 0.5**step for step in range(1, max_steps + 1)])

    peers = {
        "slow": resuming(lambda steps, value: 1 + ((value or 2) - 1) * 0.7**steps),
        "stuck": resuming(lambda steps, value: 1.5),
    }
    slow, stuck = race(Setting(None, 1, 1, 1), "Toy", ours, peers, float, lambda solver: solver.history[-1], longest=30)
    assert "10 iterations" in slow.ours
    assert "20 iterations" in slow.peer
    assert (stuck.peer, stuck.ratio) == ("never: 50.00% above after 30 iterations", None)


def test_the_gpu_benchmarks_mlp_has_as_many_weights():
    network = benchmarks.contenders.Problem.random([768, 64, 1], 1, 1).model("plain")
    ours, theirs = (sum(weight.numel() for weight in each.parameters()) for each in (network, gpu.mlp_like(network)))
    assert theirs == pytest.approx(ours, rel=0.002)


def test_the_generated_table_has_two_percent_positives():
    x, y = tables.generated(5000)
    assert (x.shape, y.sum()) == ((5000, 24), 100)


def test_exact_aupr_takes_at_most_sixteen_extra_bytes_a_row():
    _, memory = aupr.compare(200_000, 0.5, "float64")
    assert 8 <= memory.ratio <= 16


@pytest.mark.timeout(120)
def test_a_fit_in_its_own_process_reports_its_summary():
    summary = Fit(tables.GENERATED, rows=3000, epochs=2, strategy="running").run()
    assert summary["rows_seen"] == 6000


@pytest.mark.timeout(120)
def test_the_shards_benchmark_fits_what_it_writes(tmp_path):
    loading.write_table(tmp_path / "t.parquet", 1000)
    convert(tmp_path / "t.parquet", tmp_path / "shards")
    loading._fit(tmp_path / "shards")
    assert json.loads((tmp_path / "shards.run/summary.json").read_text())["rows_seen"] == 850


def test_every_benchmark_is_in_the_makefile_and_the_manual():
    root = Path(benchmarks.__file__).parents[1]
    mains = [path for path in (root / "benchmarks").rglob("*.py") if "argparse.ArgumentParser(" in path.read_text()]
    names = {path.relative_to(root).parts[1].removesuffix(".py") for path in mains}
    assert len(names) > 5
    for text in ((root / "Makefile").read_text(), "".join(page.read_text() for page in root.glob("docs/*.md"))):
        assert set(re.findall(r"-m benchmarks\.(\w+)", text)) == names


def test_the_solvers_benchmarks_run_when_shrunk(capsys):
    compare_solvers(["--shrink", "50", "--rounds", "1", "--only", "mds", "pet", "falkon", "trees", "als", "ranks-nmf"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("MDS, 60 points", "Nystroem", "LightGBM", "implicit", "on two ranks"))
    assert len([*on_device.compare("cpu", 1, shrink=200)]) == 7
