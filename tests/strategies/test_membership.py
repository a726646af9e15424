"""The one rule by which the server and a solver's ranks give a rank up, on a clock that the test moves."""

import contextlib
import types

import pytest

from lightning_kan._distributed import membership
from lightning_kan._distributed.membership import Membership, WorkerError
from lightning_kan._distributed.synchronous import Heartbeat
from tests.strategies.links import local_pair

pytestmark = pytest.mark.timeout(30)


@pytest.fixture
def members(monkeypatch):
    """Ranks 0 to 2 with a timeout of 10 s. Each wait takes as long as was asked, plus the next of `members.pauses`."""
    monkeypatch.setattr(membership, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    clock, lost = [0.0], {}

    def give_up(rank, reason):
        lost[rank] = clock[0]
        members.remove(rank)

    def wait(seconds):
        clock[0] += seconds + (members.pauses.pop(0) if members.pauses else 0)

    members = Membership(range(3), 0, 10, give_up)
    members.clock, members.lost, members.pauses, members.changed.wait = clock, lost, [], wait
    with members.changed:
        yield members


def test_a_rank_that_has_spoken_has_the_timeout_and_any_other_the_time_to_start(members):
    members.hear(1)
    members.wait_for(0, lambda: members.present == {0})
    assert members.lost == pytest.approx({1: 10, 2: membership.START_UP_SECONDS}, abs=0.3)


@pytest.mark.parametrize(("is_starting", "named"), [(False, "2"), (True, "1, 2")])
def test_the_ranks_that_hold_up_the_start_are_named_each_minute(members, caplog, is_starting, named):
    members.is_starting, members.timeout = is_starting, 1000
    members.hear(1)
    members.wait_for(0, lambda: members.clock[0] > 130)
    assert [message.partition(".")[0] for message in caplog.messages] == [
        f"Still waiting for rank {named} to start"
    ] * 2


def test_a_solvers_rank_outwaits_a_paused_rank_zero_but_not_a_dead_one():
    own, rank_zero = local_pair()
    with contextlib.closing(Heartbeat({0: own}, rank=1, timeout=0.02)) as heartbeat:
        rank_zero.send({"ask": "alive"})
        for _ in range(40):  # Four signs of life to a timeout.
            rank_zero.receive()
        heartbeat.check()
        rank_zero.close()
        with pytest.raises(WorkerError, match="rank 0 died"):
            heartbeat.hear("leave")


def test_silence_counts_only_once_somebody_waits(members):
    members.hear(1)
    members.clock[0] = 500
    assert not members.lost
    members.wait_for(0, lambda: 1 not in members.present)
    assert members.lost == {1: 500}


def test_a_pause_of_this_process_is_not_held_against_the_others(members):
    members.hear(1)
    members.pauses.append(100)
    members.wait_for(0, lambda: 1 not in members.present)
    assert members.lost == pytest.approx({1: 110}, abs=0.3)


def test_the_first_failure_ends_every_wait(members):
    members.end("first")
    members.end("second")
    with pytest.raises(ConnectionError):
        members.wait_for(0, lambda: False)
    with pytest.raises(WorkerError, match="first"):
        members.raise_if_failed()
