import random
import threading

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from lightning_kan._distributed.batches.order import drawing
from lightning_kan.callbacks.scoring import Scorer, steady_loader
from tests import toys

pytestmark = pytest.mark.timeout(120)


class Shuffling:
    def __iter__(self):
        return iter(sorted(range(300), key=lambda _: random.random() + torch.rand(1).item()))


class Augmented:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(4) + random.random(), index % 2


@pytest.mark.parametrize("sampler", [BatchSampler(RandomSampler(range(300)), 4, False), Shuffling()])
def test_background_scoring_that_draws_random_numbers_does_not_change_an_epochs_order(sampler):
    def order(epoch):
        with drawing(sampler, epoch, 7):
            return list(sampler)

    def score():
        while not done.is_set():
            scorer.rows(steady_loader(DataLoader(Augmented(), 8)))

    (trainer := toys.trainer()).strategy.connect(toys.Logistic())
    scorer, expected, done = Scorer(trainer), order(0), threading.Event()
    (thread := threading.Thread(target=score)).start()
    try:
        assert all(order(0) == expected for _ in range(100))
    finally:
        done.set()
        thread.join()
    assert order(1) != expected
