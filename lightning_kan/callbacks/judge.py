"""The work of the scoring thread, which touches neither the Trainer nor the live module."""

import logging
import math
from typing import Any, NamedTuple

from lightning_kan._core.checkpoint import KEY
from lightning_kan._core.criteria import Criterion
from lightning_kan._core.protocols import ReadsTables, implements
from lightning_kan.callbacks.keeper import CheckpointKeeper
from lightning_kan.callbacks.scoring import Scorer
from lightning_kan.callbacks.snapshot import Snapshot

log = logging.getLogger(__name__)


class Best(NamedTuple):
    snapshot: Snapshot
    score: float
    loss: float
    notes: dict[str, Any]


class Judge:
    """Scores snapshots on `sample`, or if that is None on `loader`, and gives them to the `keepers`.

    Attributes:
        best: The best so far, if it is to be held or to be scored again.
    """

    def __init__(
        self,
        scorer: Scorer,
        criterion: Criterion,
        keepers: list[CheckpointKeeper],
        loader: Any,
        sample: Any | None,
        holds_best: bool,
    ) -> None:
        self.best: Best | None = None
        self._scorer, self._criterion, self._keepers = scorer, criterion, keepers
        self._loader, self._sample = loader, sample
        self._holds_best = holds_best or (sample is not None and bool(keepers))

    def score(self, snapshot: Snapshot) -> dict[str, float]:
        merit = self._criterion.merit
        with self._scorer.beside_training(snapshot.ready):
            metrics, scored = self._scored(snapshot, self._loader if self._sample is None else self._sample)
            for keeper in self._keepers:
                assert snapshot.checkpoint is not None
                keeper.keep(snapshot.checkpoint, self._criterion, scored.score, scored.loss)
        to_beat = (-math.inf, 0.0) if self.best is None else (merit(self.best.score), -self.best.loss)
        if self._holds_best and (merit(scored.score), -scored.loss) > to_beat and not math.isnan(scored.score):
            self.best = scored
        return metrics

    def finish(self) -> None:
        """Score the best on all rows, if a sample has chosen it."""
        if self._sample is not None and self.best is not None:
            self.best = best = self._scored(self.best.snapshot, self._loader)[1]
            log.info(
                "On all validation rows, the best %s is %s.", self._criterion.title, self._criterion.shown(best.score)
            )
            for keeper in self._keepers:
                assert best.snapshot.checkpoint is not None
                keeper.correct_best(best.snapshot.checkpoint, best.score)
        self._loader = self._sample = None

    def _scored(self, snapshot: Snapshot, loader: Any) -> tuple[dict[str, float], Best]:
        """The snapshot gets the calibration and the curves of these rows."""
        scorer, criterion = self._scorer, self._criterion
        rows = scorer.calibrated_rows(snapshot.weights, loader)
        metrics, loss = criterion.measure("val", *rows, scorer.names), 0.0
        # Easy rows reach an AUPR of 1 within a few steps, long before the probabilities are any good.
        if (self._keepers or self._holds_best) and implements(module := scorer.module, ReadsTables):
            loss = module.tie_breaking_loss(*rows) if scorer.scores is None else 0.0
        snapshot.weights.update(calibration := scorer.calibration())
        if snapshot.checkpoint is not None:
            snapshot.checkpoint["state_dict"].update(calibration)
            snapshot.checkpoint[KEY].update(scorer.notes())
        return metrics, Best(snapshot, metrics[criterion.monitor], loss, scorer.notes())
