"""Encodes raw records on any device, in a few operators for all columns. `EncodedShards.at` is the specification."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan.data.encoding.encoders import DAY, Numeric, Timestamp
from lightning_kan.data.encoding.scaling import CLIP, Scaling
from lightning_kan.data.io.manifest import Column
from lightning_kan.data.shards.encoding import EncodedShards

_TYPES = {"<f2": torch.float16, "<f4": torch.float32, "<i4": torch.int32, "<f8": torch.float64}


class Decoder:
    """Maps records, as int32 words (n, words), to float32 (n, width). It never waits for the device."""

    def __init__(self, shards: EncodedShards, device: torch.device) -> None:
        self._record, self._width, self._device = shards.records.dtype, shards.width, device
        self._scaling, self._gaps = self._put(shards.scaling), self._put(shards.gaps.T)
        runs = [np.arange(length) + np.array([[value], [column]]) for value, column, length in shards.runs]
        self._moves = self._put(np.concatenate([np.empty((2, 0), np.int64), *runs], 1))
        is_all = len(runs) == 1 and shards.runs[0, 2] == shards.width
        self._only_run = slice(shards.runs[0, 0], shards.runs[0, 0] + shards.width) if is_all else None
        constants = np.zeros(shards.width, np.float32)
        for span, values in shards.constants:
            constants[span] = values[0]
        self._start = self._put(constants)
        self._plan_text(shards)
        self._plan_exact(shards.uncompiled)

    def __call__(self, words: Tensor) -> Tensor:
        values = self._field(words, "values")
        if (run := self._only_run) is not None:
            return self._scores(values[:, run], self._scaling[:, run])
        x = self._start.repeat(len(words), 1)
        x.index_copy_(1, self._moves[1], self._scores(values, self._scaling).index_select(1, self._moves[0]))
        x.index_copy_(1, self._gaps[1], values.index_select(1, self._gaps[0]).isnan().float())
        if self._has_text:
            codes = self._field(words, "codes")
            x.index_copy_(1, self._lookups[2], self._looked_up[self._slots(codes, self._lookups)])
            columns = self._hot_columns[self._slots(codes, self._one_hots)]
            x.scatter_add_(1, columns.clamp(min=0), (columns >= 0).float())
        if self._sources.numel():
            self._write_exact(words, values, x)
        return x

    def _put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)

    def _field(self, words: Tensor, name: str) -> Tensor:
        kind, start = self._record.fields[name][:2]  # type: ignore[index]
        part = words[:, start // 4 : (start + kind.itemsize) // 4]
        if kind.base.itemsize == 8 or not kind.itemsize:  # A float64 must lie at a multiple of eight bytes.
            return part.flatten().clone().view(_TYPES[kind.base.str]).view(len(words), *kind.shape)
        return part.view(_TYPES[kind.base.str])

    @staticmethod
    def _scores(values: Tensor, scaling: Tensor) -> Tensor:
        return (values - scaling[0]).sub_(scaling[1]).mul_(scaling[2]).nan_to_num_(0.0).clamp_(-CLIP, CLIP)

    def _plan_text(self, shards: EncodedShards) -> None:
        """Joins the tables of all columns, so that one lookup serves them."""

        def joined(places: list[int], tables: list[np.ndarray], *more: list[int]) -> tuple[Tensor, np.ndarray]:
            starts = np.cumsum([1, *map(len, tables)])[:-1]  # A code of -1 takes a table's first entry.
            return self._put(np.array([places, starts, *more], np.int64)), np.concatenate([[], *tables])

        each = [
            (place, values[:, i], span.start + i)
            for place, span, values in shards.lookups
            for i in range(values.shape[1])
        ]
        self._lookups, values = joined([e[0] for e in each], [e[1] for e in each], [e[2] for e in each])
        self._one_hots, columns = joined([e[0] for e in shards.one_hots], [e[1] for e in shards.one_hots])
        self._looked_up, self._hot_columns = self._put(values.astype(np.float32)), self._put(columns.astype(np.int64))
        self._has_text = bool(each or shards.one_hots)

    @staticmethod
    def _slots(codes: Tensor, plan: Tensor) -> Tensor:
        return codes.index_select(1, plan[0]) + plan[1]

    def _plan_exact(self, features: list[tuple[Numeric | Timestamp, Column, slice]]) -> None:
        """Plans the values that need float64: those with outliers first, and then dates."""
        numbers = [each for each in features if isinstance(each[0], Numeric)]
        self._dates = [(feature, span.start) for feature, _, span in features if isinstance(feature, Timestamp)]
        columns = [column for _, column, _ in numbers + [each for each in features if isinstance(each[0], Timestamp)]]
        narrow = self._record["values"].shape[0]
        places = [column.start + narrow * column.wide + i for column in columns for i in range(column.size)]
        units = [pair for column in columns for pair in zip(column.scale, column.offset, strict=True)]
        self._sources, self._units = self._put(np.array(places, np.int64)), self._put(np.reshape(units, (-1, 2)).T)
        scalings = [feature.scaling(span.start) for feature, _, span in numbers if isinstance(feature, Numeric)]
        joined = Scaling.joined(scalings) if scalings else None
        self._exact = None if joined is None else [self._put(part.ravel()) for part in joined]
        lacking = np.flatnonzero(joined.gap_columns >= 0) if joined is not None else np.empty(0, np.int64)
        self._lacking = self._put(lacking)

    def _write_exact(self, words: Tensor, values: Tensor, x: Tensor) -> None:
        stored = torch.cat([values, self._field(words, "wide")], 1) if "wide" in (self._record.names or ()) else values
        given = stored.index_select(1, self._sources).double() * self._units[0] + self._units[1]
        numbers, dates = given.split([given.shape[1] - len(self._dates), len(self._dates)], 1)
        if self._exact is not None:
            mean, divisor, reach, tailed, single, columns, gap_columns = self._exact
            scores = ((torch.where(single, numbers.float(), numbers) - mean) / divisor).nan_to_num(0.0)
            tails = (scores.abs() - reach).clamp(min=0).log1p().log1p() * scores.sign()
            scores = torch.where(tailed, scores.clamp(-reach, reach) + tails, scores).clamp(-CLIP, CLIP)
            x.index_copy_(1, columns, scores.float())
            x.index_copy_(1, gap_columns[self._lacking], numbers.index_select(1, self._lacking).isnan().float())
        for (feature, start), seconds in zip(self._dates, dates.T, strict=True):
            filled = seconds.nan_to_num(feature.usual)
            x[:, start], x[:, start + 1] = filled.div(DAY, rounding_mode="floor"), filled.remainder(DAY)
            if feature.gap:
                x[:, start + 2] = seconds.isnan()
