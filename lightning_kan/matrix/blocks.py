"""Working through rows in blocks that shrink when memory runs out."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.planner import MemoryPlanError

log = logging.getLogger(__name__)

T = TypeVar("T")
ALONE = Communicator()
"""A job of one rank, for work that involves no other."""


def is_out_of_memory(error: BaseException) -> bool:
    # On the host, torch raises a plain RuntimeError.
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Blocks:
    """Runs work on blocks of `rows` rows, and halves `rows` for good whenever a block runs out of memory.

    That block is tried again, so the work must change nothing that it reads until it has allocated all that it needs.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.before_halving: Callable[[], bool] = lambda: False
        """Frees whatever is only a cache, and tells whether there was any. The same block is then tried again."""

    def map(self, total: int, work: Callable[[slice], T]) -> Iterator[T]:
        """Yield the result of each block of `range(total)`, in order. The work must hold no collective."""
        return self.map_together(ALONE, total, work)

    def run(self, total: int, work: Callable[[slice], object]) -> None:
        for _ in self.map(total, work):
            pass

    def whole(self, work: Callable[[], T]) -> T:
        """Do work that has no blocks. If it runs out of memory, give up any cache and try once more."""
        try:
            return work()
        except Exception as error:
            if not (is_out_of_memory(error) and self.before_halving()):
                raise
        return work()

    def map_together(self, communicator: Communicator, total: int, work: Callable[[slice], T]) -> Iterator[T]:
        """Yield each block's result, for work with collectives. All ranks take equally many blocks, if need be empty.

        The work must allocate within `communicator.together()`, so that all ranks hear of a failure and try again.
        """
        start = 0
        while communicator.reduce_numbers([total - start], "max")[0]:
            part = slice(start, min(start + self.rows, total))
            try:
                result = self.attempt(work, part)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(error, int(communicator.reduce_numbers([part.stop - start], "max")[0]))
                continue
            yield result
            start = part.stop

    def attempt(self, work: Callable[[slice], T], part: slice) -> T:
        """Run one block. A subclass can inject failures here."""
        return work(part)

    def _shrink(self, error: Exception, rows: int) -> None:
        if self.before_halving():
            log.info("Out of memory, so the cache is given up.")
        elif rows == 1:
            raise MemoryPlanError(
                "out of memory even for a block of one row: free some, or use more devices or a smaller model"
            ) from error
        else:
            self.rows = min(self.rows, rows // 2)
            log.info("Out of memory, so a block is now %s rows.", f"{self.rows:,}")
