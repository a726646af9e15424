"""The "gradient" mode on the server, which averages the workers' gradients and steps the module's own optimiser.

A gradient arrives a few steps after the weights at which it was taken. So workers get the weights moved ahead along the
last step, to where they will be by then (Hakimi et al., 2019). A little further still damps oscillations, as
Nesterov momentum does.
"""

import copy
import pickle
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kan._core.partition import steps
from lightning_kan._distributed.exchange.averaging import Averaging, Merger, Room, Update
from lightning_kan._distributed.exchange.rules import RunningAverage, Vector

_LONGEST_DELAY, _DELAY_MEMORY, _LOOK_AHEAD = 4.0, 0.95, 1.4
_PIECE = 1 << 19  # Values. A sum has no temporaries, and each piece passes the interpreter lock to and fro.


def gradients_to_a_step(workers: int) -> int:
    """Fewer make more steps of the same rows, but each gradient is then more steps old when it arrives."""
    return min(workers, max(2, round(workers / 3)))


def stepped_by(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def packed(optimizer: Optimizer) -> bytes:
    """Pickle an optimiser for the server: on the CPU, with no weights, and without its hooks."""
    import cloudpickle  # Only a job of several workers needs it.

    # An optimiser's own `__getstate__` leaves out whatever a subclass has added.
    added = {name: value for name, value in vars(optimizer).items() if name != "step" and not name.endswith("_hooks")}
    blanks: dict[int, Any] = {id(weight): nn.Parameter(torch.empty(0)) for weight in stepped_by(optimizer)}
    attributes: Any = copy.deepcopy(added | optimizer.__getstate__() | {"state": defaultdict(dict)}, blanks)
    state, shapes = move_data_to_device(optimizer.state_dict(), "cpu"), [each.shape for each in stepped_by(optimizer)]
    return bytes(cloudpickle.dumps((type(optimizer), attributes, state, shapes)))


class _Batch:
    """The gradients of one step. Several threads add to it at once, piece by piece.

    Attributes:
        count, adding, unused: The gradients that it is to hold, the threads still adding theirs, and the weights for
            which none has any. They are under the caller's lock.
    """

    def __init__(self, like: Tensor, shapes: list[torch.Size]) -> None:
        self.total = torch.zeros_like(like)
        self.gradients = _cut(self.total, shapes)
        self._pieces = [(part, threading.Lock(), self.total.numpy()[part]) for part in steps(len(like), _PIECE)]
        self.count, self.adding, self.unused = 0, 0, set(range(len(shapes)))

    def add(self, vector: Vector) -> None:
        for part, lock, total in self._pieces:
            with lock:
                np.add(total, vector[part], out=total)

    def clear(self) -> None:
        self.total.zero_()
        self.count, self.unused = 0, set(range(len(self.gradients)))


def _cut(vector: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    parts = vector.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class Stepping(Merger):
    """An update is a sum of gradients for the optimiser's weights, and then the values of all other tensors.

    Those, such as batch norm's statistics, are averaged as in the "running" mode. Only a worker whose update
    fills a batch waits for its step. The others meanwhile get the weights of the step before. So a server that falls
    behind slows the workers down, whose rows would otherwise go into a few huge batches.
    """

    def __init__(self, optimizer: bytes, weights: Vector, workers: int) -> None:
        kind, attributes, state, shapes = pickle.loads(optimizer)
        self._optimizer: Optimizer = kind.__new__(kind)
        self._optimizer.__setstate__(attributes)
        self._length = sum(shape.numel() for shape in shapes)
        self._weights = torch.from_numpy(weights[: self._length]).clone()
        for weight, part in zip(stepped_by(self._optimizer), _cut(self._weights, shapes), strict=True):
            weight.data = part
        self._optimizer.load_state_dict(state)
        self._others = Averaging(RunningAverage, weights[self._length :], workers)
        self._batch, self._spare = _Batch(self._weights, shapes), _Batch(self._weights, shapes)
        self._published: Vector = self._weights.numpy().copy()
        self._counting = threading.Condition()
        self._progress, self._settings = -1, list[dict[str, Any]]()
        self._steps, self._step_seen, self._delay = 0, dict[int, int](), 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kan_ps-steps")  # Each has OpenMP threads of its own.

    def merge(self, update: Update, room: Room) -> tuple[bool, list[Vector]]:
        (vector,), (reply,), header = update.vectors, room(1), update.header
        with self._counting:
            (batch := self._batch).adding += 1
            batch.count += header["gradients"]
            batch.unused.intersection_update(header["unused"])
            # The learning rate is that of whoever has got furthest.
            if header["gradients"] and header["progress"] >= self._progress:
                self._progress, self._settings = header["progress"], header["settings"]
            delay = min(self._steps - self._step_seen.get(update.member, self._steps), 2 * _LONGEST_DELAY)
            self._delay = _DELAY_MEMORY * self._delay + (1 - _DELAY_MEMORY) * delay
        try:
            batch.add(vector)
        finally:
            with self._counting:
                batch.adding -= 1
                self._counting.notify()
        if self._batch.count >= (fewest := gradients_to_a_step(update.workers)):
            self._thread.submit(self._step, fewest).result()
        self._step_seen[update.member] = self._steps
        reply[: self._length] = self._published
        self._others.merge(update._replace(vectors=[vector[self._length :]]), lambda _: [reply[self._length :]])
        return True, [reply]

    def read(self, out: Vector) -> None:
        out[: self._length] = self._published
        self._others.read(out[self._length :])

    def settle(self, out: Vector) -> None:
        self._thread.submit(self._step, 1).result()
        out[: self._length] = self._weights.numpy()
        self._others.read(out[self._length :])

    def optimizer_state(self) -> bytes:
        """Pickle the optimiser's `state`, with arrays for its tensors, which is many times as fast."""

        def pickled() -> bytes:
            return pickle.dumps(apply_to_collection(self._optimizer.state_dict()["state"], Tensor, Tensor.numpy))

        return self._thread.submit(pickled).result()

    def join(self, member: int) -> None:
        self._others.join(member)

    def finish(self, member: int) -> None:
        self._others.finish(member)
        self._progress = -1  # It may have been the furthest.

    def lose(self, member: int) -> None:
        self._others.lose(member)
        self._progress = -1

    def _step(self, fewest: int) -> None:
        with self._counting:
            if (batch := self._batch).count < fewest:
                return
            self._batch, self._spare = self._spare, batch
            self._counting.wait_for(lambda: not batch.adding)
        batch.total.div_(batch.count)
        for group, settings in zip(self._optimizer.param_groups, self._settings, strict=True):
            group.update({name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()})
        for number, weight in enumerate(stepped_by(self._optimizer)):
            weight.grad = None if number in batch.unused else batch.gradients[number]
        before = self._weights.clone()
        self._optimizer.step()
        self._published = before.lerp_(self._weights, 1 + _LOOK_AHEAD * min(self._delay, _LONGEST_DELAY)).numpy()
        self._steps += 1
        batch.clear()
