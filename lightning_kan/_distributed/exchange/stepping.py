"""The "gradient" mode on the server, which averages the workers' gradients and steps the module's own optimiser.

A gradient arrives a few steps after the weights at which it was taken. So workers get the weights moved ahead along the
last step, to about where they will be by then (Hakimi et al., 2019).
"""

import copy
import math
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

from lightning_kan._distributed.exchange.averaging import Averaging, Merger, Room, Update, pieces
from lightning_kan._distributed.exchange.rules import RunningAverage, Vector

_LONGEST_LOOK_AHEAD, _DELAY_MEMORY = 2.0, 0.95


def gradients_to_a_step(workers: int) -> int:
    """Fewer make more steps of the same rows, but each gradient is then more steps old when it arrives."""
    return min(workers, max(2, math.ceil(workers / 2)))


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


class _Sum:
    def __init__(self, part: slice, dtype: np.dtype[Any]) -> None:
        self.part, self._lock = part, threading.Lock()
        self._total, self._count = np.zeros(part.stop - part.start, dtype), 0

    def add(self, vector: Vector, count: int) -> None:
        with self._lock:
            if self._count:
                self._total += vector[self.part]
            else:
                self._total[:] = vector[self.part]
            self._count += count

    def take_mean(self, out: Vector) -> None:
        with self._lock:
            np.multiply(self._total, 1 / self._count if self._count else 0, out=out[self.part])
            self._count = 0


class Stepping(Merger):
    """An update is a sum of gradients for the optimiser's weights, and then the values of all other tensors.

    Those, such as batch norm's statistics, are averaged as in the "running" mode. Only the worker whose update
    completes a step waits for it. The others meanwhile get the weights of the step before.
    """

    def __init__(self, optimizer: bytes, weights: Vector, workers: int) -> None:
        kind, attributes, state, shapes = pickle.loads(optimizer)
        self._optimizer: Optimizer = kind.__new__(kind)
        self._optimizer.__setstate__(attributes)
        self._length = sum(sizes := [shape.numel() for shape in shapes])
        self._weights = torch.from_numpy(weights[: self._length]).clone()
        self._gradient = torch.zeros_like(self._weights)
        self._gradients = [part.view(shape) for part, shape in zip(self._gradient.split(sizes), shapes, strict=True)]
        for weight, part, shape in zip(stepped_by(self._optimizer), self._weights.split(sizes), shapes, strict=True):
            weight.data = part.view(shape)
        self._optimizer.load_state_dict(state)
        self._others = Averaging(RunningAverage, weights[self._length :], workers)
        self._sums = [_Sum(part, weights.dtype) for part in pieces(self._length)]
        self._published: Vector = self._weights.numpy().copy()
        self._counting, self._stepping = threading.Lock(), threading.Lock()
        self._count, self._unused = 0, set(range(len(shapes)))
        self._progress, self._settings = -1, list[dict[str, Any]]()
        self._steps, self._step_seen, self._delay = 0, dict[int, int](), 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kan_ps-steps")  # Each has OpenMP threads of its own.

    def merge(self, update: Update, room: Room) -> tuple[bool, list[Vector]]:
        (vector,), (reply,), header = update.vectors, room(1), update.header
        for total in self._sums:
            total.add(vector, header["gradients"])
        with self._counting:
            self._count += header["gradients"]
            self._unused.intersection_update(header["unused"])
            if header["progress"] >= self._progress:  # The learning rate is that of whoever has got furthest.
                self._progress, self._settings = header["progress"], header["settings"]
            delay = min(self._steps - self._step_seen.get(update.member, self._steps), 2 * _LONGEST_LOOK_AHEAD)
            self._delay = _DELAY_MEMORY * self._delay + (1 - _DELAY_MEMORY) * delay
            is_due = self._count >= gradients_to_a_step(update.workers)
        if is_due and self._stepping.acquire(blocking=False):
            try:
                self._thread.submit(self._step).result()
            finally:
                self._stepping.release()
        self._step_seen[update.member] = self._steps
        reply[: self._length] = self._published
        self._others.merge(update._replace(vectors=[vector[self._length :]]), lambda _: [reply[self._length :]])
        return True, [reply]

    def read(self, out: Vector) -> None:
        out[: self._length] = self._published
        self._others.read(out[self._length :])

    def settle(self, out: Vector) -> None:
        self._thread.submit(self._step).result()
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

    def lose(self, member: int) -> None:
        self._others.lose(member)

    def _step(self) -> None:
        with self._counting:
            if not self._count:
                return
            unused, self._unused, self._count = self._unused, set(range(len(self._gradients))), 0
        for total in self._sums:
            total.take_mean(self._gradient.numpy())
        for group, settings in zip(self._optimizer.param_groups, self._settings, strict=True):
            group.update({name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()})
        for number, weight in enumerate(stepped_by(self._optimizer)):
            weight.grad = None if number in unused else self._gradients[number]
        before = self._weights.clone()
        self._optimizer.step()
        self._published = before.lerp_(self._weights, 1 + min(self._delay, _LONGEST_LOOK_AHEAD)).numpy()
        self._steps += 1
