"""Runs a compiled kernel in parallel on torch's own threads."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lightning_kan._native import threads

T = TypeVar("T")

_OPERATIONS_WORTH_A_THREAD = 500_000
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def spread(operations: float, work: Callable[[int, int], T]) -> list[T]:
    """Return `work(share, shares)` for each share, with as many shares as so many arithmetic operations are worth.

    Which thread takes which share has no bearing on the results. The work must release the GIL to gain anything.
    """
    shares = int(max(1, min(torch.get_num_threads(), operations // _OPERATIONS_WORTH_A_THREAD)))
    if shares == 1:
        return [work(0, 1)]
    results: list[Any] = [None] * shares
    errors: list[BaseException] = []
    tickets = itertools.count()

    def take_shares(_: object) -> None:
        try:
            while (share := next(tickets)) < shares:
                results[share] = work(share, shares)
        except BaseException as error:  # ctypes would print it and go on.
            errors.append(error)

    callback = _Callback(take_shares)
    # `ctypes.cast` would tie the callback into a cycle, and with it the work's arrays, until the next collection.
    address = ctypes.c_void_p.from_address(ctypes.addressof(callback)).value or 0
    threads.run(address, 0, shares, callback)
    if errors:
        raise errors[0]
    return results
