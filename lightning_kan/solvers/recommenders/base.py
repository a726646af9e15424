"""`Recommender`, the base of ALS and BPR: recommendations, similar items, new users and ranking metrics."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_kan._core.ahead import mapped_ahead
from lightning_kan._core.partition import even_part, steps
from lightning_kan._core.protocols import internal
from lightning_kan.data import DataError, InteractionsDataModule
from lightning_kan.data.errors import quoted
from lightning_kan.data.ids import Ids, as_arrow, as_id_column, distinct, trimmed
from lightning_kan.data.interactions_module import Interactions
from lightning_kan.data.splits import SPELLINGS
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.spill import Spool
from lightning_kan.solvers import checks
from lightning_kan.solvers.module import Solver
from lightning_kan.solvers.recommenders import ranking
from lightning_kan.solvers.recommenders.on_devices import searches_on
from lightning_kan.solvers.recommenders.ranking import Barred

if TYPE_CHECKING:
    from lightning_kan.solvers.recommenders.catalogue import Catalogue
    from lightning_kan.solvers.recommenders.lists import Lists

log = logging.getLogger(__name__)

_USERS_AT_A_TIME = 4096
_OTHER = {"user": "item", "item": "user"}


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
        self._catalogues: dict[str, Catalogue] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_catalogues": {}}

    @abstractmethod
    def _solve_items(self, lists: "Lists") -> Tensor:
        """Return the factors of items with these users, who stay fixed."""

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
        self,
        users: Any = None,
        k: int = 10,
        *,
        interactions: Any = None,
        filter_seen: bool = True,
        exclude: Any = None,
        candidates: Any = None,
        devices: Any = None,
        share: tuple[int, int] = (0, 1),
    ) -> pa.Table:
        """Return up to k rows of `user`, `rank`, `item` and `score` for each user: for those named, or for all.

        With `interactions`, the users are those in it. Their items there count as seen, and new users are folded in.
        Nobody gets the items in `exclude`, and with `candidates` only those are ranked. An unknown user gets no rows,
        and a warning; if all are unknown, it raises DataError.

        `devices`, a number of GPUs or a list such as `["cuda:1"]`, split the users among them. By default the CPU's
        threads do. With `share=(rank, ranks)`, only that rank's run of the users is served.
        """
        options = {"filter_seen": filter_seen, "exclude": exclude, "candidates": candidates}
        tables = [
            *self.recommend_in_chunks(users, k, interactions=interactions, devices=devices, share=share, **options)
        ]
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables)

    @internal
    def recommend_in_chunks(
        self,
        users: Any = None,
        k: int = 10,
        *,
        interactions: Any = None,
        filter_seen: Any = True,
        exclude: Any = None,
        candidates: Any = None,
        devices: Any = None,
        share: tuple[int, int] = (0, 1),
    ) -> Iterator[pa.Table]:
        """Yield the rows of `recommend`, for some users at a time."""
        checks.whole_numbers({"k": k}, "k")
        known, items = self.catalogue("user"), self.catalogue("item")
        ids, lists = (known.ids, None) if interactions is None else self._lists(interactions)
        chosen = np.arange(len(ids)) if users is None else _known(ids, users, "user")
        if not 0 <= share[0] < share[1]:
            raise ValueError(f"share is {share}; give a rank and the number of ranks, such as (0, 2)")
        chosen = chosen if share[1] == 1 else chosen[even_part(len(chosen), *share[::-1])]
        limits = _limits(items.ids, exclude, candidates, "item")
        searches = [partial(items.best, **limits)] if devices is None else searches_on(devices, items.factors, **limits)

        def serve(turn: tuple[slice, Any]) -> pa.Table:
            rows, search = chosen[turn[0]], turn[1]
            fitted = rows if lists is None else self._fitted_rows(ids.take(rows))
            factors, barred = known.vectors(fitted), self._barred(fitted, is_on=filter_seen)
            if lists is not None:
                if (new := fitted < 0).any():
                    factors[new] = self._solve_users(lists.of(rows[new])).numpy()
                barred = _with_lists(barred, lists.of(rows), len(items.ids)) if filter_seen else barred
            return _table("user", ids, rows, "item", items.ids, *search(factors, k, barred))

        turns = zip(steps(len(chosen), _USERS_AT_A_TIME) if len(chosen) else [slice(0, 0)], cycle(searches))
        yield from map(serve, turns) if len(searches) == 1 else mapped_ahead(serve, turns, len(searches))

    def similar_items(self, items: Any, k: int = 10, *, exclude: Any = None, candidates: Any = None) -> pa.Table:
        """Return up to k rows of `item`, `rank`, `similar` and `score`, the cosine of their factors, for each item."""
        return self._similar("item", items, k, exclude, candidates)

    def similar_users(self, users: Any, k: int = 10, *, exclude: Any = None, candidates: Any = None) -> pa.Table:
        """Return up to k rows of `user`, `rank`, `similar` and `score`, the cosine of their factors, for each user."""
        return self._similar("user", users, k, exclude, candidates)

    def fold_in(self, interactions: Any) -> tuple[pa.Array, Tensor]:
        """Return the ids of the users in `interactions`, and factors from those alone. Unknown items are left out."""
        ids, lists = self._lists(interactions)
        return ids.take(slice(None)), self.folded_in("user", lists)

    def with_items(self, interactions: Any) -> Self:
        """Return a copy that also serves the new items in `interactions`, folded in from their known users there.

        The copy's checkpoint serves too, but does not resume.
        """
        (ids, lists), known, state = self._lists(interactions, side="item"), self.catalogue("item"), dict(self.fitted)
        new = np.flatnonzero((known.ids.find(ids.take(slice(None))) < 0) & (np.diff(lists.starts) > 0))
        if not len(new):
            raise DataError("the interactions hold no new item that has a known user, so there is none to add")
        names, lists = ids.take(new), lists.of(new)
        joined = Ids.union([known.ids, Ids(distinct(names)[0])])
        old_rows, new_rows = joined.find(known.ids.take(slice(None))), joined.find(names)
        factors = known.factors.new_empty(len(joined), known.factors.shape[1])
        factors[old_rows], factors[new_rows] = known.factors, self.folded_in("item", lists).to(factors.dtype)
        who, what = ranking.entries(*self._barred(np.arange(users := len(self.user_factors))))
        pairs = np.append(who, lists.columns), np.append(old_rows[what], new_rows[lists.entry_rows()])
        spans, seen = _by_query(*pairs, users, len(joined))
        state |= {"item_ids": joined.to_tensor(), "item_factors": factors, "seen_spans": torch.from_numpy(spans)}
        (twin := copy.copy(self)).load_state_dict(
            state | {"seen_items": torch.from_numpy(seen).to(state["seen_items"].dtype)}
        )
        return twin

    @internal
    def folded_in(self, side: str, lists: "Lists") -> Tensor:
        solve = self._solve_users if side == "user" else self._solve_items
        return torch.cat([solve(lists.take(part)) for part in steps(len(lists), _USERS_AT_A_TIME)])

    @internal
    def catalogue(self, side: str) -> "Catalogue":
        state, held = self.fitted, self._catalogues.get(side)
        if held is None or held.factors is not state[f"{side}_factors"] or self._driver is not None:
            from lightning_kan.solvers.recommenders.catalogue import Catalogue

            self._catalogues[side] = held = Catalogue(state[f"{side}_ids"], state[f"{side}_factors"])
        return held

    def evaluate(self, interactions: Any, k: int = 10, *, part: str | None = None) -> dict[str, float]:
        """Return the mean `recall`, `map` and `ndcg` at k, on unfitted pairs of known users and items.

        With `part`, "val" or "test", only the pairs that the data marks or holds out as such count.
        """
        checks.whole_numbers({"k": k}, "k")
        ids, lists = self._lists(interactions, part)
        fitted = self._fitted_rows(ids.take(slice(None)))
        rows = np.flatnonzero((fitted >= 0) & (np.diff(lists.starts) > 0))
        barred, held, width = self._barred(fitted[rows]), lists.of(rows), len(self.item_factors)
        seen = ranking.entries(*barred)
        pairs = np.setdiff1d((held.entry_rows() * width + held.columns)[held.weights > 0], seen[0] * width + seen[1])
        if not len(pairs):
            raise DataError(
                "there is no pair of a known user and a known item that the fit had not seen; hold some out"
            )
        best = self.catalogue("item").best(self.catalogue("user").vectors(fitted[rows]), k, barred)[0]
        return ranking.quality(best, *np.divmod(pairs, width))

    def predictions(self, data: InteractionsDataModule) -> Iterator[pa.Table]:
        """Yield each pair's `user`, `item` and `score`, which is empty if the user or the item is unknown."""
        for chunk in self._opened(data).chunks():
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
        return self.catalogue(side).ids

    def _fitted_rows(self, users: pa.Array) -> np.ndarray:
        """Return each user's row, or -1 for one of whom the fit saw no item."""
        spans = self.fitted["seen_spans"].numpy()[rows := self._ids("user").find(users)]
        return np.where(spans[:, 1] > spans[:, 0], rows, -1)

    def _barred(self, users: np.ndarray, *, is_on: bool = True) -> Barred:
        """Return the items that the fit saw for each user. A user of -1 has none."""
        spans = self.fitted["seen_spans"].numpy().take(users, 0) * (users[:, None] >= (0 if is_on else np.inf))
        return Barred(spans, self.fitted["seen_items"].numpy())

    def _similar(self, side: str, given: Any, k: int, exclude: Any, candidates: Any) -> pa.Table:
        checks.whole_numbers({"k": k}, "k")
        known = self.catalogue(side)
        rows, limits = _known(known.ids, given, side), _limits(known.ids, exclude, candidates, side)
        itself = Barred(np.arange(len(rows))[:, None] + [0, 1], rows)
        found = known.best(known.vectors(rows), k, itself, cosine=True, **limits)
        return _table(side, known.ids, rows, "similar", known.ids, *found)

    def _opened(self, data: InteractionsDataModule) -> Interactions:
        opened, shape = data.open_interactions(), (len(self.user_factors), len(self.item_factors))
        if opened.shape == shape[::-1] != shape:
            raise DataError(
                f"{opened.origin} is shaped {opened.shape}, but the fit had {shape} users by items; transpose it"
            )
        return opened

    def _lists(self, interactions: Any, part: str | None = None, side: str = "user") -> tuple[Ids, "Lists"]:
        """Return the users in some interactions, and their lists of the fitted items; or the other way round."""
        from lightning_kan.solvers.recommenders.dealing import Pairs
        from lightning_kan.solvers.recommenders.lists import Triples, sorted_lists

        opened, own, other = self._opened(self._open(interactions)), int(side == "item"), _OTHER[side]
        with ExitStack() as stack:
            pairs, chosen = Pairs(opened, Communicator(), stack), Spool[Triples](stack)
            subjects, others, fitted = pairs.ids[own].own, pairs.ids[1 - own].own, self._ids(other)
            if not ((rows := fitted.find(others.take(slice(None)))) >= 0).any():
                some = quoted(fitted.take(slice(3)).to_pylist())
                raise DataError(f"{opened.origin} has no {other} of the fit, such as {some}; use the same ids")
            for chunk in pairs.chunks():
                known = (rows[chunk[1 - own]] >= 0) & (part is None or chunk.parts == SPELLINGS[part])
                chosen.add((chunk[own][known], rows[chunk[1 - own][known]], chunk.weights[known]))
            return subjects, sorted_lists(chosen, len(subjects), len(fitted), on_disk=False)


def _known(ids: Ids, given: Any, what: str) -> np.ndarray:
    """Return the rows of those ids that are known. Raises DataError if none is."""
    if type(given) is int and (row := ids.row_of(given)) >= 0:  # A service's usual call.
        return np.array([row])
    if (column := as_id_column(given)).null_count:
        raise DataError(f"one of the {what}s is None; give ids")
    if (rows := ids.find(column)).min(initial=0) >= 0:
        return rows
    advice = "give their interactions, from which they are folded in"
    complaint = f"the {what} {quoted(column.filter(rows < 0).to_pylist())} is not known"
    if (rows < 0).all():
        raise DataError(f"{complaint}; {advice}")
    log.warning("%s, and is left out (%d in all); %s", complaint, np.count_nonzero(rows < 0), advice)
    return rows[rows >= 0]


def _limits(ids: Ids, exclude: Any, candidates: Any, what: str) -> dict[str, Any]:
    excluded = None if exclude is None else np.unique(ids.find(as_id_column(exclude).drop_null()))
    return {"excluded": excluded, "among": None if candidates is None else np.unique(_known(ids, candidates, what))}


def _table(
    subject: str, ids: Ids, rows: np.ndarray, answer: str, known: Ids, best: np.ndarray, scores: np.ndarray
) -> pa.Table:
    who, place = (best >= 0).nonzero()
    columns = (
        ids.take(rows[who]),
        as_arrow(place + 1),
        known.take(best[who, place]),
        as_arrow(scores[who, place].astype(float)),
    )
    return pa.Table.from_arrays(columns, (subject, "rank", answer, "score"))


def _with_lists(barred: Barred, lists: "Lists", width: int) -> Barred:
    who, what = ranking.entries(*barred)
    return Barred(*_by_query(np.append(who, lists.entry_rows()), np.append(what, lists.columns), len(lists), width))


def _by_query(who: np.ndarray, what: np.ndarray, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `ranking.entries`. Each span is sorted."""
    who, what = np.divmod(np.unique(who * width + what), width)
    return who.searchsorted(np.arange(count)[:, None] + [0, 1]), what
