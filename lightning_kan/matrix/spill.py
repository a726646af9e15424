"""What may be too large for memory, kept in nameless temporary files."""

import math
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Generic, TypeVar

import torch
from torch import Tensor

from lightning_kan._core.sizes import show_bytes

T = TypeVar("T")

_SPOOLED_BYTES = 1 << 20


@contextmanager
def _taking_room(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{what} in {tempfile.gettempdir()} ({error.strerror})"
        raise OSError(error.errno, f"could not reserve {where}: set TMPDIR to a larger disk") from error


def reserved_file(size: int) -> IO[bytes]:
    """Return a file of zeros. Without the space in hand, a full disk would end the process at a mapped write."""
    with ExitStack() as stack, _taking_room(show_bytes(size)):
        file = stack.enter_context(tempfile.TemporaryFile())
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
        stack.pop_all()
    return file


def host_zeros(shape: Sequence[int], dtype: torch.dtype, *, on_disk: bool) -> Tensor:
    """Return zeros in memory, or mapped from a file in `TMPDIR` that goes with the tensor and is paged as needed."""
    size = math.prod(shape) * dtype.itemsize
    if not (on_disk and size):
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    with reserved_file(size) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(tuple(shape))


class Spool(Generic[T]):
    """A list that is filled and then read in order, as often as needed. Past a megabyte it moves to `TMPDIR`."""

    def __init__(self, stack: ExitStack) -> None:
        self._file, self._count = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)), 0  # noqa: SIM115

    def __len__(self) -> int:
        return self._count

    def add(self, item: T) -> None:
        with _taking_room("room for the data"):
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
