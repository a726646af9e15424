"""Host tensors that live in a nameless temporary file, and gathering a result into one."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan._core.sizes import show_bytes
from lightning_kan.matrix.communicator import Communicator

_SPILLED_FROM_BYTES, _PIECE_BYTES = 32 << 20, 4 << 20


def host_zeros(shape: Sequence[int], dtype: torch.dtype, *, on_disk: bool) -> Tensor:
    """Return zeros in memory, or mapped from a file in `TMPDIR` that goes with the tensor and is paged as needed."""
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


def collect(rows: Tensor, communicator: Communicator, *, interleaved: bool = False) -> Tensor:
    """Gather all ranks' rows, end to end or `interleaved`, on rank 0's host, or its disk if they are large."""
    size, rank = communicator.size, communicator.rank
    if size == 1:
        return rows.cpu()
    counts = communicator.counts_from([len(rows)] * size)
    total, row_bytes = sum(counts) * (rank == 0), rows.shape[1:].numel() * rows.element_size()
    with communicator.together():
        whole = host_zeros((total, *rows.shape[1:]), rows.dtype, on_disk=total * row_bytes >= _SPILLED_FROM_BYTES)
    step = max(1, _PIECE_BYTES // max(row_bytes, 1))
    for source, count in enumerate(counts):
        share = whole[source::size] if interleaved else whole[sum(counts[:source]) :]
        for part in steps(count, step):
            piece, length = rows[part if rank == source else slice(0)].cpu(), part.stop - part.start
            received = [length * (rank == 0 and other == source) for other in range(size)]
            piece = communicator.exchange(piece, [len(piece)] + [0] * (size - 1), received)
            if rank == 0:
                share[part] = piece
    return whole
