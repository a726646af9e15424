"""`LevelWeights` on a tile: the embeddings are summed row by row, and mixed into the first layer's outputs."""

from lightning_kan._native.functions import chance, fma
from lightning_kan._native.language import Float, Floats, Int, Int32s, Ints, Kernel, Run, exact_runs, runs, span, where
from lightning_kan._native.products import multiply
from lightning_kan._native.program import PADDED_COUNT, START, Matrix
from lightning_kan.models.fused.tile import TILE, Pass
from lightning_kan.models.tabular import TabularKAN


class Levels:
    def __init__(self, program: Pass, network: TabularKAN) -> None:
        assert network.levels is not None
        assert network.derive is not None
        self._program, self._layer, self._tables = program, (layer := network.levels), network.derive.tables
        self._starts, self._width = network.derive.fixed["starts"], layer.table.shape[1]
        self._shares = program.view(self._tables["shares"] * self._tables["gains"] * layer.gain)
        self._centre = program.shared(1, self._width)
        multiply(program, self._centre, self._shares, program.view(layer.table), scale=-1.0)
        self._found, self._all_found = program.lasting_panel(len(self._starts))
        self._factors, self._all_factors = program.lasting_panel(len(self._starts))
        self._sums, self._all_sums = program.lasting_rows(self._width)
        self._slopes, self._all_slopes = program.lasting_rows(self._width)

    def forward(self, y: Matrix, codes: Matrix) -> None:
        program, layer, categories = self._program, self._layer, len(self._starts)
        lookups = self._found, self._factors, self._found.step, categories, PADDED_COUNT
        tables = self._starts, self._tables["rows"], self._tables["gains"], layer.gain
        program.add(_find, *lookups, codes, *tables)
        if layer.training:
            program.add(_drop, *lookups[1:], layer.kept, program.seed, program.random(categories), START)
        program.add(_look_up, *lookups, self._sums, self._sums.step, layer.table, self._width, self._centre)
        multiply(program, y, program.view(layer.mixing), self._sums.T, keep=1.0)

    def backward(self, slopes: Matrix) -> None:
        multiply(self._program, self._slopes, slopes.T, self._program.view(self._layer.mixing))

    def sum_up(self, slopes: Matrix) -> None:
        program, own = self._program, self._all_slopes
        program.task()
        gradient, total = program.gradient(self._layer.table), program.scratch(1, self._width)
        multiply(program, total, program.ones.cut(0, program.rows), own)
        multiply(program, gradient, self._shares.T, total, scale=-1.0)
        lookups = self._all_found, self._all_factors, self._all_found.step, len(self._starts), program.rows
        program.add(_spread, *lookups, own, own.step, gradient, self._width)
        program.task()
        multiply(program, program.gradient(self._layer.mixing), slopes, self._all_sums)


@Kernel
def _find(
    found: Int32s,
    factors: Floats,
    step: Int,
    categories: Int,
    count: Int,
    codes: Int32s,
    starts: Ints,
    rows: Ints,
    gains: Floats,
    gain: Float,
) -> None:
    for k in span(categories):
        for lane in span(count):
            found[k * step + lane] = row = rows[starts[k] + codes[k * TILE + lane]]
            factors[k * step + lane] = gains[row] * gain


@Kernel
def _drop(
    factors: Floats, step: Int, categories: Int, count: Int, kept: Floats, seed: Int, stream: Int, start: Int
) -> None:
    for k in span(categories):
        for at in runs(count):
            stays = chance(kept[k], seed, stream + k, Run(start + at.start).places)
            (factors + k * step)[at] *= where(stays, 1.0 / kept[k], 0.0)


@Kernel
def _look_up(
    found: Int32s,
    factors: Floats,
    step: Int,
    categories: Int,
    count: Int,
    sums: Floats,
    sums_step: Int,
    table: Floats,
    width: Int,
    centre: Floats,
) -> None:
    for row in span(count):
        for at in exact_runs(width):
            (sums + row * sums_step)[at] = centre[at]
    for k in span(categories):
        for row in span(count):
            own, embedding, factor = (
                sums + row * sums_step,
                table + width * found[k * step + row],
                factors[k * step + row],
            )
            for at in exact_runs(width):
                own[at] = fma(embedding[at], factor, own[at])


@Kernel
def _spread(
    found: Int32s,
    factors: Floats,
    step: Int,
    categories: Int,
    count: Int,
    slopes: Floats,
    slopes_step: Int,
    gradient: Floats,
    width: Int,
) -> None:
    for row in span(count):
        for k in span(categories):
            own, factor = gradient + width * found[k * step + row], factors[k * step + row]
            for at in exact_runs(width):
                own[at] = fma((slopes + row * slopes_step)[at], factor, own[at])
