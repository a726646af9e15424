"""The recommenders, with the calls of Ben Frederickson's `implicit`. Ids are a matrix's row and column numbers."""

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from scipy.sparse import csr_array, issparse
from sklearn.exceptions import NotFittedError

from lightning_kan import solvers
from lightning_kan.data import InteractionsDataModule
from lightning_kan.estimators.base import Estimator
from lightning_kan.solvers.recommenders.ranking import Barred

if TYPE_CHECKING:
    from lightning_kan.solvers.recommenders.catalogue import Catalogue

Ranked = tuple[np.ndarray, np.ndarray]
"""Ids and scores: (N) for one id, or (n, N) for several. Where there are too few, or the id is unknown, -1 and -inf."""


class _Recommender(Estimator):
    def _fit(self, kind: Any, user_items: Any) -> Self:
        data = InteractionsDataModule(_as_rows(user_items, "user_items"), dislikes=kind is solvers.ALS)
        with self._fitting() as seed:
            self.module_ = self._train(self._built(kind, seed=seed), data)
        return self

    @property
    def user_factors(self) -> np.ndarray:
        return self._catalogue("user").factors.numpy()

    @property
    def item_factors(self) -> np.ndarray:
        return self._catalogue("item").factors.numpy()

    def recommend(
        self,
        userid: Any,
        user_items: Any = None,
        N: int = 10,
        filter_already_liked_items: bool = True,
        filter_items: Any = None,
        recalculate_user: bool = False,
        items: Any = None,
    ) -> Ranked:
        """Return the best items for one user or several.

        Args:
            userid: A row of the fitted matrix, or an array of them.
            user_items: A sparse matrix with a row for each of those, whose items are left out. By default the fit's.
            N: The length of each list.
            filter_already_liked_items: Whether to leave those items out.
            filter_items: Items that nobody gets.
            recalculate_user: Whether to take the users' factors from `user_items`, so that they may be new.
            items: The only items to rank.
        """
        users, given = _as_ids(userid, "userid"), None
        if user_items is not None or recalculate_user:
            given = self._lines("item", user_items, len(users), "user_items")
        queries = self._queries("user", users, given if recalculate_user else None)
        if given is None:
            state = self.module_.fitted
            barred = Barred(state["seen_spans"].numpy().take(users, 0, mode="clip"), state["seen_items"].numpy())
        else:
            barred = Barred(given.indptr.repeat(2)[1:-1].reshape(-1, 2).astype(np.int64), given.indices)
        barred = barred if filter_already_liked_items else barred._replace(spans=0 * barred.spans)
        return self._best("item", userid, queries, N, barred, filter_items, items, cosine=False)

    def similar_items(
        self,
        itemid: Any,
        N: int = 10,
        recalculate_item: bool = False,
        item_users: Any = None,
        filter_items: Any = None,
        items: Any = None,
    ) -> Ranked:
        """Return the items nearest by cosine, which include the item itself. `item_users` has a row for each id."""
        ids = _as_ids(itemid, "itemid")
        given = self._lines("user", item_users, len(ids), "item_users") if recalculate_item else None
        return self._best("item", itemid, self._queries("item", ids, given), N, None, filter_items, items, cosine=True)

    def similar_users(self, userid: Any, N: int = 10, filter_users: Any = None, users: Any = None) -> Ranked:
        """Return the users nearest by cosine, who include the user."""
        queries = self._queries("user", _as_ids(userid, "userid"), None)
        return self._best("user", userid, queries, N, None, filter_users, users, cosine=True)

    def recalculate_user(self, userid: Any, user_items: Any) -> np.ndarray:
        """Return the factors of users from their rows alone: (factors) for one id, or (n, factors)."""
        ids = _as_ids(userid, "userid")
        found = self._queries("user", ids, self._lines("item", user_items, len(ids), "user_items"))
        return found if np.ndim(userid) else found[0]

    def recalculate_item(self, itemid: Any, item_users: Any) -> np.ndarray:
        """Return the factors of items from their rows of users alone."""
        ids = _as_ids(itemid, "itemid")
        found = self._queries("item", ids, self._lines("user", item_users, len(ids), "item_users"))
        return found if np.ndim(itemid) else found[0]

    def partial_fit_users(self, userids: Any, user_items: Any) -> Self:
        """Fold these users in, and serve them from now on. They may be new."""
        ids = _as_ids(userids, "userids")
        given = self._lines("item", user_items, len(ids), "user_items")
        state = self._with_factors("user", ids, self._queries("user", ids, given))
        spans, seen = torch.zeros(len(state["user_ids"]), 2, dtype=torch.int64), state["seen_items"]
        spans[: len(state["seen_spans"])] = state["seen_spans"]
        spans[ids] = torch.from_numpy(given.indptr.astype(np.int64)).unfold(0, 2, 1) + len(seen)
        seen = torch.cat([seen, torch.from_numpy(given.indices).to(seen.dtype)])
        self.module_.load_state_dict(state | {"seen_spans": spans, "seen_items": seen})
        return self

    def partial_fit_items(self, itemids: Any, item_users: Any) -> Self:
        """Fold these items in, and serve them from now on. They may be new. Only `user_items` marks them as seen."""
        ids = _as_ids(itemids, "itemids")
        self.module_.load_state_dict(self._with_factors("item", ids, self.recalculate_item(ids, item_users)))
        return self

    def _with_factors(self, side: str, ids: np.ndarray, factors: np.ndarray) -> dict[str, Any]:
        if ids.min() < 0:
            raise IndexError(f"the {side} {ids.min()} is negative; ids count from 0")
        held = self._catalogue(side).factors
        grown = torch.cat([held, held.new_zeros(max(ids.max() + 1 - len(held), 0), held.shape[1])])
        grown[ids] = torch.from_numpy(factors).to(held.dtype)
        return dict(self.module_.fitted) | {f"{side}_factors": grown, f"{side}_ids": torch.arange(len(grown))}

    def _catalogue(self, side: str) -> "Catalogue":
        if "module_" not in vars(self):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit")
        found: Catalogue = self.module_.catalogue(side)
        return found

    def _lines(self, across: str, matrix: Any, count: int, name: str) -> Any:
        rows, width = _as_rows(matrix, name), len(self._catalogue(across).ids)
        if rows.shape[0] != count or rows.shape[1] > width:
            raise ValueError(
                f"{name} is shaped {rows.shape}; give {count} row(s), one for each id, of {width} {across}s"
            )
        return rows

    def _queries(self, side: str, ids: np.ndarray, lines: Any) -> np.ndarray:
        """An unknown id's is NaN, which ranks nothing."""
        if lines is not None:
            from lightning_kan.solvers.recommenders.lists import Lists

            if not (np.isfinite(lines.data) & ((lines.data > 0) | isinstance(self, ALS))).all():
                raise ValueError("a weight is not finite, or is a dislike, which only ALS takes")
            lists = Lists(lines.indptr.astype(np.int64), lines.indices, lines.data.astype(np.float32))
            found: np.ndarray = self.module_.folded_in(side, lists).numpy()
            return found
        known = self._catalogue(side)
        if not (unknown := ids.view(np.uint64) >= len(known.ids)).any():
            return known.vectors(ids)
        if unknown.all():
            raise IndexError(f"the {side} {ids[0]} is not among the fit's {len(known.ids)}; fold it in from its row")
        return np.where(unknown[:, None], np.float32(np.nan), known.vectors(np.where(unknown, 0, ids)))

    def _best(
        self,
        side: str,
        asked: Any,
        queries: np.ndarray,
        count: int,
        barred: Any,
        without: Any,
        only: Any,
        *,
        cosine: bool,
    ) -> Ranked:
        known = self._catalogue(side)
        if count < 1:
            raise ValueError(f"N must be at least 1; got {count!r}")
        excluded, among = (None if each is None else np.unique(_as_ids(each, f"{side}s")) for each in (without, only))
        if among is not None and (among.view(np.uint64) >= len(known.ids)).any():
            raise IndexError(f"some of the {side}s to rank are not among the fit's {len(known.ids)}")
        barred = barred or Barred(np.zeros((len(queries), 2), np.int64), np.empty(0, np.int32))
        ids, scores = known.best(queries, count, barred, excluded=excluded, among=among, cosine=cosine)
        return (ids, scores) if np.ndim(asked) else (ids[0], scores[0])


class ALS(_Recommender):
    """Implicit-feedback alternating least squares. A negative entry is a dislike.

    Args:
        factors, regularization, confidence, method, storage, tolerance, memory: As for `solvers.ALS`.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Example:
        >>> user_items = csr_array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]])
        >>> ALS(2, regularization=0.1).fit(user_items).recommend(1, user_items[[1]], N=1)[0].tolist()
        [1]
    """

    def __init__(
        self,
        factors: int = 64,
        *,
        regularization: float = 3.0,
        confidence: float = 1.0,
        method: Literal["cg", "exact"] = "cg",
        storage: Literal["float32", "float16"] = "float32",
        tolerance: float = 1e-3,
        memory: int | str | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def fit(self, user_items: Any, y: None = None, *, show_progress: bool = False) -> Self:
        """Fit a sparse matrix of users by items. It prints nothing, whatever `show_progress` is."""
        return self._fit(solvers.ALS, user_items)


class BPR(_Recommender):
    """Bayesian personalised ranking.

    Args:
        factors, regularization, learning_rate, storage, tolerance, memory: As for `solvers.BPR`.
        max_steps, devices, accelerator, random_state: As for `KANClassifier`.

    Example:
        >>> user_items = csr_array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]])
        >>> BPR(2).fit(user_items).recommend(1, user_items[[1]], N=1)[0].tolist()
        [1]
    """

    def __init__(
        self,
        factors: int = 64,
        *,
        regularization: float = 0.005,
        learning_rate: float = 0.5,
        storage: Literal["float32", "float16"] = "float32",
        tolerance: float = 5e-4,
        memory: int | str | None = None,
        max_steps: int | None = None,
        devices: int | list[int] | str = 1,
        accelerator: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self._keep(locals())

    def fit(self, user_items: Any, y: None = None, *, show_progress: bool = False) -> Self:
        """Fit a sparse matrix of users by items. It prints nothing, whatever `show_progress` is."""
        return self._fit(solvers.BPR, user_items)


def _as_ids(given: Any, name: str) -> np.ndarray:
    ids = np.asarray([*given] if isinstance(given, set) else given).reshape(-1)
    if ids.dtype.kind not in "iu" and len(ids):
        raise ValueError(f"{name} must hold row or column numbers; got {ids.dtype}")
    return ids.astype(np.int64, copy=False)


def _as_rows(matrix: Any, name: str) -> Any:
    """Return a CSR matrix with sorted, distinct entries, none of them 0. The caller's is not changed."""
    if not issparse(matrix) and not np.ndim(matrix):
        raise ValueError(f"{name} must be a sparse matrix; got {matrix!r}")
    if (
        getattr(matrix, "format", None) == "csr"
        and matrix.ndim == 2
        and matrix.has_canonical_format
        and matrix.data.all()
    ):
        return matrix
    rows = csr_array(matrix if np.ndim(matrix) == 2 else np.reshape(matrix, (1, -1)), copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows
