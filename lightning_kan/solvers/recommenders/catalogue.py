"""The fitted users or items, as they are served: their ids and factors, and a search for the best of them."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import compiled, vectorised
from lightning_kan._core.partition import steps
from lightning_kan.data.ids import Ids
from lightning_kan.solvers import threads
from lightning_kan.solvers.recommenders.ranking import Barred

_ROWS_AT_A_TIME, _QUERIES_AT_A_TIME, _RUN = 4096, 256, 64
_MOST_SKETCHED_BYTES = 1 << 30
_NONE = np.empty(0, np.int64)


class Catalogue:
    def __init__(self, ids: Tensor, factors: Tensor) -> None:
        self.ids, self.factors = Ids.from_tensor(ids), factors
        self._array = factors.numpy()
        self._is_worth_a_sketch = factors.dtype == torch.float32 and factors.nbytes <= _MOST_SKETCHED_BYTES

    @cached_property
    def _sketch(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows rounded to bytes, in runs (runs, width, `_RUN`), and each row's unit (runs, `_RUN`)."""
        count, width = self.factors.shape
        codes, units = torch.zeros(count + -count % _RUN, width, dtype=torch.int8), torch.zeros(count + -count % _RUN)
        for part in steps(count, _ROWS_AT_A_TIME):
            units[part] = self.factors[part].abs().amax(1).clamp_(1e-30) / 127
            codes[part] = (self.factors[part] / units[part, None]).round_()
        return codes.view(-1, _RUN, width).mT.contiguous().numpy(), units.view(-1, _RUN).numpy()

    @cached_property
    def gram(self) -> Tensor:
        """The float64 sum of the rows' outer products."""
        return torch.stack([block.double().T @ block.double() for block in self.factors.split(1 << 14)]).sum(0)

    @cached_property
    def _inverse_lengths(self) -> np.ndarray:
        return (
            torch.cat([block.float().norm(dim=1) for block in self.factors.split(1 << 14)])
            .clamp_(1e-30)
            .pow_(-1)
            .numpy()
        )

    def vectors(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._array[rows].astype(np.float32, copy=False)

    def best(
        self,
        queries: np.ndarray,
        k: int,
        barred: Barred,
        *,
        excluded: np.ndarray | None = None,
        among: np.ndarray | None = None,
        cosine: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and scores (queries, k) of the best for float32 queries, with -1 and -inf where they run out.

        The sorted `excluded` rows are for no query. With `among`, only those distinct rows are scored.
        """
        if cosine:
            queries = queries / np.linalg.norm(queries, axis=1, keepdims=True).clip(1e-30)
        excluded = _NONE if excluded is None else excluded
        if len(queries) == 1 and among is None and not cosine and self._is_worth_a_sketch:
            found: tuple[np.ndarray, np.ndarray]
            found = _best_for_one(self._array, *self._sketch, queries[0], k, *barred, excluded)
            return found
        count = len(self._array) if among is None else len(among)
        rows, scores = np.full(shape := (len(queries), min(k, count)), -1), np.full(shape, -np.inf, np.float32)
        for part in steps(count, _ROWS_AT_A_TIME):
            block = torch.from_numpy(self.vectors(chosen := part if among is None else among[part]))
            numbers = np.arange(part.start, part.stop) if among is None else among[part]
            for some in steps(len(queries), _QUERIES_AT_A_TIME):
                products = torch.mm(torch.from_numpy(queries[some]), block.T).numpy()
                if cosine:
                    products *= self._inverse_lengths[chosen]
                given = products, numbers, barred.spans[some], barred.rows, excluded, rows[some], scores[some]
                threads.spread(2 * products.size, partial(_keep_best, *given))
        order = np.lexsort((rows, -scores))
        every = np.arange(len(rows))[:, None]
        return rows[every, order], scores[every, order]


@compiled
def _best_for_one(
    table: np.ndarray,
    codes: np.ndarray,
    units: np.ndarray,
    query: np.ndarray,
    k: int,
    spans: np.ndarray,
    barred: np.ndarray,
    excluded: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """One query waits on memory, so it reads the sketch, and scores only the rows that its rounding cannot rule out."""
    rows, scores = np.full((1, min(k, len(table))), -1), np.full((1, min(k, len(table))), -np.inf, np.float32)
    found, numbers, bounds = np.empty((1, _RUN), np.float32), np.empty(_RUN, np.int64), np.empty(_RUN, np.float32)
    slack = np.float32(0.51 * np.abs(query).sum())
    for run in range(len(codes)):
        if _bound(codes, units, run, query, slack, scores[0, 0], bounds):
            for j in range(_RUN):
                numbers[j] = row = run * _RUN + j
                is_open = row < len(table) and bounds[j] > scores[0, 0]
                found[0, j] = _product(table, row, query) if is_open else -np.inf
            _keep_best(found, numbers, spans, barred, excluded, rows, scores, 0, 1)
    order = rows[0].argsort()
    order = order[np.argsort(-scores[0][order], kind="mergesort")]
    return rows[:, order], scores[:, order]


@vectorised
def _bound(
    codes: np.ndarray, units: np.ndarray, run: int, query: np.ndarray, slack: float, worst: float, out: np.ndarray
) -> int:
    """Fill `out` with the most that each row of a run can score, and return how many may beat `worst`."""
    for j in range(_RUN):
        out[j] = slack
    for place in range(len(query)):
        weight = query[place]
        for j in range(_RUN):
            out[j] += np.float32(codes[run, place, j]) * weight
    better = 0
    for j in range(_RUN):
        out[j] *= units[run, j]
        better += out[j] > worst
    return better


@vectorised
def _product(table: np.ndarray, row: int, query: np.ndarray) -> np.float32:
    total = np.float32(0)
    for j in range(len(query)):
        total += table[row, j] * query[j]
    return total


@compiled
def _holds(ordered: np.ndarray, first: int, end: int, row: int) -> bool:
    while first < end:
        middle = (first + end) >> 1
        if ordered[middle] == row:
            return True
        first, end = (middle + 1, end) if ordered[middle] < row else (first, middle)
    return False


@compiled
def _keep_best(
    found: np.ndarray,
    numbers: np.ndarray,
    spans: np.ndarray,
    barred: np.ndarray,
    excluded: np.ndarray,
    all_rows: np.ndarray,
    all_scores: np.ndarray,
    share: int,
    shares: int,
) -> None:
    """Merge scores (queries, n) for the rows `numbers` into each query's heap, whose worst comes first."""
    for query in range(len(found) * share // shares, len(found) * (share + 1) // shares):
        rows, scores, line = all_rows[query], all_scores[query], found[query]
        for start in range(0, len(line), _RUN):
            run, worst, better = line[start : start + _RUN], scores[0], 0
            for j in range(len(run)):  # Most runs hold nothing of use, which vector instructions see at once.
                better += run[j] > worst
            for j in range(len(run) if better else 0):
                row, place = numbers[start + j], 0
                if not run[j] > scores[0] or _holds(barred, spans[query, 0], spans[query, 1], row):
                    continue
                if _holds(excluded, 0, len(excluded), row):
                    continue
                while 2 * place + 1 < len(scores):
                    child = 2 * place + 1
                    child += child + 1 < len(scores) and scores[child + 1] < scores[child]
                    if scores[child] >= run[j]:
                        break
                    rows[place], scores[place], place = rows[child], scores[child], child
                rows[place], scores[place] = row, run[j]
