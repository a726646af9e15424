"""The solvers' contract on GPUs: on one, on two ranks that share one, and over NCCL where there are two."""

from importlib.util import find_spec

import pytest
import torch

from lightning_kan.matrix import Communicator, DistMatrix
from lightning_kan.matrix.planner import find_budget
from tests.solvers import contract
from tests.solvers.cases import CASES, assert_same, fit

pytest.importorskip("psutil")
pytestmark = pytest.mark.timeout(600)
NAMES = [name for name in CASES if name != "BoostedTrees" or find_spec("lightgbm")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("strategy", ["auto", "kan_ps"])
def test_one_gpu_agrees_with_the_cpu_and_resumes_there(gpu, name, strategy, tmp_path):
    case = CASES[name]
    solver = fit(case.solver(), case.data(), accelerator="cuda", strategy=strategy, max_steps=3)
    solver.trainer.save_checkpoint(tmp_path / "three.ckpt")
    resumed = fit(case.solver(), case.data(), tmp_path / "three.ckpt", max_steps=6)
    assert_same(case, resumed, fit(case.solver(), case.data(), max_steps=6))


def test_falkon_is_the_same_where_tf32_is_allowed(gpu):
    case = CASES["Falkon"]
    exact = fit(case.solver(), case.data(), accelerator="cuda", max_steps=6)
    torch.set_float32_matmul_precision("high")
    assert_same(case, fit(case.solver(), case.data(), accelerator="cuda", max_steps=6), exact)


@pytest.fixture(scope="module", params=["gloo on one GPU", "NCCL on two"])
def job(request, tmp_path_factory):
    needed, folder = 1 + ("NCCL" in request.param), tmp_path_factory.mktemp("job")
    if torch.cuda.device_count() < needed:
        pytest.skip("there is no CUDA GPU" if needed == 1 else "NCCL needs two GPUs")
    places = {"devices": 2} if needed == 2 else {"num_nodes": 2}
    return folder, contract.run_job(folder, 2, NAMES, accelerator="cuda", last="SIGKILL", **places)


@pytest.mark.parametrize("name", NAMES)
def test_across_processes(job, name):
    contract.check(*job, name)


def test_a_killed_rank_ends_the_other(job):
    assert job[1][0]["last"].startswith("WorkerError: rank 1 died")


def test_a_matrix_on_a_gpu(gpu):
    matrix = DistMatrix.random((50, 7), "columns", seed=0, communicator=Communicator(device=gpu))
    whole = matrix.gather()
    torch.testing.assert_close(matrix @ matrix.T, whole @ whole.T)


def test_the_budget_counts_what_is_held_but_not_the_allocators_cache(gpu):
    def budget():
        return find_budget(Communicator(device=gpu), gpu, None, 1.0)

    before, held = budget(), torch.empty(1 << 30, dtype=torch.uint8, device=gpu)
    assert before - budget() == pytest.approx(1 << 30, rel=0.3)
    del held
    assert before - budget() < 0.3 * (1 << 30)
