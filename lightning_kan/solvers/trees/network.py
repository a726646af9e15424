"""LightGBM's collectives, run over ours, so that it opens no ports of its own."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_int32, c_void_p
from typing import Any

import torch
from torch import Tensor

from lightning_kan.matrix import Communicator
from lightning_kan.solvers.trees.library import native

_Reducer = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
_Blocks = POINTER(c_int32), POINTER(c_int32), c_int
_ReduceScatter = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_int, *_Blocks, c_void_p, c_int32, POINTER(_Reducer))
_AllGather = ctypes.CFUNCTYPE(None, c_void_p, c_int32, *_Blocks, c_void_p, c_int32)


class Network:
    """Gives LightGBM a `Communicator`'s collectives as C callbacks.

    An exception cannot pass through LightGBM, so it is raised once the round has ended on this rank's data.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._failure: BaseException | None = None
        self._functions = _ReduceScatter(self._reduce_scatter), _AllGather(self._all_gather)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connect this thread's LightGBM for one round. Between rounds it has no network, so a callback can use it."""
        if self._communicator.size == 1:
            yield
            return
        native().LGBM_NetworkInitWithFunctions(self._communicator.size, self._communicator.rank, *self._functions)
        try:
            yield
        finally:
            native().LGBM_NetworkFree()
            if self._failure is not None:
                raise self._failure from None

    def _attempt(self, collective: Callable[[], Tensor]) -> Tensor | None:
        try:
            return collective() if self._failure is None else None
        except BaseException as error:
            self._failure = error
            return None

    def _all_gather(self, given: int, size: int, starts: Any, lengths: Any, ranks: int, out: int, total: int) -> None:
        own = _bytes_at(given, lengths[self._communicator.rank]).clone()  # It may lie within the output.
        whole = self._attempt(lambda: self._communicator.all_gather(own, lengths[:ranks]))
        for rank, piece in enumerate([own] * ranks if whole is None else whole.split(lengths[:ranks])):
            if len(piece) == lengths[rank]:
                ctypes.memmove(out + starts[rank], piece.data_ptr(), len(piece))

    def _reduce_scatter(
        self,
        given: int,
        size: int,
        item: int,
        starts: Any,
        lengths: Any,
        ranks: int,
        out: int,
        total: int,
        reducer: Any,
    ) -> None:
        communicator, own = self._communicator, lengths[self._communicator.rank]
        sent = torch.cat([_bytes_at((given or 0) + starts[rank], lengths[rank]) for rank in range(ranks)])
        pieces = self._attempt(lambda: communicator.exchange(sent, lengths[:ranks], [own] * ranks))
        if own:
            first = given + starts[communicator.rank] if pieces is None else pieces.data_ptr()
            ctypes.memmove(out, first, own)
            for rank in range(1, 0 if pieces is None else ranks):
                reducer[0](first + rank * own, out, item, own)


def _bytes_at(address: int, count: int) -> Tensor:
    if not count:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer((ctypes.c_uint8 * count).from_address(address), dtype=torch.uint8)
