"""Computes the target encodings and other tables of `DerivedColumns`, streaming over all the training rows.

| Table | Holds |
|---|---|
| `keys` | the pairs of levels that have a slot, in order |
| `medians` | each level's usual value, for each deviation |
| `folds`, `totals` | each slot's rows, and the sums of its standardised targets: by fold, and in all |
| `priors` | how many rows a slot needs before its own mean counts for half |
| `rows`, `gains`, `shares` | each slot's row of learned weights, or 0; and each such row's gain and frequency |

The means are smoothed as by Micci-Barreca (2001), with each column's prior weight from its variance between levels.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from lightning_kan.data.splits import FOLDS
from lightning_kan.models.derived import DerivedColumns, Tables
from lightning_kan.models.ordering import run_starts

Chunks = Callable[[], Iterable[tuple[Tensor, Tensor, Tensor]]]
"""Yields all the training rows, mixed: x, the standardised targets (n, outputs) with 0 for none, and weights (n)."""

_MOST_KEYS, _ROWS_TO_FIND_KEYS_IN = 1 << 21, 1 << 22
_VALUES_FOR_MEDIANS = 1 << 21
_STRONGEST_PRIOR, _STRONGEST_PRIOR_OF_WEIGHTS = 30, 200
_ROWS_FOR_HALF_GAIN, _LEAST_GAIN = 20, 0.15


def count_tables(columns: DerivedColumns, chunks: Chunks) -> None:
    """Fill all of `columns.tables`, in up to two passes."""
    if not columns.derived.all_levels:
        return
    if columns.derived.pairs or columns.derived.deviations:
        columns.tables |= _keys_and_medians(columns, chunks)
    folds = _sums_by_fold(columns, chunks)
    columns.tables |= {"folds": folds, "totals": folds.sum(2)}
    priors = torch.stack([_prior_weight(part) for part in _by_column(columns, folds)])
    categories = len(columns.derived.all_levels)
    chosen = [*columns.derived.tallied, *range(categories, len(priors))]
    columns.tables["priors"] = priors[chosen].clamp(max=_STRONGEST_PRIOR)
    columns.tables |= _learned_levels(columns, priors[:categories].clamp(max=_STRONGEST_PRIOR_OF_WEIGHTS))


def recount_tables(columns: DerivedColumns, chunks: Chunks) -> None:
    """Recompute the target encodings from a further fit's rows. A level that they lack keeps what it had."""
    if columns.derived.statistics:
        folds, earlier = _sums_by_fold(columns, chunks), columns.tables["totals"]
        totals = folds.sum(2)
        columns.tables |= {"folds": folds, "totals": torch.where(totals[:, :1] > 0, totals, earlier)}


def _keys_and_medians(columns: DerivedColumns, chunks: Chunks) -> Tables:
    """Return `keys` and `medians`. Of too many pairs of levels the first are kept, which favours the common ones."""
    derived, generator = columns.derived, torch.Generator().manual_seed(0)
    keys = [np.empty(0, np.int64)] * len(derived.pairs)
    sizes = [derived.all_levels[category] for _, category, _, _ in derived.deviations]
    # Each value lands in a random place of its level's row, which so holds a sample of them.
    held = np.full((sum(sizes), min(max(_VALUES_FOR_MEDIANS // max(sum(sizes), 1), 8), 1024)), np.nan, np.float32)
    rows = 0
    for x, _, _ in chunks():
        numbers, codes = columns.read(x)
        for pair, found in enumerate(columns.pair_keys(codes).numpy().T if keys else ()):
            if (room := _MOST_KEYS // len(keys) - len(keys[pair])) > 0:
                joined = _distinct(np.concatenate([keys[pair], found := found[found >= 0]]))
                if len(joined) > len(keys[pair]) + room:
                    joined = _distinct(np.concatenate([keys[pair], found[~np.isin(found, keys[pair])][:room]]))
                keys[pair] = joined
        if sizes:
            values, levels = columns.compared(columns.with_contrasts(numbers), codes)
            places = torch.randint(held.shape[1], levels.shape, generator=generator)
            held[levels.numpy(), places.numpy()] = values.numpy()
        if (rows := rows + len(x)) >= _ROWS_TO_FIND_KEYS_IN:
            break
    medians = [_smoothed_medians(part) for part in np.split(held, np.cumsum(sizes, dtype=int))[:-1]]
    all_keys = torch.from_numpy(np.concatenate([*keys, [np.iinfo(np.int64).max]]))
    return {"keys": all_keys, "medians": torch.from_numpy(np.concatenate([*medians, []])).float()}


def _smoothed_medians(held: np.ndarray) -> np.ndarray:
    """Return each row's median, drawn towards that of all. NaN marks no value, and row 0 is for unseen levels."""
    values, counts = np.sort(held[known := ~np.isnan(held)]), np.count_nonzero(known, axis=1)
    overall = np.nan_to_num(values[(len(values) - 1) // 2]) if len(values) else 0.0
    own = np.sort(held)[np.arange(len(held)), (counts - 1) // 2]
    weights = np.append(0, counts[1:]).astype(np.float32)
    return (np.nan_to_num(own) * weights + overall / 2) / (weights + 0.5)


def _distinct(keys: np.ndarray) -> np.ndarray:
    """`np.unique`, which would hash them before it sorts."""
    keys.sort()
    return keys[run_starts(keys)]


def _sums_by_fold(columns: DerivedColumns, chunks: Chunks) -> Tensor:
    """Return each slot's weight and target sums in each fold, as float32 (slots, 1 + outputs, folds)."""
    derived, levels = columns.derived, torch.tensor(columns.derived.all_levels)
    slots = int(levels.sum()) + len(columns.tables.get("keys", ()))
    sums = torch.zeros(1 + len(derived.outputs), slots * FOLDS, dtype=torch.float64)
    for x, targets, weights in chunks():
        later = (x[:, -1].long() - 1).clamp(min=0) // FOLDS * derived.ordered  # See `folds_by_keys`.
        places = columns.slots(columns.read(x)[1]) * FOLDS + (columns.folds(x) + later).clamp(max=FOLDS - 1)[:, None]
        for total, values in zip(sums, (weights, *(targets[:, derived.outputs].T * weights)), strict=True):
            total.index_add_(0, places.flatten(), values.double()[:, None].expand(places.shape).flatten())
    folds = sums.float().view(len(sums), slots, FOLDS).transpose(0, 1).contiguous()
    folds[levels.cumsum(0) - levels] = 0  # Unseen levels have nothing in common.
    return folds


def _by_column(columns: DerivedColumns, table: Tensor) -> tuple[Tensor, ...]:
    """Split a table of slots into those of each category and each pair."""
    derived, levels = columns.derived, columns.derived.all_levels
    sizes = list(levels)
    if derived.pairs:
        ends = torch.tensor([0] + [levels[a] * levels[b] for a, b in derived.pairs]).cumsum(0)
        sizes += torch.searchsorted(columns.tables["keys"], ends).diff().tolist()
    return table[: sum(sizes)].split(sizes)


def _prior_weight(folds: Tensor) -> Tensor:
    """Return the variance within the levels over that between them. Only products across folds measure the latter."""
    folds = folds.double()
    products = folds.sum(2).square() - folds.square().sum(2)
    pooled = (products / (folds[:, :1].sum(2) + 5).square()).sum(0)
    between = (pooled[1:].mean() / pooled[0].clamp(min=1e-9)).clamp(min=1e-9)
    return ((1 - between) / between).clamp(min=1).float()


def _learned_levels(columns: DerivedColumns, priors: Tensor) -> Tables:
    """Choose the levels that get embeddings. A gain grows with the rows, more slowly in an uninformative column."""
    levels = torch.tensor(columns.derived.all_levels)
    counts = columns.tables["totals"][: int(levels.sum()), 0]
    gains = counts / (counts + _ROWS_FOR_HALF_GAIN + priors.repeat_interleave(levels))
    # A column of few levels costs little, and in a small table may be all that there is.
    learned = (gains >= _LEAST_GAIN) | ((levels <= 64).repeat_interleave(levels) & (counts > 0))
    rows = max(float(part.sum()) for part in counts.split(levels.tolist()))
    none = torch.zeros(1, dtype=torch.float32)
    return {
        "rows": learned.cumsum(0) * learned,
        "gains": torch.cat([none, gains[learned]]),
        "shares": torch.cat([none, counts[learned] / max(rows, 1)]),
    }
