"""Feature engineering for the `tabular` recipe: columns derived from x. Nothing here is learnt by gradient.

They are made in stages, each from the earlier ones:

| Stage | Adds |
|---|---|
| `read` | x's own numbers and codes; for each date its trend and cycles, and its day, weekday and hour as categories |
| `with_contrasts` | differences and ratios of two numbers |
| `with_deviations` | a number's distance from the median of its category |
| `with_thresholds` | whether a number is above a value at which the target jumps |
| `target_statistics` | target encoding (a smoothed mean) and the count of rows, for a category or a pair of them |
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_kan.data.encoding.encoders import DAY
from lightning_kan.data.splits import FOLDS
from lightning_kan.kan.backends import is_exporting

YEAR = 365.2425
MONDAY = 4  # The fifth of January, 1970.
FOLDS_KEPT = 0.75
_LEVELS_FORGOTTEN, _DAYS_FORGOTTEN = 0.01, 0.1
LARGEST = 1e30
FOLD_HASH = 1009

Tables = dict[str, Tensor]


@dataclass(frozen=True)
class Calendar:
    """The span of a date column, whose day and second are at `column` and the next in x.

    Attributes:
        first, days: The first day of the training rows, counted from 1970, and how many days they span.
        hourly: Whether their time of day varies.
    """

    column: int
    first: int
    days: int
    hourly: bool

    @property
    def seasonal(self) -> bool:
        """Whether to encode the season. With much less than a year, it would only repeat the trend."""
        return self.days >= 330

    @property
    def levels(self) -> list[int]:
        """The number of codes of the day, the weekday and the hour, for those of them that can vary."""
        return [self.days + 1, 7 + 1] * (self.days > 1) + [24 + 1] * self.hourly


@dataclass(frozen=True)
class Derived:
    """The list of columns to derive. A position among the numbers counts those of the earlier stages too.

    Attributes:
        features: The width of x. Where it has categories or dates, its last column is a training row's fold.
        numbers, codes: The columns of x that hold numbers, and categories.
        levels: How many codes each of the latter has, counting 0 for an unseen category.
        dates: Their trends follow x's own numbers, and their categories x's own codes.
        differences: `(a, b, factor, shift)` for `x[a] - factor * x[b] + shift`.
        ratios: `(a, b, zero_a, zero_b, floor)` for `(x[a] - zero_a) / (|x[b] - zero_b| + floor)`.
        deviations: `(number, category, zero, unit)`, which are compared on the scale `log(1 + |x - zero| / unit)`.
        thresholds: `(number, value)`.
        tallied, pairs: The categories, and pairs of them, that get target statistics.
        outputs: The outputs that those are of.
        ordered: Whether the folds follow each other in time, so that a row's statistics come from earlier ones.
    """

    features: int
    numbers: list[int]
    codes: list[int] = field(default_factory=list)
    levels: list[int] = field(default_factory=list)
    dates: list[Calendar] = field(default_factory=list)
    differences: list[tuple[int, int, float, float]] = field(default_factory=list)
    ratios: list[tuple[int, int, float, float, float]] = field(default_factory=list)
    deviations: list[tuple[int, int, float, float]] = field(default_factory=list)
    thresholds: list[tuple[int, float]] = field(default_factory=list)
    tallied: list[int] = field(default_factory=list)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    ordered: bool = False

    @classmethod
    def from_stored(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), dates=[Calendar(**date) for date in state["dates"]])

    @property
    def all_levels(self) -> list[int]:
        return self.levels + [count for date in self.dates for count in date.levels]

    @property
    def days(self) -> list[int]:
        """Which of the categories are days."""
        found, place = [], len(self.levels)
        for date in self.dates:
            found += [place] * (date.days > 1)
            place += len(date.levels)
        return found

    @property
    def statistics(self) -> int:
        """The number of columns of target statistics, which come last."""
        return (len(self.tallied) + len(self.pairs)) * (1 + len(self.outputs))

    @property
    def width(self) -> int:
        dated = sum(1 + date.hourly + 2 * date.seasonal for date in self.dates)
        made = len(self.differences) + len(self.ratios) + len(self.deviations) + len(self.thresholds)
        return len(self.numbers) + dated + made + self.statistics


class DerivedColumns(nn.Module):
    """Map x (n, features) to float32 numbers (n, width), and to the *slot* of each category's level (n, categories).

    In training a row's target encoding comes from a random part of the other folds, so that it never sees its own
    label, and no level has one exact value to be memorised by.

    Attributes:
        tables: What `target_encoding.py` has counted. They are no buffers, which half precision would round, and which
            workers would send to each other at every exchange.
        fixed: The numbers in `derived`, as tensors.
    """

    def __init__(self, derived: Derived) -> None:
        super().__init__()
        self.derived = derived
        self.tables: Tables = {}
        self.fixed = _fixed_tensors(derived)
        self._takes_all = len(derived.numbers) == derived.features

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"tables": self.stored_tables}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self.fixed["numbers"]).device
        self.tables, self.fixed = (
            {name: value.to(device) for name, value in held.items()} for held in (self.tables, self.fixed)
        )
        return self

    @property
    def stored_tables(self) -> Tables:
        """The tables for a checkpoint: all but the sums by fold, which only training needs."""
        return {name: value for name, value in self.tables.items() if name != "folds"}

    def load_tables(self, tables: Tables) -> None:
        self.tables = {name: value.to(self.fixed["numbers"].device) for name, value in tables.items()}

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        numbers, codes = self.read(x := x.to(torch.promote_types(x.dtype, torch.float32)))
        if self.training and self.derived.tallied:
            # The network must know what to do with a level that it has never seen, and above all with a later day.
            codes = codes * (torch.rand(codes.shape, device=x.device) >= self.fixed["forgotten"])
        numbers = self.with_thresholds(self.with_deviations(self.with_contrasts(numbers), codes))
        if self.derived.dates:  # Trends level off where the training rows end.
            numbers = numbers.maximum(self.fixed["lowest"]).minimum(self.fixed["highest"])
        if self.derived.statistics:
            numbers = torch.cat([numbers, self.target_statistics(x, codes).to(x.dtype)], 1)
        return numbers, codes + self.fixed["starts"]

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the numbers, and the int64 codes."""
        fixed = self.fixed
        if self._takes_all:
            return x, x[:, :0].long()
        trends, cycles, codes = [], [], [x.index_select(1, fixed["codes"]).long()]
        for date in self.derived.dates:
            day, second = x[:, date.column : date.column + 1], x[:, date.column + 1 : date.column + 2]
            trends.append(day - date.first + second / DAY)
            if date.days > 1:
                codes += [day.long() - (date.first - 1), (day.long() - MONDAY) % 7 + 1]
            if date.hourly:
                cycles.append(second / 3600)
                codes.append(cycles[-1].long().clamp(max=23) + 1)
            if date.seasonal:
                years = day / YEAR
                angle = (years - years.floor()) * (2 * math.pi)
                cycles += [angle.sin(), angle.cos()]
        numbers, all_codes = torch.cat([x.index_select(1, fixed["numbers"]), *trends, *cycles], 1), torch.cat(codes, 1)
        return numbers, torch.where(all_codes < fixed["levels"], all_codes.clamp(min=0), 0)

    def with_contrasts(self, numbers: Tensor) -> Tensor:
        parts, fixed = [numbers], self.fixed
        if self.derived.differences:
            a, b = (numbers.index_select(1, columns) for columns in fixed["differences"])
            parts.append(difference(a, b, *fixed["differences.values"]))
        if self.derived.ratios:
            a, b = (numbers.index_select(1, columns) for columns in fixed["ratios"])
            parts.append(ratio(a, b, *fixed["ratios.values"]))
        return torch.cat(parts, 1) if len(parts) > 1 else numbers

    def compared(self, numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return what each deviation measures, and the place of its level in the table `medians`."""
        fixed = self.fixed
        values = on_log_scale(numbers.index_select(1, fixed["deviations"][0]), *fixed["deviations.values"])
        return values, codes.index_select(1, fixed["deviations"][1]) + fixed["deviations.starts"]

    def with_deviations(self, numbers: Tensor, codes: Tensor) -> Tensor:
        if not self.derived.deviations:
            return numbers
        values, places = self.compared(numbers, codes)
        return torch.cat([numbers, values - self.tables["medians"][places]], 1)

    def with_thresholds(self, numbers: Tensor) -> Tensor:
        if not self.derived.thresholds:
            return numbers
        above = numbers.index_select(1, self.fixed["thresholds"][0]) > self.fixed["thresholds.values"]
        return torch.cat([numbers, above.to(numbers.dtype)], 1)

    def pair_keys(self, codes: Tensor) -> Tensor:
        """Return a number (n, pairs) that stands for a pair of columns and its two levels, or -1 if one is unseen."""
        a, b = (codes.index_select(1, columns) for columns in self.fixed["pairs"])
        return torch.where((a > 0) & (b > 0), self.fixed["pairs.starts"] + a * self.fixed["pairs.levels"] + b, -1)

    def slots(self, codes: Tensor) -> Tensor:
        """Return the slots in `totals` of every category, and then of every pair. That of an unseen level is empty."""
        slots = codes + self.fixed["starts"]
        if not self.derived.pairs:
            return slots
        keys, known = self.pair_keys(codes), self.tables["keys"]
        places = _first_not_below(known, keys)
        return torch.cat([slots, torch.where(known[places] == keys, places + sum(self.derived.all_levels), 0)], 1)

    def folds(self, x: Tensor) -> Tensor:
        """Return each row's fold (n), from 0. A row that no training loader has given one gets it from its values."""
        own = x.detach().float().contiguous().view(torch.int32).sum(1) % FOLD_HASH
        return torch.where(x[:, -1] > 0, x[:, -1].long() - 1, own) % FOLDS

    def target_statistics(self, x: Tensor, codes: Tensor) -> Tensor:
        slots = self.slots(codes).index_select(1, self.fixed["tallied"])
        if self.training and "folds" in self.tables:
            kept = torch.rand(len(x), FOLDS, device=x.device) < FOLDS_KEPT
            kept &= (torch.gt if self.derived.ordered else torch.ne)(self.folds(x)[:, None], self.fixed["folds"])
            by_fold = nn.functional.embedding(slots, self.tables["folds"].flatten(1)).view(len(x), -1, FOLDS)
            with torch.autocast(x.device.type, enabled=False):
                sums = (by_fold @ kept[:, :, None].float()).view(*slots.shape, -1)
            rows = sums[:, :, :1] / (FOLDS_KEPT * (1 - 1 / FOLDS))
        else:
            sums = self.tables["totals"][slots]
            rows = sums[:, :, :1]
        means = sums[:, :, 1:] / (sums[:, :, :1] + self.tables["priors"][:, None])
        return torch.cat([means, rows.log1p()], 2).flatten(1)


def difference(a: Tensor, b: Tensor, factor: Tensor | float, shift: Tensor | float) -> Tensor:
    return (a - b * factor + shift).clamp(-LARGEST, LARGEST)


def ratio(a: Tensor, b: Tensor, zero_a: Tensor | float, zero_b: Tensor | float, floor: Tensor | float) -> Tensor:
    return ((a - zero_a) / ((b - zero_b).abs() + floor)).clamp(-LARGEST, LARGEST)


def on_log_scale(x: Tensor, zero: Tensor | float, unit: Tensor | float) -> Tensor:
    return ((x - zero).abs() / unit).clamp(max=LARGEST).log1p() * (x - zero).sign()


def _first_not_below(ordered: Tensor, values: Tensor) -> Tensor:
    """`torch.searchsorted`, in a form that can be exported. The last of `ordered` must be above all the values."""
    if not is_exporting():
        return torch.searchsorted(ordered, values)
    places = torch.zeros_like(values)  # ONNX has no search, so this bisects.
    for power in reversed(range(len(ordered).bit_length())):
        further = (places + (1 << power)).clamp(max=len(ordered))
        places = torch.where(ordered[further - 1] < values, further, places)
    return places


def _fixed_tensors(derived: Derived) -> Tables:
    def whole(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device="cpu")

    def starts(sizes: Tensor) -> Tensor:
        return sizes.cumsum(0) - sizes

    levels = whole(derived.all_levels)
    fixed = {"numbers": whole(derived.numbers), "codes": whole(derived.codes), "levels": levels}
    fixed |= {"starts": starts(levels), "folds": whole(range(FOLDS))}
    fixed["tallied"] = whole(derived.tallied + [len(levels) + place for place in range(len(derived.pairs))])
    for name, positions in (("differences", 2), ("ratios", 2), ("deviations", 2), ("thresholds", 1), ("pairs", 2)):
        if parts := [*zip(*getattr(derived, name), strict=True)]:
            fixed[name] = whole(parts[:positions])
            fixed[f"{name}.values"] = torch.tensor(parts[positions:], dtype=torch.float32, device="cpu")
    if derived.deviations:
        fixed["deviations.starts"] = starts(levels[fixed["deviations"][1]])
    if derived.pairs:
        fixed["pairs.levels"] = levels[fixed["pairs"][1]]
        fixed["pairs.starts"] = starts(levels[fixed["pairs"]].prod(0))
    fixed["forgotten"] = torch.zeros(len(levels), dtype=torch.float32, device="cpu")
    fixed["forgotten"][derived.tallied] = _LEVELS_FORGOTTEN
    fixed["forgotten"][derived.days] = _DAYS_FORGOTTEN
    fixed["highest"] = torch.full((derived.width - derived.statistics,), math.inf, dtype=torch.float32, device="cpu")
    fixed["lowest"] = -fixed["highest"]
    for place, date in enumerate(derived.dates, len(derived.numbers)):
        fixed["lowest"][place], fixed["highest"][place] = 0, date.days
    return fixed
