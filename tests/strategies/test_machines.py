"""Jobs whose processes are started apart, as on a cluster. All are on this machine, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from lightning_kan._distributed.launch.placement import Placement, place
from lightning_kan._distributed.launch.rendezvous import _listener, accept_workers
from lightning_kan._distributed.transport import Link
from tests import toys

pytestmark = pytest.mark.timeout(240)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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


def test_two_machines_that_each_start_their_own_workers(tmp_path, start_job):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [meeting | {"NODE_RANK": str(node)} for node in range(2)]
    assert_one_job(tmp_path, [start_job(variables=node, devices=2, num_nodes=2, max_epochs=2) for node in nodes], 4)


def test_slurm_tasks_exit_when_rank_zero_is_killed(tmp_path, start_job):
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "kan", "SLURM_NODEID": "0"}
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (start_job(variables=slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01")
    toys.wait_for(lambda: len(toys.Diary(tmp_path).read("rows", 1)) > 20, "training")
    assert [link.status for link in first.net_connections("inet")] == ["ESTABLISHED"]
    first.kill()
    assert second.wait(toys.PATIENCE) == 1
    assert "worker 1 lost its connection to the server" in (tmp_path / "job1.log").read_text()


def test_a_caller_without_the_jobs_token_is_hung_up_on():
    placement = Placement(2, 2, starts_local_workers=False, rendezvous=("127.0.0.1", free_port()))
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(accept_workers, placement, [1], 60.0)
        store = torch.distributed.TCPStore(*placement.rendezvous)
        toys.wait_for(store.list_keys, "rank 0 to announce itself")
        port, token = store.get(store.list_keys()[0]).split()
        with socket.create_connection(("127.0.0.1", int(port))) as stranger:
            stranger.sendall(b"x" * 32 + (1).to_bytes(4))
            assert stranger.recv(1) == b""
        with socket.create_connection(("127.0.0.1", int(port))) as worker:
            worker.sendall(token + (1).to_bytes(4) + b"!")
            with accepting.result()[1] as accepted:
                assert accepted.recv(1) == b"!"


def test_rank_zero_known_by_a_name_takes_ipv4_peers_however_the_name_resolves():
    with (
        _listener(Placement(2, 1, rendezvous=("ip6-localhost", 0)), 0) as listener,
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 10),
        listener.accept()[0] as accepted,
    ):
        assert Link(accepted).host == "127.0.0.1"


def test_a_launch_that_does_not_match_the_trainer_is_refused(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(ValueError, match="set MASTER_ADDR, MASTER_PORT and NODE_RANK"):
        place(LightningEnvironment(), local_workers=4, machines=2)
    for name, value in {"NTASKS": "3", "NTASKS_PER_NODE": "3", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(ValueError, match="started 3 processes, but the Trainer has 2 machines of 4"):
        place(SLURMEnvironment(), local_workers=4, machines=2)
    assert place(SLURMEnvironment(), local_workers=4, machines=3).children == range(1, 4)
