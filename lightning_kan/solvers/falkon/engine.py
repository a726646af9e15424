"""Falkon with the rows split. A step is one iteration of preconditioned conjugate gradients, and one pass over them.

For the logistic loss the iterations solve a Newton system, after Marteau-Ferey, Bach and Rudi (2019), which is set up
anew once it has been solved well enough or has led too far.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_kan._core import rng
from lightning_kan._core.partition import even_part
from lightning_kan.data.batches import TableRows
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.io.table import rows_in_a_chunk
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers.by_column import spread_over_x
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State, number, relative_fall
from lightning_kan.solvers.falkon.kernel_functions import Kernel, default_sigma
from lightning_kan.solvers.falkon.preconditioner import Preconditioner, bytes_needed, storage
from lightning_kan.solvers.falkon.products import KernelProducts, RowsOnDemand
from lightning_kan.solvers.supervised import Examples, measure

_ROWS_FOR_SIGMA = 500
_SOLVED_SHARE, _HALVINGS = 0.02, 12


@dataclass
class _Iterate:
    """The coefficients, the point at which the Newton system was set up, and the state of its conjugate gradients.

    Each is (centres, targets). A checkpoint holds them under these names.
    """

    beta: Tensor
    anchor: Tensor
    moved: Tensor
    residual: Tensor
    direction: Tensor


def scaled(x: Tensor, bandwidths: Tensor | None) -> Tensor:
    """Divide each column by its own bandwidth, if it has one. The kernel's sigma is then 1."""
    return x if bandwidths is None else x / bandwidths.to(x.device)


def as_outputs(values: Tensor, *, logistic: bool, task: str, classes: int) -> Tensor:
    """Turn fitted values into logits or numbers. Those of classes become, under a softmax, each one's share."""
    if task == "regression":
        return values
    if not logistic:
        # Least squares estimates a probability. This keeps the order beyond 0 and 1, and bends only near them.
        above, below = (functional.softplus(each, beta=50).clamp(min=1e-300).log() for each in (values, 1 - values))
        values = above - below
    return functional.logsigmoid(values) if classes else values


class FalkonEngine(Engine):
    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        centres, own = min(options["centers"], size.rows), -(-size.rows // ranks)
        dense = own if size.entries is None else min(own, rows_in_a_chunk(size.columns))
        rounding = torch.float32 if size.itemsize == 4 else torch.float64
        held = {
            "the rows": dense * size.columns * size.itemsize + own * size.targets * 8 * 12,
            "the centres": centres * (size.columns * 24 + 8 * 16 * size.targets),
            "the preconditioner": bytes_needed(centres, ranks, storage(options, rounding)),
        }
        fused = size.on_host and size.itemsize == 4
        row, cache_row = 0 if fused else centres * 40, -(-centres // 32) * 32 * size.itemsize
        return Needs(held, row, min(dense, 1 + (1 << 18 if size.on_host else 1 << 25) // centres), cache_row, own)

    def __init__(self, given: tuple[Examples, Tensor | None], job: Job) -> None:
        (examples, self._given_centres), communicator = given, job.communicator
        self._examples, self._job, self._communicator = examples, job, communicator
        self._dtype, self.rows = torch.float64 if job.double else torch.float32, len(examples.train)
        targets, fitted = examples.classes or len(examples.preprocessing.targets), examples.preprocessing
        # Centres that are drawn are at most the rows, but the user's own may be more.
        most = max(self.rows, 0 if self._given_centres is None else len(self._given_centres))
        size = Size(most, fitted.width, examples.entries, self._dtype.itemsize, targets, on_host=job.kernels)
        self._plan = job.make_plan(size)
        loss = job.options["loss"] or ("squared" if fitted.task == "regression" else "logistic")
        self._logistic = loss == "logistic"
        part = even_part(self.rows, communicator.size, communicator.rank)
        with communicator.together():
            self._bandwidths = self._bandwidths_by_column()
            self._x = self._features(examples.train, part)
            y, weights = (each.to(communicator.device) for each in examples.labels(examples.train, part))
        if examples.classes:
            y, weights = (y == torch.arange(targets, device=y.device)).double(), weights.expand(-1, targets)
        self._y, self._weights = y, weights / communicator.all_reduce(weights.sum(0)).clamp(min=1e-300)
        mean = communicator.all_reduce((self._weights * y).sum(0))
        self._offset = torch.logit(mean, 1e-12) if self._logistic else mean
        self._y = y if self._logistic else y - mean
        self._ridge = 2 * job.options["regularization"]
        self._validation: KernelProducts | None = None
        self.signature = examples.signature()

    def start(self, state: State | None) -> None:
        options, device = self._job.options, self._communicator.device
        centres, sigma = self._first_centres() if state is None else (state["centers"], float(state["sigma"]))
        self._unscaled_centres, self._centres = centres, scaled(centres, self._bandwidths).to(device)
        self._function = Kernel(options["kernel"], sigma, options["nu"], options["degree"])
        self._preconditioner = Preconditioner(self._function, self._centres, self._dtype, options, self._communicator)
        self._products = self._products_with(self._x, self._plan.cached_rows)
        self._job.blocks.before_halving = self._products.drop_cache
        if state is None:
            self._now = _Iterate(*self._y.new_zeros(5, len(centres), self._y.shape[1]))
            self._values = torch.zeros_like(self._y)
            self._objective = self._objectives(self._values, self._now.beta).sum().item()
            self._set_up_newton_system()
        else:
            self._now = now = _Iterate(**{each.name: state[each.name].to(device) for each in fields(_Iterate)})
            self._values, anchored, self._moved_values = (
                self._products(self._preconditioner.coefficients(each))[0] for each in (now.beta, now.anchor, now.moved)
            )
            self._take_curvatures(anchored)
            self._first_size, self._size = state["first_residual_size"].to(device), state["residual_size"].to(device)
            self._objective, self._is_stale = float(state["objective"]), bool(state["is_stale"])

    def step(self) -> Progress:
        if is_fresh := self._is_stale:
            self._set_up_newton_system()
        now, before, precondition = self._now, self._objective, self._preconditioner
        along, back = self._products(precondition.coefficients(now.direction), self._curvatures)
        bent = precondition.pulled_back(self._communicator.all_reduce(back)) + self._ridge * now.direction
        length = (self._size / (now.direction * bent).sum(0)).nan_to_num(0, 0, 0).clamp(min=0)
        now.moved, now.residual = now.moved + length * now.direction, now.residual - length * bent
        self._moved_values = self._moved_values + length * along
        size = (now.residual * (guide := precondition(now.residual))).sum(0)
        now.direction, self._size = guide + (size / self._size).nan_to_num(0, 0, 0) * now.direction, size
        for halvings in range(_HALVINGS if self._logistic else 1):
            # Towards the Newton point from the result so far, which may lie short of the last such point.
            values = torch.lerp(self._values, self._anchored + self._moved_values, 0.5**halvings)
            beta = torch.lerp(now.beta, now.anchor + now.moved, 0.5**halvings)
            if (after := self._objectives(values, beta).sum().item()) <= before:
                self._values, now.beta, self._objective = values, beta, after
                break
        solved = bool(self._communicator.agree(float(size.sum() <= _SOLVED_SHARE * self._first_size.sum())))
        self._is_stale = self._logistic and (solved or halvings > 0)
        change = relative_fall(before, self._objective)
        # A system that has led too far says nothing of how near the minimum is.
        return Progress(self._objective, math.nan if halvings and not is_fresh else change)

    def validate(self) -> dict[str, float]:
        examples, communicator = self._examples, self._communicator
        if self._validation is None:
            part = even_part(len(examples.val), communicator.size, communicator.rank)
            x = self._job.blocks.whole(lambda: self._features(examples.val, part))
            self._validation = self._products_with(x, 0)
        own = self._validation(self._preconditioner.coefficients(self._now.beta))[0]
        values, task = communicator.all_gather(own) + self._offset, examples.preprocessing.task
        outputs = as_outputs(values, logistic=self._logistic, task=task, classes=examples.classes)
        return measure(examples, outputs)[0]

    def state(self) -> State:
        state: dict[str, Any] = vars(self._now) | {
            "alpha": self._preconditioner.coefficients(self._now.beta),
            "centers": self._unscaled_centres,
            "offset": self._offset,
            "first_residual_size": self._first_size,
            "residual_size": self._size,
        }
        state |= {} if self._bandwidths is None else {"bandwidths": self._bandwidths}
        figures = {"sigma": self._function.sigma, "objective": self._objective, "is_stale": self._is_stale}
        figures |= {"is_logistic": self._logistic, "is_double": self._dtype == torch.float64}
        return {name: value.cpu() for name, value in state.items()} | {name: number(x) for name, x in figures.items()}

    def _features(self, rows: TableRows, part: slice) -> Tensor | RowsOnDemand:
        # Not through `self`, which would then be freed only by the garbage collector.
        examples, device, dtype = self._examples, self._communicator.device, self._dtype
        own, bandwidths = TableRows(rows.x, rows=rows.rows[part]), self._bandwidths
        x = RowsOnDemand(len(own), lambda which: scaled(examples.features(own, which), bandwidths).to(device, dtype))
        return x if isinstance(rows.x, EncodedSparse) else x[:]

    def _products_with(self, x: Tensor | RowsOnDemand, cached_rows: int) -> KernelProducts:
        job = self._job
        return KernelProducts(self._function, x, self._centres, job.blocks, fused=job.kernels, cached_rows=cached_rows)

    def _drawn_rows(self) -> Tensor:
        return torch.from_numpy(np.argsort(rng.hashed(self._job.seed, np.arange(self.rows))))

    def _default_sigma(self, order: Tensor) -> float:
        sample = self._examples.features(self._examples.train, order[:_ROWS_FOR_SIGMA])
        return default_sigma(self._job.options["kernel"], sample)

    def _bandwidths_by_column(self) -> Tensor | None:
        if not isinstance(given := self._job.options["sigma"], list | dict):
            return None
        usual = self._default_sigma(self._drawn_rows())
        return torch.tensor(spread_over_x(self._examples.preprocessing, "sigma", given, usual), dtype=torch.float32)

    def _first_centres(self) -> tuple[Tensor, float]:
        """Return the centres and sigma: the user's own, or else from rows that the seed picks."""
        options, examples, order = self._job.options, self._examples, self._drawn_rows()
        centres = self._given_centres
        if centres is None:
            centres = examples.features(examples.train, order[: options["centers"]].sort().values)
        if self._bandwidths is not None:
            return centres, 1.0
        return centres, options["sigma"] or self._communicator.agree(self._default_sigma(order))

    def _objectives(self, values: Tensor, beta: Tensor) -> Tensor:
        if self._logistic:
            losses = functional.binary_cross_entropy_with_logits(values + self._offset, self._y, reduction="none")
        else:
            losses = (values - self._y) ** 2
        # Rank 0 alone adds the penalty, so that all ranks hold the very same sum.
        penalty = self._ridge / 2 * beta.square().sum(0) * (self._communicator.rank == 0)
        return self._communicator.all_reduce((self._weights * losses).sum(0) + penalty)

    def _take_curvatures(self, anchored: Tensor) -> None:
        """Take the loss's curvatures at the anchor, whose values for this rank's rows are given."""
        self._anchored, precondition = anchored, self._preconditioner
        own, at_centres = torch.full_like(anchored, 2), torch.full_like(self._now.anchor, 2)
        if self._logistic:
            chances = (
                (each + self._offset).sigmoid() for each in (anchored, precondition.lower.times(self._now.anchor))
            )
            own, at_centres = (each * (1 - each) for each in chances)
        self._curvatures = own * self._weights
        precondition.weigh(at_centres.mean(1), self._ridge)

    def _set_up_newton_system(self) -> None:
        now, values = self._now, self._values
        now.anchor, now.moved, self._moved_values = now.beta, torch.zeros_like(now.beta), torch.zeros_like(values)
        self._take_curvatures(values)
        slopes = (values + self._offset).sigmoid() - self._y if self._logistic else 2 * (values - self._y)
        back = self._communicator.all_reduce(self._products(now.moved, shifts=slopes * self._weights)[1])
        now.residual = -self._preconditioner.pulled_back(back) - self._ridge * now.beta
        now.direction = self._preconditioner(now.residual)
        self._first_size = self._size = (now.residual * now.direction).sum(0)
        self._is_stale = False
