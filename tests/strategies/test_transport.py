import contextlib
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from lightning_kan._core.internals import gloo_group
from lightning_kan._core.secret import VARIABLE
from lightning_kan._distributed.transport import rendezvous
from lightning_kan._distributed.transport.link import SilenceError
from lightning_kan._distributed.transport.remote import GlooLink
from lightning_kan.matrix import Communicator, RankLostError
from lightning_kan.strategies import WorkerError, join
from tests import toys
from tests.ranks import free_port
from tests.strategies.links import local_pair, open_door, remote_pair

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("_nothing_is_left_behind")]


@pytest.fixture(params=["local", "gloo", "signed"])
def links(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, "made up" if request.param == "signed" else "")
    pair = local_pair() if request.param == "local" else remote_pair()
    yield pair
    for link in pair:
        link.close()


def groups_of_two():
    store, limit = torch.distributed.HashStore(), timedelta(seconds=30)
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(lambda rank: gloo_group(store, rank, 2, "127.0.0.1", limit), range(2))]


def test_small_large_and_empty_blocks_arrive_whole(links):
    for size in (3, 3_000_000, 5):
        values = np.random.default_rng(size).random(size)
        for sender, receiver in (links, links[::-1]):
            sender.send({"a": [1, "é\n"]}, [values[:1], np.empty(0), values])
            header, blocks = receiver.receive()
            assert header == {"a": [1, "é\n"]}
            assert [block.tobytes() for block in blocks] == [values[:1].tobytes(), b"", values.tobytes()]


@pytest.mark.parametrize("closed", [0, 1])
def test_hanging_up_either_end_wakes_a_waiting_thread(links, closed):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(links[0].receive)
        links[closed].hang_up()
        with pytest.raises(ConnectionError):
            waiting.result()


def test_the_last_message_outlives_its_senders_end(links):
    links[0].send({"ask": "fail"})
    links[0].close()
    assert links[1].receive().header == {"ask": "fail"}


def test_a_link_outlasts_an_idle_peer_but_not_a_silent_one():
    idle, (own, silent) = remote_pair(timeout=1.0), groups_of_two()
    for link in idle:
        link.promise_beats()
    with contextlib.closing(GlooLink(own, "127.0.0.1", None, 2.5)) as link:
        silent.send([torch.tensor([-1]).view(torch.uint8)], 0, 0).wait()  # The promise to beat, and no more.
        with pytest.raises(SilenceError, match=r"2\.5 seconds"):
            link.receive()
    idle[0].send({"still": "here"})
    assert idle[1].receive().header == {"still": "here"}
    for link in idle:
        link.close()


@pytest.mark.parametrize(("jobs", "callers"), [("made up", "a guess"), ("made up", None), (None, "made up")])
def test_a_caller_whose_secret_differs_is_told_so_and_never_linked(monkeypatch, caplog, jobs, callers):
    class Environment(dict):
        """The doorkeeper's thread stands for another machine."""

        def get(self, name, default=None):
            is_job = threading.current_thread().name == "kan_ps-door"
            return (jobs if is_job else callers) if name == VARIABLE else default

    with open_door() as (meeting, admitted):
        monkeypatch.setattr(
            "lightning_kan._core.secret.os", type("os", (), {"environ": Environment(), "fsencode": str.encode})
        )
        with pytest.raises(WorkerError, match=f"differ in {VARIABLE}"):
            rendezvous.call(meeting, 1, 30)
    assert admitted.empty()
    assert "A caller was turned away" in caplog.text


@pytest.mark.parametrize("junk", ["?", "[]", "[1, 2, 3, 4]", '["", "127.0.0.1", 1000000, ""]'])
def test_junk_in_the_store_keeps_nobody_else_out(junk):
    with open_door() as (meeting, admitted):
        meeting.connect(30).set(f"{meeting.prefix}/0/call", junk)
        for link in (*rendezvous.call(meeting, 1, 30), *admitted.get()):
            link.close()
        assert admitted.empty()


def test_a_message_under_another_key_ends_the_link_unread():
    ours, theirs = (GlooLink(*each, 30) for each in zip(groups_of_two(), ["127.0.0.1"] * 2, [b"a", b"b"], strict=True))
    with contextlib.closing(ours), contextlib.closing(theirs):
        with contextlib.suppress(ConnectionError):
            theirs.send({"ask": "gather"}, [np.frombuffer(pickle.dumps(1), np.uint8)])
        with pytest.raises(ConnectionError, match="not signed"):
            ours.receive()


@pytest.mark.parametrize("key", [b"a guess", None])
def test_a_solver_unpickles_nothing_from_a_rank_without_the_secret(tmp_path, key):
    class Marking:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    ours, theirs = (
        Communicator({"cpu": group}, key=own) for group, own in zip(groups_of_two(), (b"key", key), strict=True)
    )
    with ThreadPoolExecutor(1) as pool:
        # The stranger's own process would unpickle its own message, so only its side of the transfer is made here.
        data = torch.frombuffer(bytearray(pickle.dumps(Marking()) + bytes(32 if key else 0)), dtype=torch.uint8)
        pool.submit(theirs.all_gather, data)
        with pytest.raises(RankLostError, match=f"rank 1 does not know the job's {VARIABLE}"):
            ours.gather_objects("hello")
    assert not (tmp_path / "unpickled").exists()


def test_a_machine_known_by_a_name_takes_ipv4_peers_however_the_name_resolves():
    with rendezvous.listener("ip6-localhost", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 10).close()
        with listener.accept()[0] as accepted:
            assert accepted.getsockname()[0].endswith("127.0.0.1")


def test_joining_says_what_is_wrong_with_an_address():
    with pytest.raises(WorkerError, match=r"no fit answered at 127\.0\.0\.1:\d+ within 0\.2 seconds .*refused"):
        join(f"127.0.0.1:{free_port()}", wait=0.2)
    for address in ("127.0.0.1", "tcp://127.0.0.1:1", "127.0.0.1:99999", ":80"):
        with pytest.raises(SystemExit, match="1"):
            toys.program(f"join {address}")
    assert rendezvous.split_address("[::1]:80") == ("::1", 80)
