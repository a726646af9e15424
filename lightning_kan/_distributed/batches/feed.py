"""How one fit's batches reach this worker, and where in them it stands."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning_kan._distributed.batches.epochs import ClaimedEpochs
from lightning_kan._distributed.batches.ledger import Chunk, Claims, Ledger, Undone
from lightning_kan._distributed.batches.position import DataPosition, starting_position
from lightning_kan._distributed.batches.sampler import WorkerSampler, has_length, with_worker_sampler, worker_sampler_of
from lightning_kan._distributed.exchange.client import Client
from lightning_kan._lightning.loops import AsyncFitLoop


class Feed:
    """Decides which training batches this worker gets, in one of three ways.

    - Claims from a shared counter, for a single loader over a map-style data set.
    - Fixed shares or the user's own loaders, for anything else. A checkpoint then holds no position.
    - Lightning's own loop, for a lone worker that is not resuming. Its position is only recorded.
    """

    def __init__(self, loop: AsyncFitLoop, seed: int) -> None:
        self.seed = seed
        self.stored: DataPosition | None = None
        """The position in the checkpoint from which this fit resumes."""
        self.epochs: ClaimedEpochs | None = None
        self._loop, self._trainer = loop, loop.trainer
        self._fixed = not loop.has_lasting_loaders
        self._sampler: WorkerSampler | None = None
        self._start: DataPosition | None = None
        self._own_ledger: Ledger | None = None

    def wrap(self, loader: object) -> object:
        return with_worker_sampler(loader, self._trainer, self.seed, exact=self._fixed)

    def begin(self, client: Client | None, stack: ExitStack) -> None:
        """Load the data and choose. `client` is None for a lone worker."""
        trainer = self._trainer
        loaders = self._loop.load_data()
        samplers = [sampler for sampler in map(worker_sampler_of, loaders) if sampler is not None]
        if self._fixed or not samplers:
            return
        # A scheduler that the module steps itself cannot follow the job, and may refuse more steps than were planned.
        by_hand = bool(trainer.lr_scheduler_configs) and not trainer.lightning_module.automatic_optimization
        if len(loaders) > 1 or not has_length(samplers[0].whole) or (by_hand and client is not None):
            self._fixed = True
            if client is not None and any(has_length(sampler.whole) for sampler in samplers):
                self._loop.load_data(again=True)
            return
        sampler, dataset = samplers[0], loaders[0].dataset
        if len(sampler.whole) == 0:
            return
        self._sampler = sampler
        size: dict[str, Any] = {"rows": len(dataset) if has_length(dataset) else None, "batches": len(sampler.whole)}
        if client is None and self.stored is None:
            self._start = DataPosition.at_start_of(0, trainer, seed=self.seed, **size)
            return
        self._start = start = starting_position(self._loop, self.stored, seed=self.seed, **size)
        epochs = None if trainer.max_epochs == -1 else trainer.max_epochs
        if client is None:
            self._own_ledger = Ledger(start.batches, epochs, 1, start.undone)
            claims = Claims(_asking_ledger(self._own_ledger))
        else:
            claims = Claims(
                _asking_server(client, {"batches": start.batches, "epochs": epochs, "undone": start.undone})
            )
        self.epochs = ClaimedEpochs(self._loop, sampler, claims, start, stack)

    def trained(self) -> int:
        return 0 if self.epochs is None else self.epochs.trained()

    def position(self, undone: Undone | None = None) -> DataPosition | None:
        """Return the position for a checkpoint. With several workers, `undone` is the server's."""
        if self._start is None or self._sampler is None:
            return None
        if self.epochs is None:
            epoch = self._loop.epoch_under_way
            stepped = self._loop.batches_into_epoch - self._loop.batches_awaiting_a_step
            reached = epoch * self._start.batches + stepped
            return replace(self._start, recorded=self._sampler.recorded).moved_to(Undone(reached, []), reached)
        if self._own_ledger is not None:
            self._own_ledger.confirm(0, self.trained())
            undone = self._own_ledger.undone()
        return self._start if undone is None else self._start.moved_to(undone, self.epochs.reached)


def _asking_ledger(ledger: Ledger) -> Callable[[], Callable[[], Chunk]]:
    return lambda: lambda: (ledger.frontier, ledger.claim(0))


def _asking_server(client: Client, job: dict[str, Any]) -> Callable[[], Callable[[], Chunk]]:
    first = [job]

    def ask() -> Callable[[], Chunk]:
        reply = client.claims.ask({"ask": "claim", "job": first.pop() if first else None})
        return lambda: tuple(client.wait(reply).header["chunk"])

    return ask
