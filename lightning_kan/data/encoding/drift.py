"""Detects drift at prediction: columns that are far out of training's range, newly empty, or mostly unseen."""

import base64
import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_kan.data.encoding.categorical import Categorical, Placed
from lightning_kan.data.encoding.encoders import Feature, Numeric, OneHot, Ordinal, Timestamp
from lightning_kan.data.errors import described, quoted

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 2048
_GOLDEN = np.arange(_SAMPLE_ROWS) * (math.sqrt(5) - 1) / 2 % 1
# A value is far out beyond this many times the width of training's middle 90%, or this much nearer 0 than 95% of it.
_FAR = 5
# Rows that come together are often alike, so no event counts as rarer than this.
_LEAST_CHANCE = 0.1
# A count is no accident once its chance is below exp(-20), which takes at least 9 rows.
_EVIDENCE = 20
_FEWEST_ROWS = math.ceil(_EVIDENCE / -math.log(_LEAST_CHANCE))
_BITS_FOR_A_CATEGORY = 16
_FAR_OUT, _EMPTY, _UNSEEN = "Far out of range", "Newly empty", "Mostly unseen"


@dataclass(frozen=True)
class Profile:
    """What a feature's training rows looked like. Whatever is None is not checked.

    Attributes:
        empty: The share of missing cells.
        bounds: The 5% and 95% quantiles of the numbers other than 0, the distance beyond those that is far, and the
            magnitude below which one is far too small.
        novelty: The share of new rows in which an unseen category is to be expected (Good, 1953).
        rare: A Bloom filter, in base 64, of the categories that were seen but got no place of their own.
    """

    empty: float | None = None
    bounds: list[float] | None = None
    novelty: float | None = None
    rare: str = ""

    @classmethod
    def of_numbers(cls, sample: np.ndarray, *, are_dates: bool) -> "Profile":
        """The profile of values (n, k), with NaN for a gap. Later dates are expected, so they have no bounds."""
        gaps = np.isnan(sample)
        empty, values = np.count_nonzero(gaps) / max(gaps.size, 1), sample[~gaps & (sample != 0)]
        if are_dates or len(values) < _FEWEST_ROWS:
            return cls(empty)
        values = np.sort(values[spread(len(values), _SAMPLE_ROWS // 2)])
        edge = len(values) // 20
        low, high, small = float(values[edge]), float(values[-1 - edge]), float(np.sort(abs(values))[edge])
        width = high - low or max(abs(low), float(values[-1]) - float(values[0]))
        return cls(empty, [low, high, _FAR * width, small / _FAR])

    @classmethod
    def of_categories(cls, rows: Mapping[str, int], known: list[str] | None, *, are_dates: bool) -> "Profile":
        """The profile of so many `rows` of each category, of which the encoder keeps `known`, or else all."""
        counts = [count for spelling, count in rows.items() if spelling]
        empty, novelty = rows.get("", 0) / max(sum(rows.values()), 1), counts.count(1) / max(sum(counts), 1)
        if are_dates or novelty >= 0.5:
            return cls(empty)
        rare = set() if known is None else rows.keys() - {"", *known}
        bits = np.zeros(_BITS_FOR_A_CATEGORY * len(rare), bool)
        bits[[_hashed(spelling) % len(bits) for spelling in rare]] = True
        return cls(empty, None, novelty, base64.b64encode(np.packbits(bits).tobytes()).decode())

    @classmethod
    def implied_by(cls, feature: Feature) -> "Profile":
        """As much as an encoder itself shows, for a preprocessing that was stored with no profiles."""
        if isinstance(feature, Numeric):
            return cls(None if feature.gaps else 0.0)
        if isinstance(feature, Timestamp):
            return cls(None if feature.gap else 0.0)
        if feature.other if isinstance(feature, OneHot) else feature.novelty >= 0.5:
            return cls()
        return cls(None if "" in feature.known else 0.0, None, feature.novelty if isinstance(feature, Ordinal) else 0.0)

    def has_rare(self, spelling: str) -> bool:
        return bool(self.rare) and bool(self._bits[_hashed(spelling) % len(self._bits)])

    @cached_property
    def _bits(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(base64.b64decode(self.rare), np.uint8))


@dataclass
class _Share:
    """How many of a column's sampled cells are amiss in one way. `amiss` and `total` are scaled to all the rows."""

    amiss: float = 0
    total: float = 0
    sampled: int = 0
    example: object = None

    def add(self, amiss: int, total: int, weight: float, values_in_a_row: int = 1) -> None:
        self.amiss += weight * amiss
        self.total += weight * total
        self.sampled += total // values_in_a_row

    @property
    def share(self) -> float:
        return self.amiss / self.total if self.total else 0.0

    def exceeds(self, least: float, expected: float) -> bool:
        """Whether the share is above `least`, and too far above `expected` for chance, by Chernoff's bound."""
        share, chance = self.share, max(expected, _LEAST_CHANCE)
        if share <= max(least, chance):
            return False
        pairs = (share, chance), (1 - share, 1 - chance)
        return self.sampled * sum(seen * math.log(seen / usual) for seen, usual in pairs if seen > 0) > _EVIDENCE


class DriftCheck:
    """Compares one table with training's `profiles`, by feature: `add` what each encoder reads, and then `warn`."""

    def __init__(self, profiles: Mapping[str, Profile]) -> None:
        self._profiles = profiles
        self._shares: dict[tuple[str, str], _Share] = defaultdict(_Share)

    @staticmethod
    def can_judge(rows: int) -> bool:
        """Whether so many rows could give a warning at all."""
        return rows >= _FEWEST_ROWS

    def add(self, feature: Feature, read: np.ndarray | Placed | None) -> None:
        """Notes a chunk of a column: its values (n, k) or cells, or None if the encoder has no use for them."""
        if read is None:
            return
        if isinstance(read, Placed):
            assert isinstance(feature, OneHot | Ordinal)
            self._add_cells(feature.column, feature, self._profiles[feature.column], read)
        else:
            sample = read[spread(len(read), max(_SAMPLE_ROWS // read.shape[1], 128))]
            self._add_samples([feature.column], sample.reshape(1, -1), len(read) / len(sample), read.shape[1])

    def add_columns(self, names: Sequence[str], columns: Sequence[np.ndarray]) -> None:
        """As `add` for several features of one value at once, given their names and their values (n)."""
        rows = spread(count := len(columns[0]))
        samples = columns if len(rows) == count else [column[rows] for column in columns]
        self._add_samples(names, np.array(samples, np.float64), count / len(rows), 1)

    def warn(self, origin: str) -> None:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for (kind, name), seen in self._shares.items():
            if seen.share > 0.5 and (detail := _verdict(kind, seen, self._profiles[name])):
                found[kind][name] = detail
        if not found:
            return
        parts = [
            f"{kind}: {described({name: found[kind][name] for name in self._profiles if name in found[kind]})}."
            for kind in (_FAR_OUT, _EMPTY, _UNSEEN)
            if kind in found
        ]
        log.warning(
            "%s no longer looks like the training table, so its predictions may be poor. %s "
            "Check the units and spellings, or train on such rows.",
            *(origin, " ".join(parts)),
        )

    def _add_samples(self, names: Sequence[str], samples: np.ndarray, weight: float, size: int) -> None:
        """Notes the sampled values (features, m) of features that have `size` values in a row."""
        bounds = [self._profiles[name].bounds for name in names]
        low, high, far, small = np.array([each or [np.nan] * 4 for each in bounds]).T[:, :, None]
        # A unit does not change 0, and many columns hold little else.
        gaps, zeros = np.isnan(samples), samples == 0
        amiss = ((samples < low - far) | (samples > high + far)) & ~zeros
        tiny = (abs(samples) < small) & ~zeros
        # One tiny value over and over is a 0 that was rounded.
        first_tiny = samples[np.arange(len(names)), tiny.argmax(1), None]
        amiss |= tiny & (tiny & (samples != first_tiny)).any(1, keepdims=True)
        for i, name in enumerate(names):
            self._shares[_EMPTY, name].add(
                empty := int(np.count_nonzero(gaps[i])), total := gaps.shape[1], weight, size
            )
            if bounds[i] is not None:
                seen, count = self._shares[_FAR_OUT, name], int(np.count_nonzero(amiss[i]))
                seen.add(count, total - empty - int(np.count_nonzero(zeros[i])), weight, size)
                if count and seen.example is None:
                    seen.example = float(samples[i, amiss[i].argmax()])

    def _add_cells(self, name: str, feature: Categorical, profile: Profile, read: Placed) -> None:
        (distinct, indices, words), places = read
        sample = indices[spread(len(indices))]
        counts, weight = np.bincount(sample, minlength=len(distinct)), len(indices) / len(sample)
        has_gaps = feature.known[:1] == [""]  # They are sorted.
        empty, unseen, seen = int(counts[places == 0].sum()) * has_gaps, 0, self._shares[_UNSEEN, name]
        for index in np.flatnonzero((places < 0) & (counts > 0)).tolist():
            if not (spelling := feature.spell(distinct[index], words)):
                empty += int(counts[index])
            elif not profile.has_rare(spelling):
                unseen += int(counts[index])
                seen.example = distinct[index] if seen.example is None else seen.example
        self._shares[_EMPTY, name].add(empty, len(sample), weight)
        seen.add(unseen, len(sample) - empty, weight)


def _verdict(kind: str, seen: _Share, profile: Profile) -> str | None:
    """What to say of a column, or None if it is as training leads one to expect."""
    if kind == _FAR_OUT and profile.bounds is not None and seen.exceeds(0.5, 0.15):
        return (
            f"such as {seen.example:.4g}, where training had mostly {profile.bounds[0]:.4g} to {profile.bounds[1]:.4g}"
        )
    if kind == _EMPTY and (usual := profile.empty) is not None:
        # Gaps come in runs, so a column that has some must lack far more rows than if they fell by chance.
        if seen.exceeds(0.5 if usual < 0.05 else 1 - (1 - usual) / 10, usual ** (1 / 5)):
            return f"{seen.share:.0%} of the rows, against {usual:.0%}"
    elif kind == _UNSEEN and (usual := profile.novelty) is not None and seen.exceeds((1 + usual) / 2, usual):
        return f"{seen.share:.0%} of the rows, such as {quoted([seen.example])}"
    return None


def spread(count: int, most: int = _SAMPLE_ROWS) -> np.ndarray:
    """Up to `most` of so many places, evenly spread. Every n-th could follow a cycle in the table."""
    return np.arange(count) if count <= most else (_GOLDEN[:most] * count).astype(np.int64)


def _hashed(spelling: str) -> int:
    return zlib.crc32(spelling.encode(errors="replace"))
