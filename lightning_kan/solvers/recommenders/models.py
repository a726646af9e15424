"""`ALS` and `BPR`: the LightningModules, and how each folds in new users."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan._core.partition import steps
from lightning_kan.solvers import checks
from lightning_kan.solvers.engine import Engine
from lightning_kan.solvers.recommenders import plain
from lightning_kan.solvers.recommenders.base import Recommender

if TYPE_CHECKING:
    from lightning_kan.solvers.recommenders.catalogue import Catalogue
    from lightning_kan.solvers.recommenders.lists import Lists

_EPOCHS_TO_FOLD_IN = 100


class ALS(Recommender):
    """Implicit-feedback matrix factorisation by alternating least squares (Hu, Koren and Volinsky, 2008).

    Over all pairs it minimises `c (p - x.y)^2`, plus `regularization` times the factors' sum of squares. A seen pair
    has `p = 1` and `c = 1 + confidence * weight`, and any other `p = 0` and `c = 1`. A dislike has `p = 0` and
    `c = 1 + confidence * |weight|`.
    The result is `user_factors` (users, factors) and `item_factors` (items, factors).

    Args:
        factors: The length of each user's and each item's vector.
        regularization: The strength of the penalty.
        confidence: What a unit of weight adds to a pair's confidence.
        method: "cg" takes a few conjugate-gradient steps on each row, and "exact" solves for it.
        cg_steps: The number of those steps.
        storage: The type in which the factors are kept. The arithmetic is float32.
        k: The cut-off of the ranking metrics: recall, MAP and NDCG at k.
        patience: With held-out pairs and no limit given, stop after this many steps without a better NDCG.
        seed: Seeds the initialisation. By default that of `seed_everything`, or 0.
        tolerance: Stop once the objective falls by less than this share of itself in a step.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_kan.data import InteractionsDataModule
        >>> seen = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]]).to_sparse()  # Users by items.
        >>> model, data = ALS(factors=2, regularization=0.1), InteractionsDataModule(seen)
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, data)
        >>> model.recommend(users=[1], k=1)["item"].to_pylist()
        [1]
    """

    budget = 200

    def __init__(
        self,
        factors: int = 64,
        *,
        regularization: float = 3.0,
        confidence: float = 1.0,
        method: Literal["cg", "exact"] = "cg",
        cg_steps: int = 3,
        storage: Literal["float32", "float16"] = "float32",
        k: int = 10,
        patience: int = 5,
        seed: int | None = None,
        tolerance: float = 1e-3,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        super().__init__()
        checks.amounts(self.hparams, "confidence")
        checks.choice(self.hparams, "method", "cg", "exact")
        checks.whole_numbers(self.hparams, "cg_steps")

    @staticmethod
    def engine_class() -> type[Engine]:
        from lightning_kan.solvers.recommenders.als import ALSEngine

        return ALSEngine

    def _solve_users(self, lists: "Lists") -> Tensor:
        return self._solve_against(self.catalogue("item"), lists)

    def _solve_items(self, lists: "Lists") -> Tensor:
        return self._solve_against(self.catalogue("user"), lists)

    def _solve_against(self, other: "Catalogue", lists: "Lists") -> Tensor:
        items, options = other.factors, self.hparams
        gram = other.gram + options["regularization"] * torch.eye(items.shape[1], dtype=torch.float64)
        solved = []
        for part in steps(len(lists), max(1, (1 << 21) // len(gram) ** 2)):
            block = lists.take(part)
            owners, weights = torch.from_numpy(block.entry_rows()), torch.from_numpy(block.weights).double()
            extra = plain.signed_extra(weights, options["confidence"])
            solved.append(plain.solve(len(block), gram, owners, items[block.columns].double(), extra)[0])
        return torch.cat(solved).float()


class BPR(Recommender):
    """Implicit-feedback matrix factorisation by Bayesian personalised ranking (Rendle and others, 2009).

    It minimises the mean over seen pairs, each with an unseen item drawn at random, of `-log sigmoid(x.y - x.y')` plus
    `regularization` times the three vectors' sum of squares. Weights play no part. A step is an epoch.
    The result is `user_factors` (users, factors) and `item_factors` (items, factors).

    Args:
        factors: The length of each user's and each item's vector.
        regularization: The strength of the penalty.
        learning_rate: The length of a vector's first step. AdaGrad shortens the later ones.
        storage: The type in which the factors are kept. The arithmetic is float32.
        k: The cut-off of the ranking metrics: recall, MAP and NDCG at k.
        patience: With held-out pairs and no limit given, stop after this many steps without a better NDCG.
        seed: Seeds the initialisation and the negative sampling. By default that of `seed_everything`, or 0.
        tolerance: Stop once the objective falls by less than this share of itself in a step, over the last ten.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_kan.data import InteractionsDataModule
        >>> seen = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]]).to_sparse()  # Users by items.
        >>> model, data = BPR(factors=2), InteractionsDataModule(seen)
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, data)
        >>> model.recommend(users=[1], k=1)["item"].to_pylist()
        [1]
    """

    budget = 500

    def __init__(
        self,
        factors: int = 64,
        *,
        regularization: float = 0.005,
        learning_rate: float = 0.5,
        storage: Literal["float32", "float16"] = "float32",
        k: int = 10,
        patience: int = 20,
        seed: int | None = None,
        tolerance: float = 5e-4,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        super().__init__()
        checks.amounts(self.hparams, "learning_rate", zero=False)

    @staticmethod
    def engine_class() -> type[Engine]:
        from lightning_kan.solvers.recommenders.bpr import BPREngine

        return BPREngine

    def _open(self, given: Any) -> Any:
        if (data := super()._open(given)).dislikes:
            raise ValueError("BPR gives weights no part, so it would take a dislike as a like: use ALS")
        return data

    def _solve_items(self, lists: "Lists") -> Tensor:
        """A new item is ranked against a random one for each of its users, and below as many that others have seen."""
        users, items, options = self.user_factors, self.item_factors, self.hparams
        found, history = torch.zeros(len(lists), items.shape[1]), torch.zeros(len(lists))
        owners, theirs = torch.from_numpy(lists.entry_rows()), users[lists.columns].float()
        places, spans = np.arange(len(owners)) - lists.starts[owners.numpy()], self.fitted["seen_spans"]
        seen = self.fitted["seen_items"]
        for epoch in range(_EPOCHS_TO_FOLD_IN):
            draws = [rng.as_share(rng.hashed(kind, np.array([epoch]), places)) for kind in range(3)]
            rivals, others = (draws[0] * len(items)).astype(int), (draws[1] * len(users)).astype(int)
            first, end = spans[others].T
            liked = seen[(first + (end - first) * torch.from_numpy(draws[2])).long().clamp(max=len(seen) - 1)].long()
            own, strangers = found[owners], users[others].float()
            up = torch.sigmoid((theirs * (items[rivals].float() - own)).sum(1, keepdim=True)) * theirs
            down = torch.sigmoid((strangers * (own - items[liked].float())).sum(1, keepdim=True)) * strangers
            # In a fit, each item is drawn as the unseen one about as often as the mean item is seen.
            share = len(seen) / len(items) / torch.from_numpy(np.diff(lists.starts))[owners, None]
            pulls = up - share * down - 2 * options["regularization"] * (1 + share) * own
            descent = torch.zeros_like(found).index_add_(0, owners, pulls)
            plain.adagrad_step(found, history, slice(None), descent, options["learning_rate"])
        return found

    def _solve_users(self, lists: "Lists") -> Tensor:
        from lightning_kan.solvers.recommenders import indexing, kernels
        from lightning_kan.solvers.recommenders.bpr import unseen_items

        items, options = self.item_factors, self.hparams
        users = torch.zeros(len(lists), items.shape[1], dtype=torch.float32)
        history = users.new_zeros(len(lists))
        for epoch in range(_EPOCHS_TO_FOLD_IN):
            # All users have the same draws, so that none depends on who else is folded in.
            unseen = unseen_items(lists, rng.hashed(0, np.full(len(lists), epoch)), len(items))
            slots, rows, _ = indexing.compact(np.concatenate([lists.columns, unseen]), len(items), 0, 1, True)
            ridge = options["regularization"]
            descent = kernels.bpr_gradients(users, items[rows].float(), lists.starts, slots, ridge)[0]
            plain.adagrad_step(users, history, slice(None), descent, options["learning_rate"])
        return users
