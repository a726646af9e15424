"""`Recommender`, the base of ALS and BPR: recommendations, similar items, new users and ranking metrics."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan._core.protocols import internal
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.errors import quoted
from lightning_kan.data.ids import Ids, as_id_column, trimmed
from lightning_kan.data.splits import SPELLINGS
from lightning_kan.solvers import checks
from lightning_kan.solvers.module import Solver
from lightning_kan.solvers.recommenders import ranking

if TYPE_CHECKING:
    from lightning_kan.solvers.recommenders.lists import Lists

_USERS_AT_A_TIME = 4096


class Recommender(Solver):
    """A matrix factorisation in which a pair's score is the dot product of its user's and its item's factors.

    `interactions` is always an `InteractionsDataModule` or its `path`. Tables of results are Arrow's, best first.
    """

    data_class = InteractionsDataModule
    _plans_by_entries = "interactions"
    shrinkable = "factors"

    def __init__(self) -> None:
        super().__init__()
        checks.whole_numbers(self.hparams, "factors", "k", "patience")
        checks.amounts(self.hparams, "regularization")
        checks.choice(self.hparams, "storage", "float32", "float16")

    @abstractmethod
    def _solve_users(self, lists: "Lists") -> Tensor:
        """Return the factors of users with these items, which stay fixed."""

    @property
    def user_factors(self) -> Tensor:
        return self.fitted["user_factors"]

    @property
    def item_factors(self) -> Tensor:
        return self.fitted["item_factors"]

    @property
    def user_ids(self) -> pa.Array:
        """The id of each row of `user_factors`."""
        return self._ids("user").take(slice(None))

    @property
    def item_ids(self) -> pa.Array:
        return self._ids("item").take(slice(None))

    def recommend(
        self, users: Any = None, k: int = 10, *, interactions: Any = None, filter_seen: bool = True
    ) -> pa.Table:
        """Return up to k rows of `user`, `rank`, `item` and `score` for each user: for those named, or for all.

        With `interactions`, the users are those in it. Their items there count as seen, and new users are folded in.
        """
        return pa.concat_tables(self.recommend_in_chunks(users, k, interactions=interactions, filter_seen=filter_seen))

    @internal
    def recommend_in_chunks(
        self, users: Any = None, k: int = 10, *, interactions: Any = None, filter_seen: bool = True
    ) -> Iterator[pa.Table]:
        """Yield the rows of `recommend`, for some users at a time."""
        checks.whole_numbers({"k": k}, "k")
        ids, lists = (self._ids("user"), None) if interactions is None else self._lists(interactions)
        chosen = np.arange(len(ids)) if users is None else _known(ids, users, "user")
        for part in steps(len(chosen), _USERS_AT_A_TIME) if len(chosen) else [slice(0, 0)]:
            names = ids.take(rows := chosen[part])
            fitted, barred = rows, [np.empty((2, 0), np.int64)]
            if lists is not None:
                fitted = self._fitted_rows(names)
                barred.append(_entries(np.stack([lists.starts[rows], lists.starts[rows + 1]], 1), lists.columns))
            factors = self.user_factors[fitted].float()
            if lists is not None and (new := fitted < 0).any():
                factors[torch.from_numpy(new)] = self._solve_users(lists.of(rows[new]))
            pairs = np.concatenate([*barred, self._seen(fitted)] if filter_seen else barred[:1], 1)
            yield self._table("user", names, "item", *self._best(factors, pairs, k))

    def similar_items(self, items: Any, k: int = 10) -> pa.Table:
        """Return up to k rows of `item`, `rank`, `similar` and `score`, the cosine of their factors, for each item."""
        checks.whole_numbers({"k": k}, "k")
        rows = _known(self._ids("item"), items, "item")
        factors = torch.nn.functional.normalize(self.item_factors[rows].float(), eps=1e-30)
        found = self._best(factors, np.stack([np.arange(len(rows)), rows]), k, cosine=True)
        return self._table("item", self._ids("item").take(rows), "similar", *found)

    def fold_in(self, interactions: Any) -> tuple[pa.Array, Tensor]:
        """Return the ids of the users in `interactions`, and factors from those alone. Unknown items are left out."""
        ids, lists = self._lists(interactions)
        parts = [self._solve_users(lists.take(part)) for part in steps(len(ids), _USERS_AT_A_TIME)]
        return ids.take(slice(None)), torch.cat(parts)

    def evaluate(self, interactions: Any, k: int = 10, *, part: str | None = None) -> dict[str, float]:
        """Return the mean `recall`, `map` and `ndcg` at k, on unfitted pairs of known users and items.

        With `part`, "val" or "test", only the pairs that the data marks or holds out as such count.
        """
        checks.whole_numbers({"k": k}, "k")
        ids, lists = self._lists(interactions, part)
        fitted = self._fitted_rows(ids.take(slice(None)))
        rows = np.flatnonzero((fitted >= 0) & (np.diff(lists.starts) > 0))
        seen, held, width = self._seen(fitted[rows]), lists.of(rows), len(self.item_factors)
        pairs = np.setdiff1d(held.entry_rows() * width + held.columns, seen[0] * width + seen[1])
        if not len(pairs):
            raise DataError(
                "there is no pair of a known user and a known item that the fit had not seen; hold some out"
            )
        best = self._best(self.user_factors[fitted[rows]], seen, k)[1]
        return ranking.quality(best.numpy(), *np.divmod(pairs, width))

    def predictions(self, data: InteractionsDataModule) -> Iterator[pa.Table]:
        """Yield each pair's `user`, `item` and `score`, which is empty if the user or the item is unknown."""
        for chunk in data.open_interactions().chunks():
            users, items = self._ids("user").find(chunk.users), self._ids("item").find(chunk.items)
            scores = [
                (self.user_factors[users[part]].float() * self.item_factors[items[part]].float()).sum(1)
                for part in steps(len(users), _USERS_AT_A_TIME)
            ]
            known = pa.array(torch.cat(scores).double().numpy(), mask=(users < 0) | (items < 0))
            yield pa.table({"user": trimmed(chunk.users), "item": trimmed(chunk.items), "score": known})

    def assess(self, data: InteractionsDataModule, part: str) -> dict[str, float]:
        return self.evaluate(data, self.hparams["k"], part=part if data.has_split else None)

    def findings(self) -> dict[str, float]:
        record = self.step_record
        return {} if record.best_step is None else {"best_val_ndcg": record.scores[-1]}

    def results(self) -> dict[str, Any]:
        return {
            "user_factors.npy": self.user_factors,
            "item_factors.npy": self.item_factors,
            "user_ids.csv": pa.table({"user": self.user_ids}),
            "item_ids.csv": pa.table({"item": self.item_ids}),
        }

    def pictures(self) -> dict[str, Any]:
        from lightning_kan.solvers import figures

        pictures = super().pictures()
        if self.step_record.best_step is not None:
            pictures["ndcg"] = figures.by_step(
                self.step_record.scores, f"validation NDCG at {self.hparams['k']}", type(self).__name__
            )
        return pictures

    def _ids(self, side: str) -> Ids:
        return Ids.from_tensor(self.fitted[f"{side}_ids"])

    def _fitted_rows(self, users: pa.Array) -> np.ndarray:
        """Return each user's row, or -1 for one of whom the fit saw no item."""
        spans = self.fitted["seen_spans"].numpy()[rows := self._ids("user").find(users)]
        return np.where(spans[:, 1] > spans[:, 0], rows, -1)

    def _seen(self, users: np.ndarray) -> np.ndarray:
        """Return the pairs (2, n) of a place in `users` and an item that the fit saw. A user of -1 has none."""
        spans = self.fitted["seen_spans"].numpy()[users] * (users >= 0)[:, None]
        return _entries(spans, self.fitted["seen_items"].numpy())

    def _best(self, factors: Tensor, barred: np.ndarray, k: int, *, cosine: bool = False) -> tuple[Tensor, Tensor]:
        who, what = torch.from_numpy(barred[:, np.argsort(barred[0], kind="stable")]).contiguous()
        items = self.item_factors
        return ranking.best_items(factors, items, (who, what), min(k, len(items)), cosine=cosine)

    def _table(self, subject: str, names: pa.Array, answer: str, scores: Tensor, items: Tensor) -> pa.Table:
        who, place = np.nonzero(items.numpy() >= 0)
        found, values = self._ids("item").take(items.numpy()[who, place]), scores.double().numpy()[who, place]
        return pa.table({subject: names.take(who), "rank": place + 1, answer: found, "score": values})

    def _lists(self, interactions: Any, part: str | None = None) -> tuple[Ids, "Lists"]:
        """Return the users in some interactions, and their lists of the fitted items."""
        from lightning_kan.solvers.recommenders.lists import sorted_lists

        data: InteractionsDataModule = self._open(interactions)
        opened = data.open_interactions()
        (users, items, _), fitted = opened.ids, self._ids("item")
        if not ((rows := fitted.find(items.take(slice(None)))) >= 0).any():
            some = quoted(fitted.take(slice(3)).to_pylist())
            raise DataError(f"{opened.origin} has no item of the fit, such as {some}; use the same ids")

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            for chunk in opened.numbered():
                known = (rows[chunk.items] >= 0) & (part is None or chunk.parts == SPELLINGS[part])
                yield chunk.users[known], rows[chunk.items[known]], chunk.weights[known]

        return users, sorted_lists(chunks, [(len(users), len(fitted))], 0, 1, on_disk=False)[0]


def _known(ids: Ids, given: Any, what: str) -> np.ndarray:
    if (column := as_id_column(given)).null_count:
        raise DataError(f"one of the {what}s is None; give ids")
    if ((rows := ids.find(column)) < 0).any():
        advice = "give their interactions, from which they are folded in" if what == "user" else "check the ids"
        raise DataError(f"the {what} {quoted(column.filter(rows < 0).to_pylist())} is not known; {advice}")
    return rows


def _entries(spans: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the pairs (2, n) of a span's number and each column within it."""
    counts = spans[:, 1] - spans[:, 0]
    who = np.repeat(np.arange(len(spans)), counts)
    return np.stack([who, columns[np.arange(len(who)) + (spans[:, 1] - counts.cumsum())[who]]])
