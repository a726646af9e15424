import csv

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_kan._core.scaling import JobReport, WorkerReport, verdict
from lightning_kan.callbacks import ScalingReport
from tests import toys


def worker(rank=0, rows=100, **seconds):
    return WorkerReport(rank, rows=rows, seconds={"total": 10, "step": 9, "data": 0, "evaluation": 0} | seconds)


@pytest.mark.parametrize(
    ("workers", "cores", "expected"),
    [
        ([worker(), worker(1)], 2, "compute-bound: 90%"),
        ([worker()] * 10, 2, "more workers than cores: use 2"),
        ([worker()] * 10, None, "compute-bound"),
        ([worker(step=3, data=6)], 2, "data-bound: 60%"),
        ([worker(exchange=4)], 2, "exchange-bound: 40%"),
        ([worker(step=5, evaluation=5)], 2, "evaluation-bound: 50%"),
        ([worker(step=2)], 2, "overhead-bound: 80%"),
        ([worker(), worker(1, rows=25)], 2, "uneven: worker 1 runs at 25%"),
        ([WorkerReport(0)], 2, "no steps"),
    ],
)
def test_the_verdict_names_what_holds_the_job_back(workers, cores, expected):
    assert verdict(JobReport(workers, 10), len(workers), cores).startswith(expected)


def test_each_second_is_put_down_to_what_took_it(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    class Slow(toys.Logistic):
        def training_step(self, batch, batch_idx):
            clock[0] += 1
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            clock[0] += 20

    def load(batch):
        clock[0] += 3
        return toys.rows(32)

    scaling = ScalingReport()
    toys.trainer(max_epochs=2, callbacks=[scaling]).fit(Slow(), toys.loader(collate_fn=load), toys.loader(32))
    # From the first step to the last there are 16 steps, 15 fetches and one validation.
    assert scaling.report.workers[0].seconds == {"total": 81, "step": 16, "data": 45, "evaluation": 20}
    assert scaling.verdict.startswith("data-bound: 56%")


@pytest.mark.timeout(240)
def test_every_workers_figures_reach_the_logger(tmp_path):
    logger, scaling = CSVLogger(tmp_path), ScalingReport()
    trainer = toys.trainer(strategy="kan_ps", devices=2, max_epochs=20, logger=logger, callbacks=[scaling])
    trainer.fit(toys.Logistic(), toys.loader())
    with open(f"{logger.log_dir}/metrics.csv") as file:
        row = {name: float(value) for name, value in list(csv.DictReader(file))[-1].items()}
    assert sum(worker.rows for worker in scaling.report.workers) == 20 * 256
    for rank in range(2):
        shares = [row[f"worker{rank}/{name}"] for name in ("compute", "data", "exchange", "evaluation", "other")]
        assert sum(shares) == pytest.approx(1)
        assert min(shares[:3]) > 0
        assert row[f"worker{rank}/rows_per_second"] > 0
    assert row["worker0/staleness"] + row["worker1/staleness"] > 0


@pytest.mark.parametrize(("seconds", "advice"), [(1, "too short for more devices"), (60, "more devices should help")])
def test_more_devices_are_advised_only_for_a_fit_that_outlasts_their_start(seconds, advice):
    assert verdict(JobReport([worker()], seconds), 1, 2).endswith(advice)
