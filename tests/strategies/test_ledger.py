from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_kan._distributed.batches.ledger import Ledger, Undone

EVENTS = st.lists(st.tuples(st.sampled_from(["claim", "claim", "confirm", "lose", "resume"]), st.integers(0, 3)))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(1, 40), st.integers(1, 4), EVENTS)
def test_every_batch_is_confirmed_once_whatever_happens(batches, epochs, events):
    ledger, done = Ledger(batches, epochs, 4, Undone(0, [])), Counter()
    held, confirmed, lost = {rank: [] for rank in range(4)}, Counter(), set()

    def confirm(rank, count):
        done.update(held[rank][:count])
        confirmed[rank] += len(held[rank][:count])
        held[rank] = held[rank][count:]
        ledger.confirm(rank, confirmed[rank])

    for event, rank in events:
        if event == "resume":
            ledger = Ledger(batches, epochs, rank + 1, ledger.undone())
            held, confirmed, lost = {rank: [] for rank in range(4)}, Counter(), set()
        elif event == "claim" and rank not in lost:
            held[rank] += ledger.claim(rank)
        elif event == "confirm":
            confirm(rank, 2)
        elif event == "lose" and rank != 0:
            ledger.release(rank)
            held[rank] = []
            lost.add(rank)
    for rank in range(1, 4):
        ledger.release(rank)
    while chunk := ledger.claim(0):
        held[0] += chunk
    confirm(0, len(held[0]))
    assert done == Counter(range(batches * epochs))
    assert ledger.undone() == (batches * epochs, [])


def test_a_fast_worker_takes_all_but_rank_zeros_one_batch_an_epoch():
    ledger = Ledger(100, 3, 2, Undone(0, []))
    chunks = list(iter(lambda: ledger.claim(1), []))
    assert (len(chunks[0]), len(chunks[-1])) == (8, 1)
    assert [position for chunk in iter(lambda: ledger.claim(0), []) for position in chunk] == [0, 100, 200]


def test_once_rank_zero_has_stopped_its_batches_go_to_the_others():
    ledger = Ledger(1, None, 2, Undone(0, []))
    assert ledger.claim(1) == []
    assert ledger.claim(0) == [0]
    ledger.release(0)
    assert [ledger.claim(1), ledger.claim(1)] == [[0], [1]]
