"""The things that are timed. Each is a function of no arguments that does one batch's work."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_kan.kan import FastKAN

Work = Callable[[], object]

GRIDS = 8
_POSITIVE_SHARE = 0.1


@dataclass(frozen=True)
class Problem:
    """A network's widths, and random rows to train it on: ``x`` (n, widths[0]) and ``y`` (n, widths[-1])."""

    widths: tuple[int, ...]
    batch_size: int
    x: Tensor
    y: Tensor

    @classmethod
    def random(cls, widths: Sequence[int], batch_size: int, batches: int) -> "Problem":
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(batch_size * batches, widths[0], generator=generator)
        y = torch.rand(len(x), widths[-1], generator=generator) < _POSITIVE_SHARE
        return cls(tuple(widths), batch_size, x, y.float())

    def model(self, backend: str) -> FastKAN:
        """Return the network, with the same weights for every backend."""
        torch.manual_seed(0)
        return FastKAN(self.widths, num_grids=GRIDS, backend=backend)

    def products(self) -> list[tuple[int, int, int]]:
        """Return each layer's outputs, its columns of basis and SiLU, and how many of those need a gradient."""
        # The first layer's SiLU leads only to the data; its Gaussians lead to the LayerNorm's weights.
        return [
            (outputs, inputs * (GRIDS + 1), inputs * (GRIDS + 1 if index else GRIDS))
            for index, (inputs, outputs) in enumerate(itertools.pairwise(self.widths))
        ]

    def step_flops(self) -> int:
        """Return the floating-point operations in the matrix products of one training step."""
        return sum(2 * self.batch_size * outputs * (2 * columns + back) for outputs, columns, back in self.products())


def training_step(problem: Problem, backend: str, *, fused: bool, compiled: bool = False) -> Work:
    """Forward, loss, backward and AdamW, on the next batch."""
    model = problem.model(backend)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=fused or None)
    batches = itertools.cycle(
        zip(problem.x.split(problem.batch_size), problem.y.split(problem.batch_size), strict=True)
    )

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(x), y)

    forward = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

    def step() -> None:
        forward(*next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def inference(problem: Problem, backend: str) -> Work:
    """The forward pass alone, on the next batch."""
    model = problem.model(backend).eval()
    batches = itertools.cycle(problem.x.split(problem.batch_size))

    @torch.inference_mode()
    def predict() -> Tensor:
        return model(next(batches))

    return predict


def matrix_products(problem: Problem, tile: int | None) -> Work:
    """A step's three products for each layer, in torch's BLAS, into ready buffers, with no basis to compute.

    With ``tile``, they go that many columns at a time through one small basis, which therefore stays in cache.
    """
    rows = problem.batch_size
    products: list[tuple[Tensor, Tensor, Tensor, int]] = []
    for outputs, columns, back in problem.products():
        width = min(tile or columns, columns)
        basis, basis_grad = torch.rand(rows * width), torch.zeros(rows * width)
        y, y_grad = torch.zeros(rows, outputs), torch.randn(rows, outputs)
        for start in range(0, columns, width):
            size = min(width, columns - start)
            weight, block = torch.randn(outputs, size), basis[: rows * size].view(rows, size)
            products.append((y, block, weight.T, int(start > 0)))
            products.append((torch.zeros_like(weight), y_grad.T, block, 0))
            if (needed := min(size, back - start)) > 0:
                products.append((basis_grad[: rows * needed].view(rows, needed), y_grad, weight[:, :needed], 0))

    def multiply() -> None:
        for result, left, right, keep in products:
            result.addmm_(left, right, beta=keep)

    return multiply
