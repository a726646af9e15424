"""`DerivedColumns` on a tile. A derived column is a row of the panel that x was read into, so nothing is copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_kan._native.functions import at_least, at_most, chance, clamp, fma, log1p, sine, whole, with_sign
from lightning_kan._native.language import (
    INT32,
    INT64,
    Float,
    Floats,
    Int,
    Int32s,
    Ints,
    Kernel,
    Run,
    Value,
    Variable,
    constant,
    repeat,
    runs,
    span,
    when,
    where,
)
from lightning_kan._native.program import PADDED_COUNT, START, Argument, Matrix
from lightning_kan._native.target import LANES
from lightning_kan.data.encoding.encoders import DAY
from lightning_kan.data.splits import FOLDS
from lightning_kan.models.derived import FOLD_HASH, FOLDS_KEPT, LARGEST, MONDAY, YEAR, DerivedColumns
from lightning_kan.models.fused.tile import TILE, Pass
from lightning_kan.models.tabular import TabularKAN


class Columns(NamedTuple):
    numbers: Matrix
    places: Tensor
    """The row in `numbers` of each number."""
    codes: Matrix
    """Of int32."""


def derive(program: Pass, network: TabularKAN, x: Matrix) -> Columns:
    if (module := network.derive) is None:
        program.read(numbers := program.panel(network.features), x)
        return Columns(numbers, torch.arange(network.features, device="cpu"), program.panel(0))
    made = _Derivation(program, module, x)
    return Columns(made.panel, torch.tensor(made.places, dtype=torch.int64, device="cpu"), made.codes)


class _Derivation:
    def __init__(self, program: Pass, module: DerivedColumns, x: Matrix) -> None:
        self._program, self._module, derived = program, module, module.derived
        self.places, self._free = list(derived.numbers), derived.features
        self.panel = program.panel(derived.features + derived.width - len(derived.numbers))
        self.codes = program.panel(len(derived.all_levels))
        program.read(self.panel, x)
        self._read()
        if module.training and derived.tallied:
            chances, stream = module.fixed["forgotten"], program.random(len(derived.all_levels))
            program.add(_forget, self.codes, len(chances), PADDED_COUNT, chances, program.seed, stream, START)
        for kernel, contrasts in ((_difference, derived.differences), (_ratio, derived.ratios)):
            for a, b, *values in contrasts:
                self._new(kernel, self._number(int(a)), self._number(int(b)), *values)
        for place, (number, category, zero, unit) in enumerate(derived.deviations):
            medians = module.tables["medians"][int(module.fixed["deviations.starts"][place]) :]
            self._new(_deviation, self._number(number), self.codes.take(category), medians, zero, unit)
        for number, value in derived.thresholds:
            self._new(_threshold, self._number(number), value)
        for number, date in enumerate(derived.dates, len(derived.numbers)):
            program.add(_level_off, self._number(number), PADDED_COUNT, date.days)
        if derived.statistics:
            self._add_statistics()

    def _number(self, number: int) -> Matrix:
        return self.panel.take(self.places[number])

    def _new(self, kernel: Kernel, *arguments: Argument, columns: int = 1) -> None:
        self._program.add(kernel, self.panel.take(self._free), PADDED_COUNT, *arguments)
        self.places += range(self._free, self._free + columns)
        self._free += columns

    def _read(self) -> None:
        derived, row = self._module.derived, self.panel.take
        codes: list[tuple[Kernel, int, int]] = [(_code, column, 0) for column in derived.codes]
        for date in derived.dates:
            self._new(_trend, row(date.column), row(date.column + 1), date.first)
            codes += [(_code, date.column, date.first - 1), (_weekday, date.column, MONDAY)] * (date.days > 1)
            codes += [(_hour, date.column + 1, -1)] * date.hourly
        for date in derived.dates:
            if date.hourly:
                self._new(_hours, row(date.column + 1))
            if date.seasonal:
                self._new(_season, row(date.column), columns=2)
        for place, ((kernel, column, zero), levels) in enumerate(zip(codes, derived.all_levels, strict=True)):
            self._program.add(kernel, self.codes.take(place), PADDED_COUNT, row(column), zero, levels)

    def _add_statistics(self) -> None:
        program, derived, fixed, tables = self._program, self._module.derived, self._module.fixed, self._module.tables
        slots, kept, sums = program.panel(1), program.panel(FOLDS), 1 + len(derived.outputs)
        if by_fold := self._module.training and "folds" in tables:
            draws = program.seed, program.random(FOLDS), START
            program.add(_kept_folds, kept, PADDED_COUNT, self.panel, derived.features, int(not derived.ordered), *draws)
        table, first = tables["folds" if by_fold else "totals"].contiguous(), sum(derived.all_levels)
        for place in range(len(derived.tallied) + len(derived.pairs)):
            if (pair := place - len(derived.tallied)) < 0:
                codes, start = self.codes.take(derived.tallied[place]), int(fixed["starts"][derived.tallied[place]])
            else:
                a, b = derived.pairs[pair]
                key, levels = int(fixed["pairs.starts"][pair]), derived.all_levels
                ends = torch.tensor([key, key + levels[a] * levels[b]], device="cpu")
                low, high = torch.searchsorted(tables["keys"], ends).tolist()
                known = tables["keys"][low:], high - low + 1, first + low
                program.add(_pair, slots, PADDED_COUNT, self.codes.take(a), self.codes.take(b), key, levels[b], *known)
                codes, start = slots, 0
            source = table[start:], sums, tables["priors"][place:], kept
            self._new(_statistics_by_fold if by_fold else _statistics, codes, *source, columns=sums)


def _checked(code: Value, levels: Value) -> Value:
    return where(code < levels, at_least(code, 0), 0)


def _remainder(a: Value, b: int) -> Value:
    return where((rest := a % b) < 0, rest + b, rest)


@Kernel
def _code(codes: Int32s, count: Int, x: Floats, zero: Int, levels: Int) -> None:
    for at in runs(count):
        codes[at] = _checked(whole(x[at]) - zero, levels)


@Kernel
def _weekday(codes: Int32s, count: Int, day: Floats, monday: Int, levels: Int) -> None:
    for at in runs(count):
        codes[at] = _remainder(whole(day[at]) - monday, 7) + 1


@Kernel
def _hour(codes: Int32s, count: Int, second: Floats, zero: Int, levels: Int) -> None:
    for at in runs(count):
        codes[at] = _checked(at_most(whole(second[at] / 3600.0), 23) - zero, levels)


@Kernel
def _forget(codes: Int32s, width: Int, count: Int, chances: Floats, seed: Int, stream: Int, start: Int) -> None:
    for k in span(width):
        for at in runs(count):
            forgotten = chance(chances[k], seed, stream + k, Run(start + at.start).places)
            (codes + k * TILE)[at] = where(forgotten, 0, (codes + k * TILE)[at])


@Kernel
def _trend(target: Floats, count: Int, day: Floats, second: Floats, first: Float) -> None:
    for at in runs(count):
        target[at] = day[at] - first + second[at] / float(DAY)


@Kernel
def _level_off(trend: Floats, count: Int, days: Float) -> None:
    for at in runs(count):
        trend[at] = clamp(trend[at], 0.0, days)


@Kernel
def _hours(target: Floats, count: Int, second: Floats) -> None:
    for at in runs(count):
        target[at] = second[at] / 3600.0


@Kernel
def _season(target: Floats, count: Int, day: Floats) -> None:
    for at in runs(count):
        turns = (years := day[at] / YEAR) - whole(years)
        target[at], (target + TILE)[at] = sine(turns), sine(turns + 0.25)


@Kernel
def _difference(target: Floats, count: Int, a: Floats, b: Floats, factor: Float, shift: Float) -> None:
    for at in runs(count):
        target[at] = clamp(a[at] - b[at] * factor + shift, -LARGEST, LARGEST)


@Kernel
def _ratio(target: Floats, count: Int, a: Floats, b: Floats, zero_a: Float, zero_b: Float, floor: Float) -> None:
    for at in runs(count):
        target[at] = clamp((a[at] - zero_a) / (abs(b[at] - zero_b) + floor), -LARGEST, LARGEST)


@Kernel
def _deviation(target: Floats, count: Int, x: Floats, codes: Int32s, medians: Floats, zero: Float, unit: Float) -> None:
    for at in runs(count):
        target[at] = with_sign(log1p(at_most(abs(x[at] - zero) / unit, LARGEST)), x[at] - zero) - medians[codes[at]]


@Kernel
def _threshold(target: Floats, count: Int, x: Floats, value: Float) -> None:
    for at in runs(count):
        target[at] = where(x[at] > value, 1.0, 0.0)


@Kernel
def _pair(
    slots: Int32s, count: Int, a: Int32s, b: Int32s, first_key: Int, levels: Int, keys: Ints, known: Int, first: Int
) -> None:
    """Bisect `known` keys, of which the last is above this pair's."""
    for at in runs(count):
        key = a[at].to(INT64) * levels + b[at].to(INT64) + first_key
        place, left = Variable(constant(0, INT64, LANES)), Variable(known)
        with repeat(lambda: left.value > 1):  # noqa: B023 - It is called at once.
            half = left.value >> 1
            place.value += where((keys + (half - 1))[place.value] < key, half, 0)
            left.value -= half
        slots[at] = where(keys[place.value].equals(key) & (a[at] > 0) & (b[at] > 0), place.value + first, 0)


@Kernel
def _kept_folds(
    kept: Floats, count: Int, x: Floats, features: Int, later: Int, seed: Int, stream: Int, start: Int
) -> None:
    for at in runs(count):
        bits, given = Variable(constant(0, INT64, LANES)), (x + (features - 1) * TILE)[at]
        for column in span(features):
            bits.value += (x + column * TILE)[at].bits_as(INT32).to(INT64)
        own = _remainder(where(given > 0.0, whole(given) - 1, _remainder(bits.value, FOLD_HASH).to(INT32)), FOLDS)
        for fold in span(FOLDS):
            drawn = chance(FOLDS_KEPT, seed, stream + fold, Run(start + at.start).places)
            (kept + fold * TILE)[at] = where(
                drawn & own.differs(fold) & (own > (fold - later * FOLDS).to(INT32)), 1.0, 0.0
            )


def _statistics_from(*, folds: bool) -> Kernel:
    def statistics(
        target: Floats, count: Int, slots: Int32s, table: Floats, sums: Int, prior: Floats, kept: Floats
    ) -> None:
        for at in runs(count):
            places, rows = slots[at].to(INT64) * (sums * (FOLDS if folds else 1)), Variable(constant(0.0, lanes=LANES))
            for k in span(sums):
                total = Variable(constant(0.0, lanes=LANES) if folds else (table + k)[places])
                for fold in span(FOLDS) if folds else ():
                    total.value = fma((table + (k * FOLDS + fold))[places], (kept + fold * TILE)[at], total.value)
                rows.value = where(k.equals(0), total.value, rows.value)
                with when(k > 0):
                    (target + (k - 1) * TILE)[at] = total.value / (rows.value + prior[0])
            (target + (sums - 1) * TILE)[at] = log1p(rows.value / (FOLDS_KEPT * (1 - 1 / FOLDS) if folds else 1.0))

    statistics.__name__ += "_by_fold" * folds
    return Kernel(statistics)


_statistics, _statistics_by_fold = _statistics_from(folds=False), _statistics_from(folds=True)
