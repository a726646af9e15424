"""The first layer: its terms and Gaussians as one panel, centred and scaled, and that panel's product with the weights.

Gains and gates go on the panel, so the weights are used as they are. A gate's gradient then follows from the weights'.
"""

import torch

from lightning_kan._native.functions import LOG2_E, at_most, clamp, fma, log1p, power_of_two, tanh, with_sign
from lightning_kan._native.language import (
    INT32,
    Float,
    Floats,
    Int,
    Ints,
    Kernel,
    Variable,
    constant,
    exact_runs,
    runs,
    span,
    when,
    where,
)
from lightning_kan._native.products import STRIP, dots, fill_rows, multiply
from lightning_kan._native.program import PADDED_COUNT, Matrix
from lightning_kan._native.target import LANES
from lightning_kan.models.fused.derived import Columns
from lightning_kan.models.fused.gaussians import RUN, gaussians
from lightning_kan.models.fused.tile import TILE, Pass
from lightning_kan.models.tabular import GATE_RANGE, Basis, FirstLayer
from lightning_kan.models.terms import CLIP, MOST_STEPS, Ranked, ScaledTerm, Standardised, Term

_MOST_PARTS = 64


class First:
    def __init__(self, program: Pass, layer: FirstLayer) -> None:
        self._program, self._layer = program, layer
        self._bases = [basis for basis in layer.bases if isinstance(basis, Basis)]
        self._blocks = [(layer.lines.weight, layer.means, 0)]
        gains, owners = [layer.gains], [layer.owners]
        for basis in self._bases:
            self._blocks.append((basis.spline_linear.weight, basis.means, sum(map(len, gains))))
            gains.append(torch.full_like(basis.means, basis.gain))
        if self._bases:
            owners.append(layer.owners[: self._bases[0].input_dim].repeat_interleave(self._bases[0].rbf.num_grids))
        self._width, self._owners = sum(map(len, gains)), torch.cat(owners)
        self._gated = 0 if layer.gates is None else len(self._owners)
        self._factors = program.shared(1, self._width)
        gates = program.shared(1, 1 if layer.gates is None else len(layer.gates))
        if layer.gates is not None:
            program.add(_open_gates, gates, layer.gates, len(layer.gates))
        program.add(_factors, self._factors, torch.cat(gains), gates, self._owners, self._gated, self._width)
        self._centred, self._all_centred = program.lasting_panel(self._width)

    def forward(self, columns: Columns) -> Matrix:
        program, layer, start = self._program, self._layer, 0
        plain = program.panel(self._width) if program.backward else self._centred
        for term in layer.terms:
            assert isinstance(term, Term)
            self._add_term(plain.take(start), term, columns)
            start += term.width
        inputs = [plain]
        if layer.fine is not None:
            inputs.append(program.panel(layer.fine.width))
            self._add_term(inputs[1], layer.fine, columns)
        for basis, z, (_, _, start) in zip(self._bases, inputs, self._blocks[1:], strict=False):
            grid = basis.rbf.num_grids, basis.rbf.grid_min, 1 / basis.rbf.denominator
            program.add(_expand, plain.take(start), z, basis.input_dim, PADDED_COUNT, *grid)
        y = program.panel(units := layer.lines.out_features)
        program.add(fill_rows, y, TILE, layer.lines.bias, units, PADDED_COUNT)
        for weight, means, start in self._blocks:
            centred, factors = self._centred.take(start, len(means)), self._factors.cut(start, len(means))
            program.add(_centre, centred, centred.step, plain.take(start), means, factors, len(means), PADDED_COUNT)
            multiply(program, y, program.view(weight), centred, keep=1.0)
        return y

    def _add_term(self, target: Matrix, term: Term, columns: Columns) -> None:
        common = target, columns.numbers, columns.places[term.columns], term.width, PADDED_COUNT
        if isinstance(term, Ranked):
            self._program.add(_ranked, *common, term.knots, term.ranks, term.knots.shape[1])
        else:
            assert isinstance(term, ScaledTerm)
            self._program.add(
                _standardised if isinstance(term, Standardised) else _counted, *common, term.shift, term.scale
            )

    def sum_up(self, slopes: Matrix) -> None:
        """Add the last tasks, given the gradient of all rows' outputs."""
        program, layer, units = self._program, self._layer, self._layer.lines.out_features
        size, pulls = STRIP * (1 + self._width // (_MOST_PARTS * STRIP)), program.shared(1, self._width)
        for weight, means, first in self._blocks:
            gradient, weights = program.gradient(weight), program.view(weight)
            for start in range(0, len(means), size):
                program.task()
                part = gradient.cut(start, width := min(size, len(means) - start))
                multiply(program, part, slopes, self._all_centred.take(first + start, width).T)
                if first < self._gated:
                    found = pulls.cut(first + start, width)
                    program.add(_column_dots, found, part, weights.cut(start, width), part.step, units, width)
        program.task()
        program.add(
            dots, program.gradient(layer.lines.bias), slopes, slopes.step, program.ones, units, program.rows, 1.0, 0
        )
        if (gates := layer.gates) is not None:
            program.wait()
            program.task()
            program.add(_gate_gradient, program.gradient(gates), gates, len(gates), pulls, self._owners, self._gated)


@Kernel
def _open_gates(opened: Floats, gates: Floats, count: Int) -> None:
    for at in exact_runs(count):
        opened[at] = power_of_two(tanh(gates[at]), GATE_RANGE * LOG2_E)


@Kernel
def _factors(factors: Floats, gains: Floats, opened: Floats, owners: Ints, gated: Int, count: Int) -> None:
    for k in span(count):
        factors[k] = gains[k]
        with when(k < gated):
            factors[k] *= opened[owners[k]]


@Kernel
def _gate_gradient(gradient: Floats, gates: Floats, count: Int, pulls: Floats, owners: Ints, gated: Int) -> None:
    for at in exact_runs(count):
        gradient[at] = 0.0
    for k in span(gated):
        gradient[owners[k]] += pulls[k]
    for at in exact_runs(count):
        gradient[at] *= (1.0 - (bent := tanh(gates[at])) * bent) * GATE_RANGE


@Kernel
def _column_dots(sums: Floats, a: Floats, b: Floats, step: Int, rows: Int, columns: Int) -> None:
    for at in exact_runs(columns):
        total = Variable(constant(0.0, lanes=at.lanes))
        for row in span(rows):
            total.value = fma((a + row * step)[at], (b + row * step)[at], total.value)
        sums[at] = total.value


@Kernel
def _standardised(
    target: Floats, x: Floats, places: Ints, width: Int, count: Int, shift: Floats, scale: Floats
) -> None:
    for k in span(width):
        for at in runs(count):
            (target + k * TILE)[at] = tanh(((x + places[k] * TILE)[at] - shift[k]) * scale[k]) * CLIP


@Kernel
def _counted(target: Floats, x: Floats, places: Ints, width: Int, count: Int, shift: Floats, scale: Floats) -> None:
    for k in span(width):
        for at in runs(count):
            steps = ((x + places[k] * TILE)[at] - shift[k]) * scale[k]
            (target + k * TILE)[at] = with_sign(log1p(at_most(abs(steps), MOST_STEPS)), steps)


@Kernel
def _ranked(
    target: Floats, x: Floats, places: Ints, width: Int, count: Int, all_knots: Floats, all_ranks: Floats, size: Int
) -> None:
    for k in span(width):
        knots, ranks = all_knots + k * size, all_ranks + k * size
        for at in runs(count):
            value, below = (x + places[k] * TILE)[at], Variable(constant(0, INT32, LANES))
            for knot in span(size - 1, start=1):
                below.value += (value >= knots[knot]).to(INT32)
            start, rank = knots[place := below.value], ranks[place]
            length = (knots + 1)[place] - start
            along = clamp((value - start) / where(length > 0.0, length, 1.0), 0.0, 1.0)
            (target + k * TILE)[at] = fma(along, (ranks + 1)[place] - rank, rank)


@Kernel
def _expand(target: Floats, z: Floats, width: Int, count: Int, grids: Int, lowest: Float, per_spacing: Float) -> None:
    for k in span(width):
        for first in span(grids, step=RUN):
            for at in runs(count):
                distance = ((z + k * TILE)[at] - lowest) * per_spacing - (first + (RUN - 1) / 2)
                for offset, value in enumerate(gaussians(distance)):
                    (target + (k * grids + first + offset) * TILE)[at] = value


@Kernel
def _centre(target: Floats, step: Int, plain: Floats, means: Floats, factors: Floats, width: Int, count: Int) -> None:
    for k in span(width):
        mean, factor = means[k], factors[k]
        for at in runs(count):
            (target + k * step)[at] = ((plain + k * TILE)[at] - mean) * factor
