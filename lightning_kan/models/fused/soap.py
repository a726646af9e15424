"""SOAP's step for all of a group's weights as one program. `models/soap.py` is the specification."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_kan._native.functions import fma, sqrt
from lightning_kan._native.language import Float, Floats, Int, Kernel, exact_runs, span
from lightning_kan._native.products import STRIP, multiply
from lightning_kan._native.program import Matrix, Program, bits

COVARIANCES, BASES = ("row_covariance", "column_covariance"), ("row_basis", "column_basis")
_PART = 1 << 20  # Multiply-adds.


class Scalars(NamedTuple):
    """The weights become `kept * weights + rate * mean / (sqrt(mean square) + eps)`."""

    beta1: float
    beta2: float
    eps: float
    rate: float
    kept: float
    covariance_decay: float


class Step:
    """Holds the addresses of the weights and of their states, which must be contiguous float32."""

    def __init__(self, weights: Sequence[Tensor], states: Sequence[Mapping[str, Tensor]]) -> None:
        self._program = program = Program()
        measures, scalars = program.input(), [program.input() for _ in Scalars._fields]
        *moments, rate, kept, decay = scalars
        plans = [_Plan(program, weight, state) for weight, state in zip(weights, states, strict=True)]
        for plan in plans:
            if (right := plan.bases[1]) is not None:
                for part in _parts(plan.rows, plan.columns**2, 48):
                    program.task()
                    multiply(program, plan.rotated.take(*part), plan.gradient.take(*part), right)
        program.wait()
        for plan in plans:
            left, right = plan.bases
            if left is None and right is None:
                for part in _parts(plan.rows * plan.columns, 16, STRIP):
                    program.task()
                    flat = [
                        Matrix(each.address, 1, 0, 0).cut(*part) for each in (plan.weight, plan.gradient, *plan.moments)
                    ]
                    program.add(_adamw, *flat, part[1], *moments, rate, kept)
                continue
            for part in _parts(plan.columns, plan.rows * (16 if left is None else 2 * plan.rows), STRIP):
                program.task()
                source = change = plan.rotated.cut(*part)
                if left is not None:
                    change = program.scratch(plan.rows, part[1], f"{plan.rows} by {part[1]}")
                    multiply(program, change, left.T, plan.gradient.cut(*part) if right is None else source)
                means = [each.cut(*part) for each in plan.moments]
                program.add(_adam, change, change.step, *means, plan.columns, plan.rows, part[1], *moments)
                if left is not None and right is None:
                    multiply(program, plan.weight.cut(*part), left, change, rate, kept)
                elif left is not None:
                    multiply(program, source, left, change)
        program.wait()
        for plan in plans:
            if (right := plan.bases[1]) is not None:
                for part in _parts(plan.columns, plan.rows * plan.columns, STRIP):
                    program.task()
                    multiply(program, plan.weight.cut(*part), plan.rotated, right.T.cut(*part), rate, kept)
        for plan in plans:
            for covariance, rows in zip(plan.covariances, (plan.gradient, plan.gradient.T), strict=True):
                for start in () if covariance is None else range(0, length := int(covariance.step), STRIP):
                    program.task(measures)
                    below, width = (start, length - start), min(STRIP, length - start)
                    assert covariance is not None
                    lower = covariance.take(*below).cut(start, width)
                    multiply(program, lower, rows.take(*below), rows.take(start, width).T, keep=decay)

    def __call__(self, gradients: Sequence[Tensor], scalars: Scalars, *, measures: bool) -> None:
        """Take a step. If it `measures`, update the covariances' lower triangles."""
        self._program.run(measures, *map(bits, scalars), *(gradient.data_ptr() for gradient in gradients))


class _Plan:
    def __init__(self, program: Program, weight: Tensor, state: Mapping[str, Tensor]) -> None:
        self.rows, self.columns = shape = weight.shape if weight.ndim == 2 else (1, weight.numel())
        self.weight, *self.moments = (
            program.view(each.view(shape)) for each in (weight, state["exp_avg"], state["exp_avg_sq"])
        )
        self.gradient = Matrix(program.input(), self.rows, self.columns, self.columns)
        self.bases, self.covariances = (
            [program.view(state[name]) if name in state else None for name in names] for names in (BASES, COVARIANCES)
        )
        self.rotated = program.shared(*shape) if self.bases[1] is not None else self.gradient


def _parts(length: int, work_each: int, multiple: int) -> Iterator[tuple[int, int]]:
    size = multiple * max(1, _PART // (work_each * multiple))
    return ((start, min(size, length - start)) for start in range(0, length, size))


@Kernel
def _adam(
    change: Floats,
    step: Int,
    means: Floats,
    squares: Floats,
    their_step: Int,
    rows: Int,
    columns: Int,
    beta1: Float,
    beta2: Float,
    eps: Float,
) -> None:
    """Update the moments, and replace the gradient in `change` with the direction of the step."""
    for row in span(rows):
        own, mean, square = change + row * step, means + row * their_step, squares + row * their_step
        for at in exact_runs(columns):
            mean[at] = first = fma(own[at] - mean[at], 1.0 - beta1, mean[at])
            square[at] = second = fma(own[at] * own[at], 1.0 - beta2, square[at] * beta2)
            own[at] = first / (sqrt(second) + eps)


@Kernel
def _adamw(
    weights: Floats,
    gradient: Floats,
    mean: Floats,
    square: Floats,
    count: Int,
    beta1: Float,
    beta2: Float,
    eps: Float,
    rate: Float,
    kept: Float,
) -> None:
    for at in exact_runs(count):
        mean[at] = first = fma(gradient[at] - mean[at], 1.0 - beta1, mean[at])
        square[at] = second = fma(gradient[at] * gradient[at], 1.0 - beta2, square[at] * beta2)
        weights[at] = fma(first / (sqrt(second) + eps), rate, weights[at] * kept)
