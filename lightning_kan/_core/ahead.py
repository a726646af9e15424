"""Iterators that are worked on by threads, a bounded way ahead of their reader, and keep their order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_ITEMS_AHEAD, _MOST_THREADS = 2, 16
_END: Any = object()


def usable_cores() -> int:
    """Return the cores that this process may run on, up to the 16 beyond which a disk is the limit."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_THREADS)


def mapped_ahead(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U, None, None]:
    with ThreadPoolExecutor(threads) as pool:
        under_way: deque[Future[U]] = deque()
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def chained_ahead(runs: Iterable[Iterable[T]], threads: int) -> Generator[T, None, None]:
    """As `itertools.chain`, with the next `threads` runs each read by a thread of its own."""
    runs, lanes = iter(runs), deque[tuple[ThreadPoolExecutor, Any, deque[Future[T]]]]()
    try:
        while True:
            for run in islice(runs, threads - len(lanes)):
                thread, items = ThreadPoolExecutor(1), iter(run)
                lanes.append((thread, items, deque(thread.submit(next, items, _END) for _ in range(_ITEMS_AHEAD))))
            if not lanes:
                return
            thread, items, under_way = lanes[0]
            while (item := under_way.popleft().result()) is not _END:
                under_way.append(thread.submit(next, items, _END))
                yield item
            lanes.popleft()[0].shutdown()
    finally:
        for thread, _, _ in lanes:
            thread.shutdown(cancel_futures=True)
