"""Alternating least squares with both tables of factors split over the ranks.

To solve for its own rows, a rank fetches the other table's rows that a block of them needs. A small table is copied
whole instead, and the CPUs of one machine read a large one where it lies. Where the items are few beside the users, an
item's users are never fetched: each rank adds its own users' terms to every item's conjugate-gradient step.
"""

import logging
import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_kan.matrix.blocks import ALONE
from lightning_kan.matrix.parts import Part
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers.engine import Options, Progress, Size, State, number, relative_fall
from lightning_kan.solvers.recommenders import kernels, plain
from lightning_kan.solvers.recommenders.engine import FactorEngine, shared_needs, table_bytes
from lightning_kan.solvers.recommenders.factors import Factors
from lightning_kan.solvers.recommenders.lists import Lists

log = logging.getLogger(__name__)

SMALL_BYTES = 32 << 20
_COPIES = 6


def _allowance(size: Size, ranks: int, options: Options) -> int:
    """Return the bytes that a rank spends on other ranks' factors: a small part of what it holds itself."""
    return max(SMALL_BYTES, table_bytes(size.rows + size.columns, options) // ranks // 16)


def _is_small(rows: int, size: Size, ranks: int, options: Options) -> bool:
    return rows * options["factors"] * 4 * _COPIES <= _allowance(size, ranks, options)


def _sums_items_across_ranks(size: Size, ranks: int, options: Options) -> bool:
    few_items = 2 * size.columns <= size.rows and _is_small(size.columns, size, ranks, options)
    return few_items and options["method"] == "cg" and (ranks > 1 or not size.on_host)


def _regularised(gram: Tensor, ridge: float) -> Tensor:
    """Add the penalty, or what float32 needs if that is more: below it a direction's curvature is only rounding."""
    return gram + gram.trace().mul(3e-7).clamp(min=ridge) * torch.eye(len(gram), device=gram.device)


class ALSEngine(FactorEngine):
    calm_steps = 1

    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        width = options["factors"]
        shared = max((rows for rows in (size.rows, size.columns) if _is_small(rows, size, ranks, options)), default=0)
        held = shared_needs(size, ranks, options)
        held["a small table, shared whole"] = shared * width * 4 * _COPIES * (ranks > 1 or not size.on_host)
        held["the Gram matrix and a few rows"] = 4 * width * (8 * width + 2048)
        row = 32 + width * 8 if size.on_host else width * (32 if options["method"] == "cg" else 160 + 32 * width)
        most = (size.entries or 0) // ranks + max(size.rows, size.columns)
        return Needs(held, row, min(most, (_allowance(size, ranks, options) if size.on_host else 1 << 30) // row + 1))

    def _needs_lists_by_item(self) -> bool:
        return not _sums_items_across_ranks(self._size, self._communicator.size, self._job.options)

    def start(self, state: State | None) -> None:
        options, ranks = self._job.options, self._communicator.size
        for table in (self._users, self._items) if self._job.kernels and ranks > 1 and len(self._lists) == 2 else ():
            if not _is_small(table.total, self._size, ranks, options):
                table.share()
        if state is None:
            self._items.draw(self._job.seed, 0.1 / math.sqrt(options["factors"]))
        else:
            self._users.load(state["user_factors"])
            self._items.load(state["item_factors"])
        self._objective = math.inf if state is None else float(state["objective"])
        self._length = 0.0 if state is None else float(state["squared_length"])
        self._steps = options["cg_steps"] if options["method"] == "cg" else None
        self._constant = self._liked + options["confidence"] * self._total_weight

    def step(self) -> Progress:
        ridge = self._job.options["regularization"]
        self._solve(self._users, self._lists[0], self._items, _regularised(self._items.gram(), ridge))
        gram = self._users.gram()
        if len(self._lists) == 2:
            loss = self._solve(self._items, self._lists[1], self._users, _regularised(gram, ridge))
        else:
            loss = self._solve_items_together(_regularised(gram, ridge).float())
        loss = self._communicator.reduce_numbers([loss])[0] + self._constant + ridge * float(gram.trace())
        before, self._objective = self._objective, max(loss, 0.0) if math.isfinite(loss) else loss
        # Near all zeros the objective hardly moves, though the factors still grow or shrink by a steady ratio.
        earlier, self._length = self._length, self._communicator.agree(float(gram.trace()))
        if self._length < 1e-12:
            if self._communicator.rank == 0:
                log.warning("the factors have all shrunk to 0: lower the regularization, or raise the confidence")
            return self._progress(self._objective, 0.0)
        drift = (1 - earlier / self._length) ** 2
        fall = relative_fall(before, self._objective, 1e-6 * self._constant)
        return self._progress(self._objective, max(drift, fall))

    def state_in_parts(self) -> dict[str, Tensor | Part]:
        return super().state_in_parts() | {"objective": number(self._objective), "squared_length": number(self._length)}

    def _solve(self, table: Factors, lists: Lists, other: Factors, gram: Tensor) -> float:
        communicator, job, loss = self._communicator, self._job, 0.0
        is_here = communicator.size == 1 or _is_small(other.total, self._size, communicator.size, job.options)
        # The sum for `gram` has waited for every rank, so none is still writing to a shared table.
        whole = other.everywhere(other.own) if is_here else other.shared

        def work(cost: slice) -> tuple[slice, Tensor, float]:
            block = lists.take(rows := lists.rows_at(cost))
            if whole is not None:
                slots = block.columns if is_here else other.shared_places(block.columns)
                return rows, *self._solve_block(table.own[rows], gram, block, slots, whole, whole[:0])
            fetched = other.fetch(block.columns, own_too=not job.kernels)
            with communicator.together():
                return rows, *self._solve_block(table.own[rows], gram, block, fetched.slots, other.own, fetched.rows)

        for rows, solved, block_loss in job.blocks.map_together(
            communicator if whole is None else ALONE, lists.cost, work
        ):
            table.own[rows] = solved
            loss += block_loss
        return loss

    def _solve_block(
        self, x: Tensor, gram: Tensor, lists: Lists, slots: np.ndarray, own: Tensor, fetched: Tensor
    ) -> tuple[Tensor, float]:
        x, confidence = x.to(torch.float32, copy=True), self._job.options["confidence"]
        if self._job.kernels:
            return x, kernels.solve(x, gram, lists, slots, own, fetched, confidence, self._steps)
        owners, places, extra = self._on_device(lists, slots)
        factors = (fetched[-1 - places] if len(fetched) else own[places]).float()
        if self._steps is None:
            return plain.solve(len(x), gram, owners, factors, extra)
        sums = partial(plain.weighted_sums, owners, factors, extra)
        return plain.conjugate_gradients(x, gram.float(), sums, self._steps)

    def _solve_items_together(self, gram: Tensor) -> float:
        communicator, job, lists = self._communicator, self._job, self._lists[0]

        def sums(own_vectors: Tensor, base: float) -> tuple[Tensor, float]:
            vectors = self._items.everywhere(own_vectors)

            def work(cost: slice) -> tuple[Tensor, float]:
                block = lists.take(rows := lists.rows_at(cost))
                users, items, extra = self._on_device(block, block.columns)
                return plain.weighted_sums(items, self._users.own[rows][users].float(), extra, vectors, base)

            if job.kernels:
                out, total = kernels.sums_by_column(vectors, lists, self._users.own, job.options["confidence"], base)
            else:
                out, total = torch.zeros_like(vectors), 0.0
                for block_out, block_total in job.blocks.map(lists.cost, work):
                    out, total = out.add_(block_out), total + block_total
            return communicator.all_reduce(out.contiguous())[communicator.rank :: communicator.size], total

        self._items.own[:], loss = plain.conjugate_gradients(self._items.own.float(), gram, sums, self._steps or 0)
        return loss

    def _on_device(self, lists: Lists, columns: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return each entry's row, column and confidence above 1."""
        arrays = np.diff(lists.starts), columns, lists.weights
        counts, places, weights = (torch.from_numpy(each).to(self._communicator.device) for each in arrays)
        rows = torch.repeat_interleave(counts, output_size=len(places))
        return rows, places.long(), plain.signed_extra(weights, self._job.options["confidence"])
