"""Jobs whose processes are started apart, as on a cluster. All are on this machine, on loopback."""

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from lightning_kan._distributed.launch.placement import place
from tests import toys
from tests.ranks import free_port

pytestmark = pytest.mark.timeout(240)


def assert_one_job(folder, jobs, workers):
    assert [job.wait(200) for job in jobs] == [0] * len(jobs)
    model = toys.Noting(folder)
    assert model.diary.values("world") == [workers] * workers
    assert {note["rank"] for note in model.diary.read("rows")} == set(range(workers))
    assert [model.rows_of_epoch(epoch) for epoch in range(2)] == [list(range(400))] * 2
    assert model.diary.values("final") == [toys.loaded(model, folder / "run/last.ckpt").weights()] * workers


def test_two_torchrun_launchers(tmp_path, start_job):
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [["-m", "torch.distributed.run", *meeting, f"--node-rank={node}"] for node in range(2)]
    assert_one_job(tmp_path, [start_job(launcher, devices=1, num_nodes=2, max_epochs=2) for launcher in launchers], 2)
    assert ["This job trusts" in (tmp_path / f"job{node}.log").read_text() for node in range(2)] == [True, False]


def test_two_machines_that_each_start_their_own_workers(tmp_path, start_job):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [meeting | {"NODE_RANK": str(node), "LIGHTNING_KAN_SECRET": "made up"} for node in range(2)]
    assert_one_job(tmp_path, [start_job(variables=node, devices=2, num_nodes=2, max_epochs=2) for node in nodes], 4)
    assert "This job trusts" not in (tmp_path / "job0.log").read_text()


def test_slurm_tasks_exit_when_rank_zero_is_killed(tmp_path, start_job):
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "kan", "SLURM_NODEID": "0"}
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (start_job(variables=slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01")
    toys.wait_for(lambda: len(toys.Diary(tmp_path).read("rows", 1)) > 20, "training")
    processes = [first, second, *first.children(recursive=True)]
    hosts = {link.laddr.ip.removeprefix("::ffff:") for each in processes for link in each.net_connections("inet")}
    assert hosts == {"127.0.0.1"}
    first.kill()
    assert second.wait(toys.PATIENCE) == 1
    assert "worker 1 lost its connection to the server" in (tmp_path / "job1.log").read_text()


def test_a_launch_that_does_not_match_the_trainer_is_refused(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(ValueError, match="set MASTER_ADDR, MASTER_PORT and NODE_RANK"):
        place(LightningEnvironment(), local_workers=4, machines=2)
    for name, value in {"NTASKS": "3", "NTASKS_PER_NODE": "3", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(ValueError, match="started 3 processes, but the Trainer has 2 machines of 4"):
        place(SLURMEnvironment(), local_workers=4, machines=2)
    assert place(SLURMEnvironment(), local_workers=4, machines=3).children == range(1, 4)
