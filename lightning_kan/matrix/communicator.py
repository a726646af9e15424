"""Blocking collectives over `torch.distributed` process groups. All communication of matrices and solvers is here."""

import ctypes
import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from lightning_kan._core import secret

T = TypeVar("T")
Reduction = Literal["sum", "max", "min"]

_BETWEEN_CHECKS = timedelta(seconds=0.1)
_SECONDS_AWAKE, _SECONDS_TO_CLOSE = 0.005, 2.0
_SMALL_BYTES = 1 << 18
_libc = ctypes.CDLL(None) if os.name == "posix" else None


class RankLostError(RuntimeError):
    """A collective failed, because another rank has died or has left."""


class Communicator:
    """Blocking collectives among the ranks of a job. Every rank must make the same calls in the same order.

    With no arguments it is a job of one rank, in which nothing is communicated.

    Args:
        groups: The process group for each type of device, such as gloo for "cpu" and NCCL for "cuda". Tensors of a
            type that has none pass through one that has.
        device: Where this rank computes.
        check: Called now and then during a wait, which it ends by raising. It is told whether the wait failed.
        patience: How long a collective may wait, in place of its group's timeout.
        key: What signs the ranks' pickles. One that is not signed with it is never unpickled.

    Example:
        >>> ranks = Communicator.world()
        >>> ranks.rank, ranks.size, ranks.all_reduce(torch.ones(2))
        (0, 1, tensor([1., 1.]))
    """

    def __init__(
        self,
        groups: Mapping[str, Any] | None = None,
        device: torch.device | str = "cpu",
        *,
        check: Callable[[bool], None] | None = None,
        patience: timedelta | None = None,
        key: bytes | None = None,
    ) -> None:
        self._groups = dict(groups or {})
        first = next(iter(self._groups.values()), None)
        self.rank: int = 0 if first is None else first.rank()
        self.size: int = 1 if first is None else first.size()
        self.device = torch.device(device)
        self.seconds = 0.0
        """The time spent in collectives so far, waiting for slower ranks included."""
        self._check = check
        self._patience = patience
        self._key, self._gathers = key, itertools.count()

    @classmethod
    def world(cls) -> Self:
        """Return the ranks of the default process group, or this process alone if there is none."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        backend, group = str(dist.get_backend_config()), dist.group.WORLD
        groups = {kind: group for kind, name in (("cpu", "gloo"), ("cuda", "nccl")) if f"{kind}:{name}" in backend}
        if not groups:
            raise ValueError(f"the default process group has the backend {backend!r}: use gloo or nccl")
        return cls(groups, torch.device("cuda", torch.cuda.current_device()) if "cuda" in groups else "cpu")

    def close(self) -> None:
        """Let go of the groups. A later collective raises `RankLostError`."""
        groups, self._groups = self._groups, {}
        # A group waits for its last collective as it goes, which with a frozen rank would be for ever.
        leaving = threading.Thread(target=groups.clear, name="kan_ps-close", daemon=True)
        leaving.start()
        leaving.join(_SECONDS_TO_CLOSE)

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Reduce over the ranks, in place, and return the tensor."""
        if self.size > 1 and tensor.numel():
            options = self._options(dist.AllreduceOptions())
            options.reduceOp = getattr(dist.ReduceOp, reduction.upper())
            self._in_place(tensor, lambda group, staged: group.allreduce([staged], options))
        return tensor

    def reduce_numbers(self, numbers: Sequence[float], reduction: Reduction = "sum") -> list[float]:
        if self.size == 1:
            return [float(number) for number in numbers]
        return self.all_reduce(torch.tensor(numbers, dtype=torch.float64, device="cpu"), reduction).tolist()

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite the tensor with that of rank `source`, and return it."""
        if self.size > 1 and tensor.numel():
            options = self._options(dist.BroadcastOptions())
            options.rootRank = source
            self._in_place(tensor, lambda group, staged: group.broadcast([_bytes(staged)], options))
        return tensor

    def agree(self, number: float) -> float:
        """Return rank 0's number. Ranks that branch on one that each has rounded its own way would fall out of step."""
        return number if self.size == 1 else self.broadcast(torch.tensor(number, dtype=torch.float64)).item()

    def counts_from(self, counts_to: Sequence[int]) -> list[int]:
        """Tell each rank its number, and return the number that each has for this one."""
        return self.exchange(torch.tensor(counts_to, dtype=torch.int64), [1] * self.size, [1] * self.size).tolist()

    def exchange(
        self, rows: Tensor, counts_to: Sequence[int], counts_from: Sequence[int], out: Tensor | None = None
    ) -> Tensor:
        """Send the first `counts_to[0]` rows to rank 0, and so on. Return the rows received, in rank order."""
        if self.size == 1:
            return rows if out is None else out.copy_(rows)
        out = rows.new_empty((sum(counts_from), *rows.shape[1:])) if out is None else out
        width = rows.shape[1:].numel() * rows.element_size()
        sizes = [count * width for count in counts_from], [count * width for count in counts_to]
        options, sent = self._options(dist.AllToAllOptions()), _bytes(self._staged(rows))
        self._in_place(out, lambda group, staged: group.alltoall_base(_bytes(staged), sent, *sizes, options))
        return out

    def all_gather(self, rows: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Return the rows of all ranks, in rank order. `counts` saves asking how many each has."""
        if self.size == 1:
            return rows
        own = [len(rows)] * self.size
        counts = self.counts_from(own) if counts is None else counts
        if sum(counts) * rows.shape[1:].numel() * rows.element_size() <= _SMALL_BYTES:
            return self.exchange(torch.cat([rows] * self.size), own, counts)
        whole = rows.new_empty((sum(counts), *rows.shape[1:]))
        for source, part in enumerate(whole.split(list(counts))):
            self.broadcast(part.copy_(rows) if source == self.rank else part, source)
        return whole

    def gather_objects(self, value: T) -> list[T]:
        """Return every rank's value, in rank order. They travel as pickles."""
        if self.size == 1:
            return [value]
        own, number = pickle.dumps(value), next(self._gathers)
        if (key := self._key) is not None:
            own += secret.signature(key, f"{number} {self.rank}".encode(), own)
        data = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        counts = self.counts_from([len(data)] * self.size)
        whole = self.all_gather(data, counts).numpy().data
        parts = [whole[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        for rank, part in enumerate(parts):
            text, offered = part[: -secret.SIGNATURE_BYTES], bytes(part[-secret.SIGNATURE_BYTES :])
            if key is not None and not secret.is_signed(offered, key, f"{number} {rank}".encode(), text):
                raise RankLostError(f"rank {rank} does not know the job's {secret.VARIABLE}")
        return [*map(pickle.loads, parts)]  # A pickle ends by itself, before its signature.

    def barrier(self) -> None:
        self.reduce_numbers([0])

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, raise the lowest such rank's error on all. It must hold no collective."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                self.reduce_numbers([1])
                if (first := self._first_error(error)) is not error:
                    raise first from None
            raise
        if self.reduce_numbers([0])[0]:
            raise self._first_error(None)

    def _first_error(self, own: Exception | None) -> Exception:
        try:
            sent = pickle.loads(pickle.dumps(own))
        except Exception:
            sent = RuntimeError(f"{type(own).__name__}: {own}")
        rank, first = next(pair for pair in enumerate(self.gather_objects(sent)) if pair[1] is not None)
        return own if own is not None and rank == self.rank else first

    def _options(self, options: Any) -> Any:
        if self._patience is not None:
            options.timeout = self._patience
        return options

    def _staged(self, tensor: Tensor) -> Tensor:
        if not self._groups:
            raise RankLostError("the job has ended, so its ranks can no longer communicate")
        if tensor.device.type not in self._groups:
            tensor = tensor.to("cpu" if "cpu" in self._groups else self.device)
        return tensor.contiguous()

    def _in_place(self, tensor: Tensor, start: Callable[[Any, Tensor], Any]) -> None:
        if tensor.is_cuda:  # The work that is still queued is no part of the collective's time.
            torch.cuda.current_stream(tensor.device).synchronize()
        began, staged = time.perf_counter(), self._staged(tensor)
        if (failure := self._run(start, staged)) is not None:
            if self._check is not None:
                self._check(True)
            raise RankLostError(f"rank {self.rank} lost touch with another rank: {failure}")
        if staged is not tensor:
            tensor.copy_(staged)
        self.seconds += time.perf_counter() - began

    def _run(self, start: Callable[[Any, Tensor], Any], staged: Tensor) -> str | None:
        """Return why the collective failed, if it did."""
        try:
            work = start(self._groups[staged.device.type], staged)
        except dist.DistError as error:  # NCCL's, once it has been aborted.
            return str(error).splitlines()[0]
        try:
            while not _is_over(work, on_host=staged.is_cpu):
                if self._check is not None:
                    self._check(False)
            try:
                work.wait()
            except RuntimeError as error:
                return str(error).splitlines()[0]
            return None
        finally:
            del work  # In a traceback it would keep the group's connections open.


def _is_over(work: Any, *, on_host: bool) -> bool:
    """Tell whether a collective has ended. It waits only a short while, so that Ctrl-C is noticed."""
    # A core that sleeps is slow to wake, which a run of small collectives would feel at each one.
    until = time.perf_counter() + _SECONDS_AWAKE
    while _libc is not None and time.perf_counter() < until and not work.is_completed():
        _libc.sched_yield()  # Unlike Python's own, this lets go of the GIL.
    if not on_host:  # A wait with a timeout would abort NCCL, and one without only orders the streams.
        return bool(work.is_completed())
    try:
        return bool(work.wait(_BETWEEN_CHECKS))
    except RuntimeError:
        return bool(work.is_completed())


def _bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes. The backends each lack some types, and moving data needs none."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)
