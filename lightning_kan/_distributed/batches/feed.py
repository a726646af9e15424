"""How one fit's batches reach this worker, and where in them it stands."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_kan._distributed.batches.epochs import ClaimedEpochs
from lightning_kan._distributed.batches.ledger import Chunk, Claims, Ledger, Undone
from lightning_kan._distributed.batches.position import Position, starting_position
from lightning_kan._distributed.batches.sampler import Share, has_length, share_in, with_share
from lightning_kan._distributed.exchange.client import Client
from lightning_kan._lightning import internals


class Feed:
    """Choose among three ways.

    - Claims from a shared counter, for a single loader over a map-style data set.
    - Fixed shares or the user's own loaders, for anything else. A checkpoint then holds no position.
    - Lightning's own loop, for a lone worker that is not resuming. Its position is only recorded.
    """

    def __init__(self, trainer: Trainer, seed: int) -> None:
        self.seed = seed
        self.stored: Position | None = None
        """The position in the checkpoint from which this fit resumes."""
        self.epochs: ClaimedEpochs | None = None
        self._trainer = trainer
        self._fixed = not internals.fetches_from_lasting_loaders(trainer)
        self._share: Share | None = None
        self._start: Position | None = None
        self._own_ledger: Ledger | None = None

    def wrap(self, loader: object) -> object:
        return with_share(loader, self._trainer, self.seed, exact=self._fixed)

    def begin(self, client: Client | None, stack: ExitStack) -> None:
        """Load the data and choose. `client` is None for a lone worker."""
        trainer = self._trainer
        loaders = internals.load_training_data(trainer)
        shares = [share for share in map(share_in, loaders) if share is not None]
        if self._fixed or not shares:
            return
        # A scheduler that the module steps itself cannot follow the job, and may refuse more steps than were planned.
        by_hand = bool(trainer.lr_scheduler_configs) and not trainer.lightning_module.automatic_optimization
        if len(loaders) > 1 or not has_length(shares[0].whole) or (by_hand and client is not None):
            self._fixed = True
            if client is not None and any(has_length(share.whole) for share in shares):
                internals.load_training_data(trainer, again=True)
            return
        share, dataset = shares[0], loaders[0].dataset
        if len(share.whole) == 0:
            return
        self._share = share
        size: dict[str, Any] = {"rows": len(dataset) if has_length(dataset) else None, "batches": len(share.whole)}
        if client is None and self.stored is None:
            self._start = Position.at_start_of(0, trainer, seed=self.seed, **size)
            return
        self._start = start = starting_position(trainer, self.stored, seed=self.seed, **size)
        epochs = None if trainer.max_epochs == -1 else trainer.max_epochs
        if client is None:
            self._own_ledger = Ledger(start.batches, epochs, 1, start.undone)
            claims = Claims(_asking_ledger(self._own_ledger))
        else:
            claims = Claims(
                _asking_server(client, {"batches": start.batches, "epochs": epochs, "undone": start.undone})
            )
        self.epochs = ClaimedEpochs(trainer, share, claims, start, stack)

    def trained(self) -> int:
        return 0 if self.epochs is None else self.epochs.trained()

    def position(self, undone: Undone | None = None) -> Position | None:
        """Return the position for a checkpoint. With several workers, `undone` is the server's."""
        if self._start is None or self._share is None:
            return None
        if self.epochs is None:
            epoch = internals.epoch_under_way(self._trainer)
            stepped = internals.batches_into_epoch(self._trainer) - internals.batches_awaiting_a_step(self._trainer)
            reached = epoch * self._start.batches + stepped
            return replace(self._start, recorded=self._share.recorded).moved_to(Undone(reached, []), reached)
        if self._own_ledger is not None:
            self._own_ledger.confirm(0, self.trained())
            undone = self._own_ledger.undone()
        return self._start if undone is None else self._start.moved_to(undone, self.epochs.reached)


def _asking_ledger(ledger: Ledger) -> Callable[[], Callable[[], Chunk]]:
    return lambda: lambda: (ledger.frontier, ledger.claim(0))


def _asking_server(client: Client, job: dict[str, Any]) -> Callable[[], Callable[[], Chunk]]:
    first = [job]

    def ask() -> Callable[[], Chunk]:
        reply = client.ask({"ask": "claim", "job": first.pop() if first else None})
        return lambda: tuple(client.wait(reply).header["chunk"])

    return ask
