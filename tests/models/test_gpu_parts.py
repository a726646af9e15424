"""What can be checked of the GPU path with no GPU. The rest is in `tests/gpu`."""

import torch

from lightning_kan import FastKAN
from lightning_kan.models.gpu import GraphedLoss


def test_gradients_made_ahead_accumulate_and_scale_as_ordinary_ones():
    network, batches = FastKAN([4, 3, 1]), torch.randn(3, 8, 4)

    def loss(outputs, y):
        return (outputs[:, 0] - y).square().mean()

    ahead = GraphedLoss(network, loss, torch.amp.GradScaler("cpu", init_scale=1024.0))
    for frozen in (False, True):
        network.layers[0].base_linear.requires_grad_(not frozen)
        found = []
        for step in (ahead, lambda x, y: loss(network(x), y)):
            network.zero_grad()
            for x in batches:
                (0.3 * step(x, x[:, 0])).backward()
            found.append([weight.grad for weight in network.parameters()])
        torch.testing.assert_close(*found)
