"""Chooses the derived columns on a sample of the training rows.

An additive model of binned columns is fitted first. A candidate is taken if its own bins explain that model's residuals
far beyond chance, so a table in which nothing stands out gets none.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.sparse import csc_array
from scipy.special import logit
from torch import Tensor

from lightning_kan.data.encoding.encoders import Numeric, Ordinal, Timestamp
from lightning_kan.data.encoding.outliers import find_bulk
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.models.columns import count_distinct, is_wide
from lightning_kan.models.derived import Calendar, Derived, DerivedColumns, difference, on_log_scale, ratio
from lightning_kan.models.ordering import count_below, run_starts, sorted_columns, stable_order

_MOST_ROWS, _MOST_OUTPUTS, _MOST_DAYS = 32768, 8, 100_000
_BINS, _MANY_VALUES, _MANY_LEVELS = 32, 12, 8
# In deviations beyond chance. A pair needs fewer, since its weights stay near 0 where its levels are not alike.
_SIGNIFICANT, _SIGNIFICANT_PAIR = 4.0, 2.5
_MOST_CONTRASTS, _MOST_DEVIATIONS, _MOST_THRESHOLDS, _MOST_PAIRS, _MOST_TALLIED = 8, 6, 24, 16, 64
_NUMBERS_TO_CONTRAST, _NUMBERS_TO_COMPARE, _CATEGORIES_TO_COMBINE = 64, 16, 14
_CELLS_TO_TRY, _SHORTLIST = 20_000_000, 64
_CELLS_AT_A_TIME = 1 << 17


def choose_derived(x: Tensor, y: np.ndarray, numeric: bool, fitted: Preprocessing | None) -> Derived:
    """Choose what to derive from shuffled x (n, features) and y (n, outputs): 0 and 1 or z-scores, NaN for none."""
    derived, zeros, units = _layout(x, fitted)
    derived = replace(derived, ordered=bool(fitted and fitted.split and fitted.split.time_column))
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
    varied = [] if wide else np.flatnonzero(distinct > 1).tolist()
    bins = _binned(numbers.T[varied])
    telling = [i for i in _best_first(varied, model.evidence(bins)) if distinct[i] > _MANY_VALUES]
    model.fit([*bins], [*categories])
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
    spreads = torch.tensor([column.bulk().spread for column in sorted_columns(columns.numpy())], dtype=torch.float64)
    grid = torch.where(spreads > 0, spreads, 1.0).log2().floor().exp2() / 2**12
    parts = columns.split(1 + _CELLS_AT_A_TIME // max(len(grid), 1))
    return torch.cat([part.to(grid.dtype, copy=True).div_(grid).round_().mul_(grid).to(part.dtype) for part in parts])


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
        self._numeric, self._known, self._y = (
            numeric,
            np.ascontiguousarray(~np.isnan(y.T), np.float64),
            np.nan_to_num(y.T.copy()),
        )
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
        bins = bins.astype(np.intp, copy=False)
        for sums, residuals, curvatures in zip(self._sums, self._residuals, self._curvatures, strict=True):
            pull, weight = np.bincount(bins, residuals), np.bincount(bins, curvatures)
            if leave_one_out:
                pull, weight = pull[bins] - residuals, weight[bins] - curvatures
            steps = rate * (pull / (weight + 10 * curvatures.mean() + 1e-12)).clip(-2, 2)
            sums += steps if leave_one_out else steps.take(bins)
        self._update()

    def evidence(self, bins: np.ndarray) -> np.ndarray:
        """For each of the columns (k, n), return a z-score of how alike the first n residuals in the same bin are."""
        if (rows := bins.shape[1]) not in self._powers:
            residuals, curvatures = self._residuals[:, :rows], self._curvatures[:, :rows]
            powers = np.concatenate([residuals, squares := residuals**2, squares**2, curvatures]).T.copy()
            self._powers[rows] = powers, 10 * curvatures.mean(1) + 1e-12
        (powers, prior), scores, step = self._powers[rows], [np.empty(0)], 1 + _CELLS_AT_A_TIME // rows
        for start in range(0, len(bins), step):
            sums = _sums_by_bin(bins[start : start + step], powers)
            total, own, fourth, curvature = np.moveaxis(sums.reshape(*sums.shape[:2], 4, -1), 2, 0)
            weight = 1 / (curvature + prior)
            alike, variance = (weight * (total**2 - own)).sum((1, 2)), (weight**2 * (own**2 - fourth)).sum((1, 2))
            scores.append(alike / np.sqrt(np.maximum(2 * variance, 1e-12)))
        return np.concatenate(scores)

    def take_best(self, candidates: list[Any], values: Callable[[list[Any], int], Tensor], most: int) -> list[Any]:
        """Add the best candidates one by one. `values` gives the columns (k, n) of k of them, for so many rows."""
        (outputs, rows), chosen = self._y.shape, list[Any]()

        def blocks(rows: int) -> Iterator[np.ndarray]:
            step = 1 + _CELLS_AT_A_TIME // rows
            return (_binned(values(candidates[at : at + step], rows)) for at in range(0, len(candidates), step))

        if not candidates:
            return chosen
        if len(candidates) > _SHORTLIST:
            few = min(max(2048, _CELLS_TO_TRY // (len(candidates) * outputs)), rows)
            candidates = _best_first(candidates, np.concatenate([*map(self.evidence, blocks(few))]))[:_SHORTLIST]
        bins, left = np.concatenate([*blocks(rows)]), np.arange(len(candidates))
        while len(chosen) < most and (kept := (scores := self.evidence(bins[left])) >= _SIGNIFICANT).any():
            best = left[kept][scores[kept].argmax()]
            chosen.append(candidates[best])
            self.add(bins[best], 0.8)
            left = left[kept & (left != best)]
        return chosen

    def _update(self) -> None:
        fitted = self._sums if self._numeric else torch.from_numpy(self._sums).sigmoid().numpy()
        self._residuals = (self._y - fitted) * self._known
        self._curvatures = self._known if self._numeric else fitted * (1 - fitted) * self._known
        self._powers: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """What `evidence` sums and the weight of its prior, by the number of rows."""


def _best_first(candidates: list[Any], scores: np.ndarray) -> list[Any]:
    return [candidates[place] for place in np.argsort(-scores, kind="stable")]


def _sums_by_bin(bins: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum values (n, m) in the bins of each of the columns (k, n), to (k, bins, m). One product makes all the sums."""
    (columns, rows), width = bins.shape, int(bins.max()) + 1
    places = np.add(bins, width * np.arange(columns)[:, None], dtype=np.int32).T.ravel()
    starts = np.arange(0, bins.size + 1, columns, dtype=np.int32)
    one_hot = csc_array((np.ones(bins.size), places, starts), shape=(columns * width, rows))
    return (one_hot @ values).reshape(columns, width, -1)


def _binned(columns: Tensor) -> np.ndarray:
    """Return each value's bin among its column's quantiles, (k, n). Values that differ only by rounding share one."""
    values, bins = columns.contiguous().numpy(), np.empty(columns.shape, np.uint8)
    ordered = np.sort(values[:, :2048])
    edges = ordered[:, np.arange(1, _BINS) * ordered.shape[1] // _BINS]
    for place, own in enumerate(edges + (edges[:, -1:] - edges[:, :1]) * 1e-6):
        bins[place] = count_below(own, values[place])
    return bins


def _typical_size(values: Tensor, zero: float) -> float:
    sizes = np.sort((values - zero).abs().numpy())
    sizes = sizes[sizes > 1e-5 * abs(zero)]
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 1.0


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
    columns = numbers.T.contiguous()
    ordered = zip(own, sorted_columns(columns[own].numpy().T), strict=True)
    spreads = {i: column.bulk().spread * units[i] for i, column in ordered}
    floors = {i: 1e-3 * _typical_size(columns[i], zeros[i]) for i in own}
    candidates: list[tuple[Any, ...]] = [(difference, a, b, 1.0, 0.0) for a, b in combinations(sorted(trends)[:16], 2)]
    for a, b in combinations(sorted(own), 2):
        if max(abs(zeros[a]), abs(zeros[b])) < 1e4:  # Beyond that, float32 would round their spread away.
            candidates.append((ratio, a, b, zeros[a], zeros[b], floors[b]))
        if spreads[b] / 10 < spreads[a] < spreads[b] * 10:
            factor = units[b] / units[a]
            shift = factor * zeros[b] - zeros[a]
            candidates.append((difference, a, b, factor, shift if abs(shift) < 1e4 else 0.0))

    def values(some: list[tuple[Any, ...]], rows: int) -> Tensor:
        found = columns.new_empty(len(some), rows)
        for function in {each[0] for each in some}:
            alike = [(place, *each[1:]) for place, each in enumerate(some) if each[0] is function]
            places, a, b, *constants = zip(*alike, strict=True)
            operands = (columns[:, :rows].index_select(0, torch.tensor(side)) for side in (a, b))
            found.index_copy_(0, torch.tensor(places), function(*operands, *columns.new_tensor(constants)[:, :, None]))
        return found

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
        order = stable_order(values)
        for category in groups:
            codes = categories[category]
            by_level, counts = order[stable_order(codes[order])], np.bincount(codes)
            medians = values[by_level[(counts.cumsum() - counts // 2 - 1).clip(0)]]
            usual = (medians * counts + values[order[len(order) // 2]] / 2) / (counts + 0.5)
            found[number, category, zero, unit] = torch.from_numpy((values - usual[codes]).astype(values.dtype))

    def stacked(some: list[tuple[int, int, float, float]], rows: int) -> Tensor:
        return torch.stack([found[each][:rows] for each in some])

    chosen = model.take_best([*found], stacked, _MOST_DEVIATIONS)
    return replace(derived, deviations=chosen), [found[each][:, None] for each in chosen]


def _thresholds(numbers: np.ndarray, y: np.ndarray) -> list[tuple[int, float]]:
    """Find where a target jumps: where lines through the means of the rows on either side fail to meet."""
    rows, found = len(y), dict[tuple[int, float], float]()
    y = np.nan_to_num(y - np.nanmean(np.where(np.isnan(y).all(0), 0, y), axis=0))
    floor, powers = y.var(0)[:, None] / 10, np.concatenate([y.T, y.T**2])
    totals = np.zeros((len(powers), rows + 1), powers.dtype)
    sums, squares = np.split(totals, 2)
    for number, column in enumerate(np.ascontiguousarray(numbers.T)):
        order = stable_order(column)
        if len(edges := run_starts(values := column.take(order)).nonzero()[0][1:]) < 2:
            continue
        np.cumsum(powers.take(order, 1), 1, out=totals[:, 1:])
        for k in sorted({max(rows // parts, 8) for parts in (256, 64, 16)}):
            at = edges[edges.searchsorted(2 * k) : edges.searchsorted(rows - 2 * k, "right")]
            before, left, here, right, after = (sums.take(at + step * k, 1) for step in range(-2, 3))
            jumps = (2 * (right + left) - 3 * here - (after + before) / 2) / k
            variances = (squares.take(at + 2 * k, 1) - squares.take(at - 2 * k, 1)) / (4 * k)
            variances -= ((after - before) / (4 * k)) ** 2
            scores = (abs(jumps) / np.sqrt(5 * (variances + floor + 1e-12) / k)).max(0)
            while len(at) and scores[best := scores.argmax()] > _SIGNIFICANT:
                low, high = values[at[best] - 1 : at[best] + 1].tolist()
                middle = float(np.float32(low / 2 + high / 2))
                key = number, middle if middle < high else low
                found[key] = max(found.get(key, 0), scores[best])
                scores[abs(at - at[best]) < 2.5 * k] = 0
    return sorted(sorted(found, key=lambda key: -found[key])[:_MOST_THRESHOLDS])


def _pairs(model: _AdditiveModel, categories: np.ndarray, tried: list[int], outputs: int) -> list[tuple[int, int]]:
    """Choose the pairs of categories whose joint levels, or the frequencies of those, explain the residuals."""
    scores = {}
    for a, b in combinations(tried, 2):
        cells = _renumbered(categories[a] * (categories[b].max() + 1) + categories[b])
        frequencies = (2 * np.log2(np.bincount(cells))).astype(np.uint8)[cells]
        scores[a, b] = max(model.evidence(bins[None])[0] for bins in (cells, frequencies))
    best = sorted((pair for pair in scores if scores[pair] > _SIGNIFICANT_PAIR), key=lambda pair: -scores[pair])
    return sorted(best[: 2 * _MOST_PAIRS // (1 + outputs)])


def _renumbered(keys: np.ndarray) -> np.ndarray:
    """Return each key's place among the distinct ones."""
    if keys.max() < 4 * len(keys):
        return (np.bincount(keys) > 0).cumsum().take(keys) - 1
    order, places = stable_order(keys), np.empty_like(keys)
    places[order] = run_starts(keys[order]).cumsum() - 1
    return places
