"""Bayesian personalised ranking (Rendle, Freudenthaler, Gantner and Schmidt-Thieme, 2009) with both tables split.

A step is an epoch, made of rounds. A round takes a run of users with all their items, fetches those items' factors, and
hands their gradients back. Its draws depend on the seed alone, so the result does not depend on ranks or threads.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan._core.partition import shifted
from lightning_kan.matrix.parts import Part, load_interleaved
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers import threads
from lightning_kan.solvers.engine import Options, Progress, Size, State
from lightning_kan.solvers.recommenders import indexing, kernels, plain
from lightning_kan.solvers.recommenders.engine import FactorEngine, shared_needs
from lightning_kan.solvers.recommenders.factors import Fetched
from lightning_kan.solvers.recommenders.lists import Lists

_FEWEST_ROUNDS, _MOST_ROUNDS, _TRIPLES_IN_A_ROUND = 8, 2000, 1 << 17
_WINDOW = 5


def _rounds(users: int, entries: int) -> int:
    return min(users, _MOST_ROUNDS, max(_FEWEST_ROUNDS, entries // _TRIPLES_IN_A_ROUND))


def unseen_items(lists: Lists, keys: np.ndarray, items: int) -> np.ndarray:
    out = np.empty_like(lists.columns)
    threads.spread(32 * len(out), partial(indexing.draw_unseen, lists.starts, lists.columns, keys, items, out))
    return out


class BPREngine(FactorEngine):
    calm_steps = 1

    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        rounds, width = _rounds(size.rows, size.entries or 0), options["factors"]
        triples = (size.entries or 0) // rounds // ranks + 1
        held = shared_needs(size, ranks, options)
        held["their step sizes"] = 4 * (size.rows + size.columns) // ranks
        held["a round's gradients"] = 3 * 4 * width * min(2 * triples, size.columns)
        distinct = min(1.0, size.columns / (2 * triples))
        row = 48 + int(width * 4 * (2 + 10 * distinct if size.on_host else 16))
        return Needs(held, row, 2 * (triples + size.rows // rounds // ranks + 1))

    def start(self, state: State | None) -> None:
        tables, communicator = (self._users, self._items), self._communicator
        self._histories = [table.own.new_zeros(len(table.own), dtype=torch.float32) for table in tables]
        self._losses: list[float] = [] if state is None else state["losses"].tolist()
        for number, (name, table) in enumerate(zip(("user", "item"), tables, strict=True)):
            if state is None:
                table.draw(self._job.seed + number, 0.3 / math.sqrt(table.own.shape[1]))
            else:
                table.load(state[f"{name}_factors"])
                load_interleaved(self._histories[number], state[f"{name}_history"], communicator)

    def step(self) -> Progress:
        communicator, epoch, users = self._communicator, len(self._losses), self._users.total
        rounds, loss = _rounds(users, self._size.entries or 0), 0.0
        for number in np.argsort(rng.hashed(self._job.seed, np.array([epoch]), np.arange(rounds))).tolist():
            ends = (len(range(communicator.rank, users * k // rounds, communicator.size)) for k in (number, number + 1))
            loss += self._round(slice(*ends), epoch)
        self._losses.append(communicator.reduce_numbers([loss])[0] / self.rows)
        # The loss is over fresh draws, so its fall is read from the means of two windows.
        recent, change = self._losses[-2 * _WINDOW :], math.inf
        older, newer = sum(recent[:_WINDOW]) / _WINDOW, sum(recent[_WINDOW:]) / _WINDOW
        # It starts on a plateau, where a small fall is still a large part of all that it has fallen.
        if len(recent) == 2 * _WINDOW and (scale := min(newer, self._losses[0] - newer)) > 0:
            change = max(1e-300, (older - newer) / _WINDOW / scale)
        return self._progress(self._losses[-1], change)

    def state_in_parts(self) -> dict[str, Tensor | Part]:
        user, item = (Part([history], interleaved=True) for history in self._histories)
        losses = torch.tensor(self._losses, dtype=torch.float64)
        return super().state_in_parts() | {"user_history": user, "item_history": item, "losses": losses}

    def _round(self, users: slice, epoch: int) -> float:
        communicator, job, lists = self._communicator, self._job, self._lists[0].take(users)
        rate, loss, pieces = job.options["learning_rate"], 0.0, []

        def work(cost: slice) -> tuple[slice, Tensor, Tensor, Tensor, float]:
            block = lists.take(rows := lists.rows_at(cost))
            numbers = self._users.numbers[rows := shifted(rows, users.start)]
            with communicator.together():
                keys = rng.hashed(job.seed, np.array([epoch]), np.arange(numbers.start, numbers.stop, numbers.step))
                wanted = np.concatenate([block.columns, unseen_items(block, keys, self._items.total)])
            fetched = self._items.fetch(wanted, own_too=True)
            with communicator.together():
                for_users, for_items, loss = self._gradients(self._users.own[rows].float(), fetched, block)
            return rows, for_users, fetched.lent, self._items.hand_back(fetched, for_items), loss

        for rows, for_users, items, for_items, block_loss in job.blocks.map_together(communicator, lists.cost, work):
            plain.adagrad_step(self._users.own, self._histories[0], rows, for_users, rate)
            loss += block_loss
            pieces.append((items, for_items))
            if len(pieces) > 1 or communicator.size > 1:
                items, places = torch.cat([items for items, _ in pieces]).unique(return_inverse=True)
                descent = torch.cat([descent for _, descent in pieces])
                pieces = [(items, descent.new_zeros(len(items), descent.shape[1]).index_add_(0, places, descent))]
        for items, descent in pieces:
            plain.adagrad_step(self._items.own, self._histories[1], items, descent, rate)
        return loss

    def _gradients(self, users: Tensor, fetched: Fetched, lists: Lists) -> tuple[Tensor, Tensor, float]:
        ridge, items, slots = self._job.options["regularization"], fetched.rows.float(), fetched.slots
        if self._job.kernels:
            return kernels.bpr_gradients(users, items, lists.starts, slots, ridge)
        owners, places = (torch.from_numpy(each).to(users.device) for each in (lists.entry_rows(), -1 - slots))
        return plain.bpr_gradients(users, items, owners, places[: len(owners)], places[len(owners) :], ridge)
