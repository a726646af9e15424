"""The few features that may have a coefficient, on the host of rank 0, and proximal Newton steps on them.

The method is that of Lee, Sun and Saunders (2014), with the whole Hessian. It works on standardised features, and
carries the input's units in the penalties.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_kan.matrix.blocks import Blocks
from lightning_kan.solvers import threads
from lightning_kan.solvers.cox import kernels
from lightning_kan.solvers.cox.descent import descend
from lightning_kan.solvers.cox.likelihood import Evaluation, Likelihood

_NEWTON_STEPS, _HALVINGS = 25, 30
_GRAM_UP_TO = 256


def allowed_slack(penalties: np.ndarray, tolerance: float) -> np.ndarray:
    """Return by how much a standardised feature's slope may miss the optimality condition."""
    return max(tolerance, 1e-10) * penalties.clip(1e-3, 1)


class WorkingSet:
    """The features being solved for: the covariates, which are never penalised, and then others in the order added.

    `order` lists the fitted rows as the likelihood has them, and then the held-out ones. `room` is the bytes to spare.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        order: np.ndarray,
        fitted: int,
        covariates: np.ndarray,
        dtype: np.dtype,
        room: int,
        device: torch.device,
    ) -> None:
        self._likelihood, self._order, self._fitted, self._room, self._device = likelihood, order, fitted, room, device
        self._covariates = np.ascontiguousarray(covariates[:, order])
        self._lines, self._slots = np.empty((0, len(order)), dtype), np.empty(0, np.int64)
        self._blocks = Blocks(fitted)
        own = self._covariates[:, :fitted]
        self.means, spreads = own.mean(1), (own - own[:, :1]).std(1)
        self.scales = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
        self.standardised = np.zeros(len(covariates))
        """The coefficients, each times its feature's spread."""

    @property
    def coefficients(self) -> np.ndarray:
        return self.standardised * self.scales

    def keep(self, kept: np.ndarray) -> None:
        """Drop the features for which `kept` is False. Their coefficients must be 0."""
        self._slots = self._slots[kept]
        kept = np.concatenate([np.ones(len(self._covariates), bool), kept])
        self.means, self.scales, self.standardised = self.means[kept], self.scales[kept], self.standardised[kept]

    def add(self, lines: np.ndarray, moments: np.ndarray) -> None:
        if (needed := len(self._slots) + len(lines)) > len(self._lines):
            larger = np.empty((needed * 3 // 2, len(self._order)), self._lines.dtype)
            larger[: len(self._lines)], self._lines = self._lines, larger
        free = np.ones(len(self._lines), bool)
        free[self._slots] = False
        slots = np.flatnonzero(free)[: len(lines)]
        self._lines[slots] = lines.take(self._order, 1)
        scales = np.divide(1, moments[:, 1], out=np.zeros(len(lines)), where=moments[:, 1] > 0)
        self._slots = np.append(self._slots, slots)
        self.means, self.scales = np.append(self.means, moments[:, 0]), np.append(self.scales, scales)
        self.standardised = np.append(self.standardised, np.zeros(len(lines)))

    def scores(self, standardised: np.ndarray) -> np.ndarray:
        """Return the centred risk scores of all rows, in `order`."""
        out, amounts = np.zeros(len(self._order)), standardised * self.scales
        for lines, slots, own in self._groups():
            kernels.combine(lines, slots, self.means[own], amounts[own], out)
        return out

    def evaluate(self, scores: np.ndarray) -> Evaluation:
        return self._likelihood(scores[: self._fitted])

    def solve(
        self, penalties: np.ndarray, tolerance: float, guess: np.ndarray | None = None
    ) -> tuple[Evaluation, np.ndarray, bool]:
        """Minimise, from `guess` if that is better. Return the evaluation, the scores, and whether it got there."""
        penalties = penalties * self.scales
        allowed = allowed_slack(penalties, tolerance)
        point, scores = self.standardised, self.scores(self.standardised)
        now = self.evaluate(scores)
        if guess is not None:
            tried = self.evaluate(tried_scores := self.scores(guess))
            if tried.loss + penalties @ abs(guess) < now.loss + penalties @ abs(point):
                point, scores, now = guess, tried_scores, tried
        solved = False
        for _ in range(_NEWTON_STEPS):
            slopes = self._slopes(now)
            errors = np.where(point != 0, abs(slopes + penalties * np.sign(point)), abs(slopes) - penalties) / allowed
            if solved := (worst := errors.max(initial=0)) <= 1:
                break
            target = descend(*self._hessian(now), slopes, point, penalties, allowed * max(0.3, 0.01 * worst))
            move, size = target - point, penalties @ abs(point)
            moved_scores, promised = self.scores(move), slopes @ move + penalties @ abs(target) - size
            for length in 0.5 ** np.arange(_HALVINGS):
                tried = self.evaluate(scores + length * moved_scores)
                gain = now.loss + size - tried.loss - penalties @ abs(point + length * move)
                if gain >= -1e-4 * length * promised - 1e-14 * abs(now.loss):
                    break
            else:
                solved = True  # As far as float64 can tell.
                break
            point, scores, now = point + length * move, scores + length * moved_scores, tried
        self.standardised = point
        return now, scores, solved

    def _groups(self) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        if count := len(self._covariates):
            yield self._covariates, np.arange(count), slice(0, count)
        yield self._lines, self._slots, slice(count, None)

    def _slopes(self, now: Evaluation) -> np.ndarray:
        out = np.empty(len(self.means))
        for lines, slots, own in self._groups():
            arrays = lines, slots, self.means[own], now.slopes, out[own]
            threads.spread(len(slots) * self._fitted, partial(kernels.products, *arrays))
        return out * self.scales

    def _hessian(self, now: Evaluation) -> tuple[np.ndarray, bool]:
        """Return the Hessian and False, or its root and True where sweeps over that cost less than forming it."""
        count, running = len(self.means), np.zeros(len(self.means))
        room = self._room - self._lines.nbytes
        is_large = count > min(_GRAM_UP_TO, self._fitted // 6)
        if self._device.type == "cpu" and is_large and 4 * count * self._fitted < max(room, 8 * count**2):
            try:
                return self._root(now, slice(0, self._fitted), running, np.float32), True
            except MemoryError:
                self._room = 0

        def work(part: slice) -> tuple[Tensor, np.ndarray]:
            root = torch.from_numpy(self._root(now, part, carried := running.copy(), np.float64)).to(self._device)
            return root @ root.T, carried

        self._blocks.rows = min(self._blocks.rows, max(64, (1 << 22) // count))
        gram = torch.zeros(count, count, dtype=torch.float64, device=self._device)
        for block, carried in self._blocks.map(self._fitted, work):
            gram, running[:] = gram.add_(block), carried
        return gram.cpu().numpy(), False

    def _root(self, now: Evaluation, part: slice, running: np.ndarray, dtype: type) -> np.ndarray:
        out, roots = np.empty((len(running), part.stop - part.start), dtype), np.sqrt(now.curvatures[part].clip(min=0))
        for lines, slots, own in self._groups():
            features = lines, slots, self.means[own], self.scales[own]
            rows = part.start, now.shares[part], roots
            threads.spread(4 * out[own].size, partial(kernels.hessian_root, *features, *rows, running[own], out[own]))
        return out
