"""Host tensors that live in a nameless temporary file, and gathering a result into one."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.matrix.communicator import Communicator
from lightning_kan.matrix.memory import show_bytes

_SPILLED_FROM_BYTES, _PIECE_BYTES = 32 << 20, 4 << 20


def host_zeros(shape: Sequence[int], dtype: torch.dtype, *, on_disk: bool) -> Tensor:
    """On disk, the system keeps in memory only what it has room for. The file, in `TMPDIR`, goes with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    if not (on_disk and size):
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    with tempfile.TemporaryFile() as file:
        try:
            # Without the space in hand, a full disk would end the process by a signal at some later write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
        except OSError as error:
            where = f"{show_bytes(size)} in {tempfile.gettempdir()} ({error.strerror})"
            raise OSError(error.errno, f"could not reserve {where}: set TMPDIR to a larger disk") from error
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(tuple(shape))


def result_zeros(shape: Sequence[int], dtype: torch.dtype, communicator: Communicator) -> Tensor:
    """Return on rank 0 room for a whole result, which is on disk if it is large, and elsewhere none. Collective."""
    with communicator.together():
        shape = (shape[0] if communicator.rank == 0 else 0, *shape[1:])
        return host_zeros(shape, dtype, on_disk=math.prod(shape) * dtype.itemsize >= _SPILLED_FROM_BYTES)


def collect(rows: Tensor, communicator: Communicator, *, interleaved: bool = False) -> Tensor:
    """Return all ranks' rows on rank 0's host, and none elsewhere: one share after another, or if `interleaved` in turn."""
    size, rank = communicator.size, communicator.rank
    if size == 1:
        return rows.cpu()
    counts = communicator.counts_from([len(rows)] * size)
    whole = result_zeros((sum(counts), *rows.shape[1:]), rows.dtype, communicator)
    step = max(1, _PIECE_BYTES // max(rows.shape[1:].numel() * rows.element_size(), 1))
    for source, count in enumerate(counts):
        share = whole[source::size] if interleaved else whole[sum(counts[:source]) :]
        for part in steps(count, step):
            piece, length = rows[part if rank == source else slice(0)].cpu(), part.stop - part.start
            received = [length * (rank == 0 and other == source) for other in range(size)]
            piece = communicator.exchange(piece, [len(piece)] + [0] * (size - 1), received)
            if rank == 0:
                share[part] = piece
    return whole
