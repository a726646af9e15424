"""The forward pass, and the backward pass that is fused with it.

A task before the tiles prepares the weights. A tile then goes through the first layer, and member by member through
the hidden layers, the loss and back. What is summed over all rows follows in later tasks.
"""

import torch
from torch import Tensor

from lightning_kan._native.products import copy
from lightning_kan._native.program import COUNT, Matrix
from lightning_kan.models.fused.derived import derive
from lightning_kan.models.fused.first import First
from lightning_kan.models.fused.hidden import Hidden
from lightning_kan.models.fused.levels import Levels
from lightning_kan.models.fused.losses import Loss
from lightning_kan.models.fused.tile import SLAB, TILE, Pass
from lightning_kan.models.plan import Kind
from lightning_kan.models.tabular import HiddenLayer, TabularKAN


class _Network:
    """Records everything up to the first layer's outputs, and leaves the tiles' task open."""

    def __init__(self, program: Pass, network: TabularKAN) -> None:
        program.task()
        self.first = First(program, network.first)
        self.levels = None if network.levels is None else Levels(program, network)
        dropout = network.dropout.p if network.dropout.training else 0.0
        layers = [layer for layer in network.layers if isinstance(layer, HiddenLayer)]
        self.layers = [Hidden(program, layer, dropout, network.members) for layer in layers]
        self.width = layers[0].input_dim
        program.wait()
        program.task(program.rows, TILE)
        columns = derive(program, network, program.given(network.features))
        self._units = self.first.forward(columns)
        if self.levels is not None:
            self.levels.forward(self._units, columns.codes)

    def outputs_of(self, member: int) -> Matrix:
        y = self._units.take(member * self.width, self.width)
        for layer in self.layers:
            y = layer.forward(y, member)
        return y


class Forward:
    def __init__(self, network: TabularKAN) -> None:
        self._program, self._start = Pass(backward=False), network.start
        self._shape = members, outputs = network.members, len(network.start)
        recorded, results = _Network(self._program, network), self._program.given(members * outputs)
        for member in range(members):
            copy(self._program, results.cut(member * outputs, outputs), recorded.outputs_of(member).cut(0, COUNT).T)

    def __call__(self, x: Tensor) -> Tensor:
        results = x.new_empty((len(x), *self._shape))
        self._program.run_on(len(x), None, x.data_ptr(), results.data_ptr())
        return results.add_(self._start)


class Backward:
    """Attributes:
    targets: The columns that the targets and their factors must have.
    weights: Those whose gradients it returns.
    """

    def __init__(self, network: TabularKAN, kind: Kind) -> None:
        self.kind, self._program = kind, (program := Pass(backward=True))
        self.targets = 1 if kind == "classes" else len(network.start)
        recorded = _Network(program, network)
        loss, width = Loss(program, kind, self.targets, network.members), recorded.width
        slopes, all_slopes = program.lasting_panel(network.members * width)
        for member in range(network.members):
            loss.to_slopes(below := recorded.outputs_of(member))
            for layer in reversed(recorded.layers):
                target = slopes.take(member * width, width) if layer is recorded.layers[0] else layer.slopes
                layer.backward(below, below := target, member)
        if recorded.levels is not None:
            recorded.levels.backward(slopes)
        program.wait()
        loss.sum_up()
        if recorded.levels is not None:
            recorded.levels.sum_up(all_slopes)
        for layer in recorded.layers:
            layer.sum_up()
        recorded.first.sum_up(all_slopes)
        self.weights = program.weights
        self._sizes = [1, *(weight.numel() for weight in self.weights)]

    def __call__(self, x: Tensor, targets: Tensor, factors: Tensor, shifts: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the loss, with `shifts` added to the last layer's outputs, and its gradients."""
        total = None
        for start in range(0, len(x), SLAB):
            found = x.new_empty(self._program.gradient_size)
            addresses = [part.data_ptr() + 4 * start * part.shape[1] for part in (x, targets, factors)]
            self._program.run_on(min(SLAB, len(x) - start), found, *addresses, shifts.data_ptr())
            total = found if total is None else total.add_(found)
        assert total is not None
        loss, *gradients = torch.split_with_sizes(total, self._sizes)
        return loss[0].clone(), [each.view_as(weight) for each, weight in zip(gradients, self.weights, strict=True)]
