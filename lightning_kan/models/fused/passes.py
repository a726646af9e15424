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
    """The forward pass, the loss and the backward pass.

    Attributes:
        targets: The columns that the targets and their factors must have.
        loss, gradients: The results of the latest call, the latter for each of `weights`.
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
        self._found = torch.empty(program.gradient_size, dtype=torch.float32, device="cpu")
        total, *gradients = self._found.split([1, *(weight.numel() for weight in self.weights)])
        self.loss = total[0]
        self.gradients = [each.view_as(weight) for each, weight in zip(gradients, self.weights, strict=True)]

    def __call__(self, *parts: Tensor, shifts: Tensor) -> None:
        """Take x, the targets and their factors. The loss has `shifts` added to the last layer's outputs."""
        for start in range(0, rows := parts[0].shape[0], SLAB):
            found = torch.empty_like(self._found) if start else self._found
            addresses = [part.data_ptr() + 4 * start * part.shape[1] for part in parts]
            self._program.run_on(min(SLAB, rows - start), found, *addresses, shifts.data_ptr())
            if start:
                self._found += found
