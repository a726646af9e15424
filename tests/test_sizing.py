"""The sizing benchmark: its simulation against closed forms, and a shrunken run."""

import math

import pytest

from benchmarks.sizing.__main__ import main
from benchmarks.sizing.simulation import Job, saturation, simulate
from benchmarks.sizing.solver_tables import Interactions, checkpoint_bytes
from benchmarks.solvers import problems
from benchmarks.solvers.timing import fit, quietly
from lightning_kan.data import InteractionsDataModule
from lightning_kan.solvers import ALS

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("workers", [1, 4, 8, 16])
def test_exponential_times_give_the_machine_repairman_model(workers):
    # After a reply, what is left of an exponential step is a whole one, so a worker is away for that and the copying.
    job = Job(workers, sync_every=1, step=1.0, locked=0.2, copying=0.5, claims=False, spread=1.0)
    load = job.locked / (job.step + job.copying)
    idle = 1 / sum(math.perm(workers, waiting) * load**waiting for waiting in range(workers + 1))
    assert simulate(job, 10_000).exchanges == pytest.approx((1 - idle) / job.locked, rel=0.03)


@pytest.mark.parametrize("claims", [False, True])
def test_a_server_with_time_to_spare_delays_nobody(claims):
    job = Job(5, sync_every=4, step=1.0, locked=0.05, copying=0.1, wire=0.05, claims=claims)
    rates = simulate(job, 1000)
    assert (rates.interval, rates.pace(job), rates.served(job)) == pytest.approx((4, 1, 1), rel=0.01)


@pytest.mark.parametrize(
    "limit", [{"locked": 0.5}, {"locked": 0.1, "wire": 0.5}, {"locked": 0.1, "copying": 0.9, "cores": 2}]
)
def test_saturation_lengthens_the_interval_and_not_the_steps(limit):
    job = Job(40, sync_every=4, step=1.0, claims=False, **limit)
    rates = simulate(job, 1000)
    assert (rates.exchanges, rates.interval, rates.pace(job)) == pytest.approx((2, 20, 1), rel=0.03)


def test_workers_that_claim_their_batches_wait_behind_their_exchanges():
    # A chunk of eight batches has to wait for at least one exchange, and there are two of those a second.
    rates = simulate(Job(40, sync_every=4, step=1.0, locked=0.5), 1000)
    assert rates.steps <= 8 * rates.exchanges * 1.03
    assert rates.exchanges == pytest.approx(2, rel=0.03)


def test_the_saturating_count_is_where_the_lock_falls_a_tenth_behind():
    def job_of(workers):
        return Job(workers, sync_every=4, step=1.0, locked=0.1, claims=False)

    assert saturation(job_of, 1000) == pytest.approx(4 / 0.1 / 0.9, abs=1.5)
    assert saturation(job_of, 100, most=20) is None


def test_the_seed_fixes_the_result():
    job = Job(8, sync_every=4, step=1.0, locked=0.5)
    assert simulate(job, 100, seed=1) == simulate(job, 100, seed=1) != simulate(job, 100, seed=2)


def test_the_projected_checkpoint_is_the_size_of_a_real_state():
    pairs = problems.interactions(500, 100, 5000)
    with quietly():
        solver = fit(ALS(8), InteractionsDataModule(pairs), max_steps=1)
    size = Interactions(len(solver.user_factors), len(solver.item_factors), len(pairs))
    assert checkpoint_bytes(size, 8) == pytest.approx(sum(each.nbytes for each in solver.fitted.values()), rel=0.01)


def test_a_shrunken_run_prints_whole_tables_that_say_what_they_are(capsys):
    main(["--rounds", "1", "--shrink", "500", "--measured-ranks", "1", "--gpus", "4"])
    _, inputs, *tables = capsys.readouterr().out.strip().split("\n\n")
    assert "| `--gpus` | 4 | GPUs, with a worker each | given |" in inputs
    assert [table.split()[1].rstrip(":") for table in tables] == ["Measured"] * 3 + ["Projected"] * 7
    assert any(table.startswith("| Projected: 4 GPUs") for table in tables)
    for table in tables:
        assert len({line.count("|") for line in table.splitlines()}) == 1


@pytest.mark.parametrize("flags", [["--loader-rate", "0"], ["--gpu-rate-512", "nan"], ["--ranks", "1.5"]])
def test_an_impossible_input_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert repr(flags[1]) in capsys.readouterr().err
