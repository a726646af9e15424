"""Chooses the derived columns on a sample of the training rows.

An additive model of binned columns is fitted first. A candidate is taken if its own bins explain that model's residuals
far beyond chance, so a table in which nothing stands out gets none.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from lightning_kan.data.encoding.encoders import Numeric, Ordinal, Timestamp
from lightning_kan.data.encoding.outliers import find_bulk
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.models.columns import count_distinct, is_wide
from lightning_kan.models.derived import Calendar, Derived, DerivedColumns, difference, on_log_scale, ratio

_MOST_ROWS, _MOST_OUTPUTS, _MOST_DAYS = 32768, 8, 100_000
_BINS, _MANY_VALUES, _MANY_LEVELS = 32, 12, 8
# In deviations beyond chance. A pair needs fewer, since its weights stay near 0 where its levels are not alike.
_SIGNIFICANT, _SIGNIFICANT_PAIR = 4.0, 2.5
_MOST_CONTRASTS, _MOST_DEVIATIONS, _MOST_THRESHOLDS, _MOST_PAIRS, _MOST_TALLIED = 8, 6, 24, 16, 64
_NUMBERS_TO_CONTRAST, _NUMBERS_TO_COMPARE, _CATEGORIES_TO_COMBINE = 64, 16, 14
_CELLS_TO_TRY, _SHORTLIST = 20_000_000, 64


def choose_derived(x: Tensor, y: np.ndarray, numeric: bool, fitted: Preprocessing | None) -> Derived:
    """Choose what to derive from shuffled x (n, features) and y (n, outputs): 0 and 1 or z-scores, NaN for none."""
    derived, zeros, units = _layout(x, fitted)
    known = np.nan_to_num(y)
    outputs = np.sort(np.argsort(-known.var(0), kind="stable")[:_MOST_OUTPUTS])
    x, y = x[:_MOST_ROWS], y[:_MOST_ROWS, outputs]
    numbers, codes = DerivedColumns(derived).read(x)
    distinct, categories = count_distinct(numbers.numpy()), np.asfortranarray(codes.numpy()).T
    by_levels = sorted(range(len(categories)), key=lambda category: -derived.all_levels[category])
    many = [category for category in by_levels if derived.all_levels[category] > _MANY_LEVELS + 1]
    tallied = sorted((many if numbers.shape[1] else by_levels)[:_MOST_TALLIED])
    derived, wide = replace(derived, tallied=tallied, outputs=outputs.tolist()), is_wide(distinct)

    model = _AdditiveModel(y, numeric)
    bins = {} if wide else {int(i): _binned(numbers[:, i]) for i in np.flatnonzero(distinct > 1)}
    telling = sorted((i for i in bins if distinct[i] > _MANY_VALUES), key=lambda i: -model.evidence(bins[i]))
    model.fit([*bins.values()], [*categories])
    if not wide:
        own = [i for i in telling if i < len(derived.numbers)]
        trends = [i for i in telling if 0 <= i - len(derived.numbers) < len(derived.dates)]
        derived = _with_contrasts(derived, model, numbers, own[:_NUMBERS_TO_CONTRAST], trends, zeros, units)
        made = range(numbers.shape[1], (numbers := DerivedColumns(derived).with_contrasts(numbers)).shape[1])
        compared = dict.fromkeys(made, 0.0) | {i: zeros[i] for i in own}
        derived, more = _with_deviations(derived, model, numbers, compared, categories, many[:_CATEGORIES_TO_COMBINE])
        plain = numbers.shape[1] - len(made)
        values = torch.cat([numbers[:, :plain], settled(torch.cat([numbers[:, plain:], *more], 1))], 1)
        derived = replace(derived, thresholds=_thresholds(values.numpy(), y))
    return replace(derived, pairs=_pairs(model, categories, sorted(by_levels[:_CATEGORIES_TO_COMBINE]), len(outputs)))


def settled(columns: Tensor) -> Tensor:
    """Round computed columns (n, k) to a tiny part of their spread, so that no knot falls between two equal values."""
    spreads = torch.tensor([find_bulk(column).spread for column in columns.numpy().T], dtype=torch.float64)
    grid = torch.where(spreads > 0, spreads, 1.0).log2().floor().exp2() / 2**12
    return ((columns / grid).round() * grid).to(columns.dtype)


def _layout(x: Tensor, fitted: Preprocessing | None) -> tuple[Derived, list[float], list[float]]:
    """Return x's own columns; and for each number where 0 lies, and the size of 1, in the user's units."""
    if fitted is None:
        return Derived(x.shape[1], [*range(x.shape[1])]), [0.0] * x.shape[1], [1.0] * x.shape[1]
    derived, start, scales = Derived(x.shape[1], []), 0, dict[int, list[float]]()
    for feature in fitted.features:
        places = range(start, start := start + len(feature.names))
        if isinstance(feature, Ordinal):
            derived.codes.append(places[0])
            derived.levels.append(len(feature.categories) + 1)
        elif isinstance(feature, Timestamp):
            derived.dates.append(_calendar(x, places[0]))
            derived.numbers.extend(places[2:])
        else:
            derived.numbers.extend(places)
            if isinstance(feature, Numeric):
                scales |= {i: pair for i, *pair in zip(places, feature.mean, feature.scale, strict=False) if pair[1]}
    pairs = [scales.get(place, (0.0, 1.0)) for place in derived.numbers]
    return derived, [-mean / scale for mean, scale in pairs], [scale for _, scale in pairs]


def _calendar(x: Tensor, column: int) -> Calendar:
    """Measure a date column's span, without outliers such as 9999-12-31, which stands for "never"."""
    days, seconds = x[:, column].numpy(), x[:, column + 1]
    bulk = find_bulk(np.unique(days))
    days = days[bulk.holds(days) & (abs(days - bulk.centre) < _MOST_DAYS / 2)]
    return Calendar(column, int(days.min()), int(days.max() - days.min()) + 1, bool(seconds.min() < seconds.max()))


class _AdditiveModel:
    """A sum of step functions of single columns, fitted by damped Newton steps. Each column is given as bins (n)."""

    def __init__(self, y: np.ndarray, numeric: bool) -> None:
        self._numeric, self._known, self._y = numeric, ~np.isnan(y.T), np.ascontiguousarray(np.nan_to_num(y.T))
        means = (self._y.sum(1, keepdims=True) + (not numeric)) / (self._known.sum(1, keepdims=True) + 2)
        self._sums = np.zeros(self._y.shape) + (means if numeric else logit(means))
        self._update()

    def fit(self, numbers: list[np.ndarray], categories: list[np.ndarray]) -> None:
        for _ in range(3):
            for bins in (*numbers, *(codes for codes in categories if codes.max() < 2 * _BINS)):
                self.add(bins, 0.4)
        for codes in categories:
            if codes.max() >= 2 * _BINS:
                self.add(codes, 0.5, leave_one_out=True)

    def add(self, bins: np.ndarray, rate: float, *, leave_one_out: bool = False) -> None:
        for sums, residuals, curvatures in zip(self._sums, self._residuals, self._curvatures, strict=True):
            pull, weight = np.bincount(bins, residuals)[bins], np.bincount(bins, curvatures)[bins]
            if leave_one_out:
                pull, weight = pull - residuals, weight - curvatures
            sums += rate * (pull / (weight + 10 * curvatures.mean() + 1e-12)).clip(-2, 2)
        self._update()

    def evidence(self, bins: np.ndarray) -> float:
        """Return a z-score of how alike the residuals in the same bin are, over the first n rows."""
        alike = variance = 0.0
        for residuals, curvatures in zip(
            self._residuals[:, : len(bins)], self._curvatures[:, : len(bins)], strict=True
        ):
            squares = residuals**2
            total, own, fourth = (np.bincount(bins, values) for values in (residuals, squares, squares**2))
            weight = 1 / (np.bincount(bins, curvatures) + 10 * curvatures.mean() + 1e-12)
            alike += weight @ (total**2 - own)
            variance += 2 * weight**2 @ (own**2 - fourth)
        return alike / math.sqrt(max(variance, 1e-12))

    def take_best(self, candidates: Sequence[Any], values: Callable[[Any, int], Tensor], most: int) -> list[Any]:
        """Add the best candidates one by one. `values` gives one's column for so many rows."""
        outputs, rows = self._y.shape
        few = max(2048, _CELLS_TO_TRY // max(len(candidates) * outputs, 1))
        if len(candidates) > _SHORTLIST:
            candidates = sorted(candidates, key=lambda each: -self.evidence(_binned(values(each, few))))[:_SHORTLIST]
        bins, chosen = {each: _binned(values(each, rows)) for each in candidates}, list[Any]()
        while len(chosen) < most:
            scores = {each: score for each in bins if (score := self.evidence(bins[each])) >= _SIGNIFICANT}
            if not scores:
                break
            chosen.append(best := max(scores, key=scores.__getitem__))
            self.add(bins[best], 0.8)
            bins = {each: bins[each] for each in scores if each != best}
        return chosen

    def _update(self) -> None:
        fitted = self._sums if self._numeric else expit(self._sums)
        self._residuals = (self._y - fitted) * self._known
        self._curvatures = (1.0 if self._numeric else fitted * (1 - fitted)) * self._known


def _binned(column: Tensor) -> np.ndarray:
    """Return each value's bin among quantiles. Values that differ only by rounding share one."""
    values = column.contiguous().numpy()
    ordered = np.sort(values[:2048])
    edges = ordered[np.arange(1, _BINS) * len(ordered) // _BINS]
    return np.searchsorted(np.unique(edges + (edges[-1] - edges[0]) * 1e-6), values)


def _typical_size(values: Tensor, zero: float) -> float:
    sizes = (values - zero).abs()
    sizes = sizes[sizes > 1e-5 * abs(zero)]
    return float(sizes.median()) if len(sizes) else 1.0


def _with_contrasts(
    derived: Derived,
    model: _AdditiveModel,
    numbers: Tensor,
    own: list[int],
    trends: list[int],
    zeros: list[float],
    units: list[float],
) -> Derived:
    """Add the best differences and ratios. A difference is tried only between like spreads, or between dates."""
    columns, spreads = numbers.T.contiguous(), {i: find_bulk(numbers[:, i].numpy()).spread * units[i] for i in own}
    floors = {i: 1e-3 * _typical_size(columns[i], zeros[i]) for i in own}
    candidates: list[tuple[Any, ...]] = [(difference, a, b, 1.0, 0.0) for a, b in combinations(sorted(trends)[:16], 2)]
    for a, b in combinations(sorted(own), 2):
        if max(abs(zeros[a]), abs(zeros[b])) < 1e4:  # Beyond that, float32 would round their spread away.
            candidates.append((ratio, a, b, zeros[a], zeros[b], floors[b]))
        if spreads[b] / 10 < spreads[a] < spreads[b] * 10:
            factor = units[b] / units[a]
            shift = factor * zeros[b] - zeros[a]
            candidates.append((difference, a, b, factor, shift if abs(shift) < 1e4 else 0.0))

    def values(candidate: tuple[Any, ...], rows: int) -> Tensor:
        function, a, b, *constants = candidate
        return function(columns[a, :rows], columns[b, :rows], *constants)

    chosen = model.take_best(candidates, values, _MOST_CONTRASTS)
    differences, ratios = ([each[1:] for each in chosen if each[0] is kind] for kind in (difference, ratio))
    return replace(derived, differences=differences, ratios=ratios)


def _with_deviations(
    derived: Derived,
    model: _AdditiveModel,
    numbers: Tensor,
    zeros: dict[int, float],
    categories: np.ndarray,
    groups: list[int],
) -> tuple[Derived, list[Tensor]]:
    """Add the best deviations from a category's median, and also return their columns (n, 1) in this sample."""
    found: dict[tuple[int, int, float, float], Tensor] = {}
    for number, zero in [*zeros.items()][: _NUMBERS_TO_COMPARE if groups else 0]:
        zero = zero if abs(zero) < 100 else 0.0
        unit = _typical_size(numbers[:, number], zero) / 10
        values = on_log_scale(numbers[:, number], zero, unit).numpy()
        order = np.argsort(values)
        for category in groups:
            codes = categories[category]
            by_level, counts = order[np.argsort(codes[order], kind="stable")], np.bincount(codes)
            medians = values[by_level[(counts.cumsum() - counts // 2 - 1).clip(0)]]
            usual = (medians * counts + values[order[len(order) // 2]] / 2) / (counts + 0.5)
            found[number, category, zero, unit] = torch.from_numpy((values - usual[codes]).astype(values.dtype))
    chosen = model.take_best([*found], lambda each, rows: found[each][:rows], _MOST_DEVIATIONS)
    return replace(derived, deviations=chosen), [found[each][:, None] for each in chosen]


def _thresholds(numbers: np.ndarray, y: np.ndarray) -> list[tuple[int, float]]:
    """Find where a target jumps: where lines through the means of the rows on either side fail to meet."""
    rows, found = len(y), dict[tuple[int, float], float]()
    y = np.nan_to_num(y - np.nanmean(np.where(np.isnan(y).all(0), 0, y), axis=0))
    for number, column in enumerate(numbers.T):
        order = np.argsort(column, kind="stable")
        values = column[order].astype(np.float64)
        if len(edges := np.flatnonzero(np.diff(values)) + 1) < 2:
            continue
        sums, squares = (np.pad(np.cumsum(part, 0), ((1, 0), (0, 0))) for part in (y[order], y[order] ** 2))
        for k in sorted({max(rows // parts, 8) for parts in (256, 64, 16)}):
            at = edges[(edges >= 2 * k) & (edges <= rows - 2 * k)]
            before, after = at - 2 * k, at + 2 * k
            jumps = (2 * (sums[at + k] + sums[at - k]) - 3 * sums[at] - (sums[after] + sums[before]) / 2) / k
            variances = (squares[after] - squares[before]) / (4 * k) - ((sums[after] - sums[before]) / (4 * k)) ** 2
            scores = (abs(jumps) / np.sqrt(5 * (variances + y.var(0) / 10 + 1e-12) / k)).max(1)
            while len(at) and scores[best := scores.argmax()] > _SIGNIFICANT:
                low, high = values[at[best] - 1 : at[best] + 1]
                middle = float(np.float32(low / 2 + high / 2))
                key = number, middle if middle < high else float(low)
                found[key] = max(found.get(key, 0), scores[best])
                scores[abs(at - at[best]) < 2.5 * k] = 0
    return sorted(sorted(found, key=lambda key: -found[key])[:_MOST_THRESHOLDS])


def _pairs(model: _AdditiveModel, categories: np.ndarray, tried: list[int], outputs: int) -> list[tuple[int, int]]:
    """Choose the pairs of categories whose joint levels, or the frequencies of those, explain the residuals."""
    scores = {}
    for a, b in combinations(tried, 2):
        keys = categories[a] * (categories[b].max() + 1) + categories[b]
        _, cells, counts = np.unique(keys, return_inverse=True, return_counts=True)
        scores[a, b] = max(model.evidence(cells), model.evidence((2 * np.log2(counts)).astype(np.int64)[cells]))
    best = sorted((pair for pair in scores if scores[pair] > _SIGNIFICANT_PAIR), key=lambda pair: -scores[pair])
    return sorted(best[: 2 * _MOST_PAIRS // (1 + outputs)])
