"""A hidden layer, with the dropout before it.

Its inputs are expanded into a panel of eight Gaussians each, then their SiLUs, and then a row of ones. The weights are
copied side by side in that order, with their gains, so that each of the three products is one call. A layer of one
output needs no product: its weights are applied as the panel is made.
"""

from lightning_kan._native.functions import chance, fma, sigmoid
from lightning_kan._native.language import Float, Floats, Int, Kernel, Run, Value, runs, span, where
from lightning_kan._native.products import copy, dots, multiply
from lightning_kan._native.program import PADDED_COUNT, START, Matrix
from lightning_kan._native.target import LANES
from lightning_kan.models.fused.gaussians import OFFSETS, RUN, gaussians
from lightning_kan.models.fused.tile import TILE, Pass
from lightning_kan.models.tabular import HiddenLayer

_PAIR = 2 * LANES
_DISTANCE, _CURVE_FACTOR, _SILU_SLOPE, _NOTES = range(4)
"""What the backward pass needs to know of each input, besides its Gaussians."""


class Hidden:
    def __init__(self, program: Pass, layer: HiddenLayer, dropout: float, members: int) -> None:
        self._program, self._dropout, self._members = program, dropout, members
        self._inputs, self._outputs = inputs, outputs = layer.input_dim, layer.output_dim
        self._grid = (layer.rbf.grid_min + layer.rbf.grid_max) / 2, 1 / layer.rbf.denominator
        self._parts = [
            (layer.spline_linear.weight, 0, RUN * inputs, layer.gains.hidden_curve),
            (layer.base_linear.weight, RUN * inputs, inputs, layer.gains.hidden),
            (layer.base_linear.bias, (RUN + 1) * inputs, 1, 1.0),
        ]
        self._width = (RUN + 1) * inputs + 1
        self._weights = program.shared(outputs, self._width)
        for weight, start, width, gain in self._parts:
            copy(program, self._weights.cut(start, width), program.view(weight.view(outputs, width)), gain)
        self._expanded, self._y, self._stream = program.panel(self._width), program.panel(outputs), 0
        self._notes = program.panel(_NOTES * inputs)
        self.slopes = program.panel(inputs)
        """A place for the gradient of its inputs."""
        if program.backward:
            self._sums, self._all_sums = program.tile_sums(self._width, outputs)

    def forward(self, x: Matrix, member: int) -> Matrix:
        program, is_head = self._program, self._outputs == 1
        if self._dropout and member == 0:
            self._stream = program.random(self._members * self._inputs)
        draws = self._dropout, program.seed, self._stream + member * self._inputs, START
        kernel = _EXPANSIONS[program.backward or self._dropout > 0, is_head]
        panels = self._expanded, self._notes, self._y, x, self._weights
        program.add(kernel, *panels, self._inputs, PADDED_COUNT, *self._grid, *draws)
        if not is_head:
            multiply(program, self._y, self._weights, self._expanded)
        return self._y

    def backward(self, y_slopes: Matrix, x_slopes: Matrix, member: int) -> None:
        program, inputs, expanded = self._program, self._inputs, self._expanded
        if self._outputs == 1:
            program.add(dots, self._sums, expanded, TILE, y_slopes, self._width, PADDED_COUNT, 1.0, member)
            program.add(_back_from_head, x_slopes, x_slopes.step, self._notes, y_slopes, inputs, PADDED_COUNT)
            return
        multiply(program, self._sums, expanded, y_slopes.T, keep=float(member > 0))
        slopes = program.scratch(self._width - 1, TILE, f"slopes of {inputs} inputs").cut(0, PADDED_COUNT)
        multiply(program, slopes, self._weights.cut(0, self._width - 1).T, y_slopes)
        program.add(_back, x_slopes, x_slopes.step, self._notes, expanded, slopes, inputs, PADDED_COUNT)

    def sum_up(self) -> None:
        program, outputs = self._program, self._outputs
        program.task()
        total = program.scratch(1, self._width * outputs + TILE)
        multiply(program, total, program.ones.cut(0, program.tiles), self._all_sums)
        by_output = Matrix(total.address, self._width, outputs, outputs).T
        for weight, start, width, gain in self._parts:
            target = Matrix(program.gradient(weight).address, outputs, width, width)
            copy(program, target, by_output.cut(start, width), gain)


def _expansion(*, training: bool, is_head: bool) -> Kernel:
    def expand(
        expanded: Floats,
        notes: Floats,
        y: Floats,
        x: Floats,
        weights: Floats,
        inputs: Int,
        count: Int,
        middle: Float,
        per_spacing: Float,
        dropout: Float,
        seed: Int,
        stream: Int,
        start: Int,
    ) -> None:
        for at in runs(count):
            (expanded + (RUN + 1) * TILE * inputs)[at] = 1.0
            if is_head:
                y[at] = weights[(RUN + 1) * inputs]
        kept = where(dropout < 1.0, 1.0 / (1.0 - dropout), 0.0)
        for unit in span(inputs):
            curves, line, noted = (
                expanded + unit * (RUN * TILE),
                expanded + (RUN * inputs + unit) * TILE,
                notes + unit * (_NOTES * TILE),
            )
            distances, factors, slopes = (noted + note * TILE for note in range(_NOTES))
            # Two loops, since one's chain of instructions would be too long for the processor to overlap its rounds.
            for at in runs(count, _PAIR):
                value = (x + unit * TILE)[at]
                if training:
                    mask = where(
                        chance(dropout, seed, stream + unit, Run(start + at.start, at.lanes).places), 0.0, kept
                    )
                    value *= mask
                gate = sigmoid(value)
                distances[at], line[at] = (value - middle) * per_spacing, value * gate
                if training:
                    factors[at], slopes[at] = mask * (per_spacing * -2.0), mask * gate * fma(value, 1.0 - gate, 1.0)
            for at in runs(count, _PAIR):
                values = gaussians(distances[at])
                for k, value in enumerate(values if training or not is_head else ()):
                    (curves + k * TILE)[at] = value
                if is_head:
                    base = weights[RUN * inputs + unit]
                    height, moment = _moments(values, [weights[unit * RUN + k] for k in range(RUN)])
                    y[at] += fma(line[at], base, height)
                    if training:
                        slopes[at] = fma(fma(distances[at], height, moment), factors[at], slopes[at] * base)

    expand.__name__ = f"_expand{'_for_training' * training}{'_head' * is_head}"
    return Kernel(expand)


_EXPANSIONS = {(t, h): _expansion(training=t, is_head=h) for t in (False, True) for h in (False, True)}


def _moments(values: list[Value], factors: list[Value]) -> tuple[Value, Value]:
    """Return the sum of the products, and their sum weighted by minus their centres. The slope follows from the two."""
    terms = [value * factor for value, factor in zip(values, factors, strict=True)]
    height, moment = terms[0], terms[0] * -OFFSETS[0]
    for term, offset in zip(terms[1:], OFFSETS[1:], strict=True):
        height, moment = height + term, fma(term, -offset, moment)
    return height, moment


@Kernel
def _back(target: Floats, step: Int, notes: Floats, expanded: Floats, slopes: Floats, inputs: Int, count: Int) -> None:
    for unit in span(inputs):
        noted = notes + unit * (_NOTES * TILE)
        for at in runs(count):
            values, factors = (
                [(panel + (unit * RUN + k) * TILE)[at] for k in range(RUN)] for panel in (expanded, slopes)
            )
            height, moment = _moments(values, factors)
            base = (slopes + (RUN * inputs + unit) * TILE)[at] * (noted + _SILU_SLOPE * TILE)[at]
            curve = fma((noted + _DISTANCE * TILE)[at], height, moment)
            (target + unit * step)[at] = fma(curve, (noted + _CURVE_FACTOR * TILE)[at], base)


@Kernel
def _back_from_head(target: Floats, step: Int, notes: Floats, slopes: Floats, inputs: Int, count: Int) -> None:
    for unit in span(inputs):
        for at in runs(count):
            (target + unit * step)[at] = (notes + (unit * _NOTES + _SILU_SLOPE) * TILE)[at] * slopes[at]
