"""The losses of `objectives.py` on a tile. Each replaces one member's outputs with their gradient."""

from collections.abc import Callable

from lightning_kan._native.functions import at_least, decay, fma, log1p
from lightning_kan._native.language import Float, Floats, Int, Kernel, Value, Variable, constant, runs, span, where
from lightning_kan._native.products import dots
from lightning_kan._native.program import COUNT, PADDED_COUNT, Matrix
from lightning_kan._native.target import LANES
from lightning_kan.models.fused.tile import TILE, Pass
from lightning_kan.models.plan import Kind


class Loss:
    """Takes three more inputs: the addresses of `Objective.cells`, and of what is added to the outputs."""

    def __init__(self, program: Pass, kind: Kind, targets: int, members: int) -> None:
        self._program, self._kernel = program, _KERNELS[kind]
        self._targets, self._factors = program.panel(targets), program.panel(targets)
        program.read(self._targets, program.given(targets))
        program.read(self._factors, program.given(targets))
        self._shifts = program.input()
        self._losses, self._all_losses = program.lasting_panel(1)
        program.add(_begin, self._losses, self._factors, targets, COUNT, 1 / members)

    def to_slopes(self, y: Matrix) -> None:
        self._program.add(
            self._kernel, y, y.rows, PADDED_COUNT, self._shifts, self._targets, self._factors, self._losses
        )

    def sum_up(self) -> None:
        program = self._program
        program.task()
        program.add(dots, program.gradient(None), self._all_losses, 0, program.ones, 1, program.rows, 1.0, 0)


@Kernel
def _begin(losses: Floats, factors: Floats, targets: Int, count: Int, share: Float) -> None:
    for at in runs(count):
        losses[at] = 0.0
        for k in span(targets):
            (factors + k * TILE)[at] = where(at.places < count, (factors + k * TILE)[at] * share, 0.0)


def _cell_by_cell(error_and_slope: Callable[[Value, Value], tuple[Value, Value]]) -> Kernel:
    def loss(
        y: Floats, outputs: Int, count: Int, shifts: Floats, targets: Floats, factors: Floats, losses: Floats
    ) -> None:
        for k in span(outputs):
            for at in runs(count):
                error, slope = error_and_slope((y + k * TILE)[at] + shifts[k], (targets + k * TILE)[at])
                losses[at] = fma(error, factor := (factors + k * TILE)[at], losses[at])
                (y + k * TILE)[at] = slope * factor

    loss.__name__ = error_and_slope.__name__
    return Kernel(loss)


@_cell_by_cell
def _labels(logit: Value, label: Value) -> tuple[Value, Value]:
    tail = decay(abs(logit))
    return at_least(logit, 0.0) - logit * label + log1p(tail), where(logit < 0.0, tail, 1.0) / (1.0 + tail) - label


@_cell_by_cell
def _numbers(output: Value, target: Value) -> tuple[Value, Value]:
    return (gap := output - target) * gap, gap * 2.0


@Kernel
def _classes(
    y: Floats, outputs: Int, count: Int, shifts: Floats, targets: Floats, factors: Floats, losses: Floats
) -> None:
    for at in runs(count):
        highest, total, chosen = Variable(y[at] + shifts[0]), *(Variable(constant(0.0, lanes=LANES)) for _ in range(2))
        for k in span(outputs):
            (y + k * TILE)[at] = logit = (y + k * TILE)[at] + shifts[k]
            highest.value, chosen.value = (
                at_least(highest.value, logit),
                where(targets[at].equals(k), logit, chosen.value),
            )
        for k in span(outputs):
            (y + k * TILE)[at] = odds = decay(highest.value - (y + k * TILE)[at])
            total.value += odds
        losses[at] = fma(log1p(total.value - 1.0) + (highest.value - chosen.value), factors[at], losses[at])
        for k in span(outputs):
            (y + k * TILE)[at] = ((y + k * TILE)[at] / total.value - where(targets[at].equals(k), 1.0, 0.0)) * factors[
                at
            ]


_KERNELS = {"labels": _labels, "classes": _classes, "numbers": _numbers}
