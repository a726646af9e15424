"""The fitted users or items, as they are served: their ids and factors, and a search for the best of them."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.jit import compiled, vectorised
from lightning_kan._core.partition import steps
from lightning_kan.data.ids import Ids
from lightning_kan.solvers import threads

_ROWS_AT_A_TIME, _QUERIES_AT_A_TIME, _RUN = 4096, 256, 64


class Barred(NamedTuple):
    """What each query may not get: the sorted rows `rows[first:end]`, for its pair in `spans` (queries, 2)."""

    spans: np.ndarray
    rows: np.ndarray


class Catalogue:
    def __init__(self, ids: Tensor, factors: Tensor) -> None:
        self.ids, self.factors = Ids.from_tensor(ids), factors
        self._array = factors.numpy()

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
        count = len(self._array) if among is None else len(among)
        rows, scores = np.full(shape := (len(queries), min(k, count)), -1), np.full(shape, -np.inf, np.float32)
        if cosine:
            queries = queries / np.linalg.norm(queries, axis=1, keepdims=True).clip(1e-30)
        excluded, is_alone = np.empty(0, np.int64) if excluded is None else excluded, len(queries) == 1
        for part in steps(count, _ROWS_AT_A_TIME * (64 if is_alone else 1)):
            block = self.vectors(chosen := part if among is None else among[part])
            numbers = np.arange(part.start, part.stop) if among is None else among[part]
            for some in steps(len(queries), _QUERIES_AT_A_TIME):
                if is_alone:  # A library's product costs more to call than this takes.
                    found = _products(block, queries[0])
                else:
                    found = torch.mm(torch.from_numpy(queries[some]), torch.from_numpy(block).T).numpy()
                if cosine:
                    found *= self._inverse_lengths[chosen]
                given = found, numbers, barred.spans[some], barred.rows, excluded, rows[some], scores[some]
                threads.spread(2 * found.size * (not is_alone), partial(_keep_best, *given))
        order = np.lexsort((rows, -scores))
        every = np.arange(len(rows))[:, None]
        return rows[every, order], scores[every, order]


@vectorised
def _products(block: np.ndarray, query: np.ndarray) -> np.ndarray:
    out, last = np.empty((1, len(block)), np.float32), len(block) - 1
    for row in range(0, len(block), 4):
        second, third, fourth = min(row + 1, last), min(row + 2, last), min(row + 3, last)
        a = b = c = d = np.float32(0)
        for j in range(len(query)):
            a, b = a + block[row, j] * query[j], b + block[second, j] * query[j]
            c, d = c + block[third, j] * query[j], d + block[fourth, j] * query[j]
        out[0, row], out[0, second], out[0, third], out[0, fourth] = a, b, c, d
    return out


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
