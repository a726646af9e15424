"""Memory that all ranks map, where they are processes of one Linux machine."""

import math
import mmap
import os
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from lightning_kan.matrix.communicator import Communicator


def shared_zeros(shape: Sequence[int], dtype: torch.dtype, communicator: Communicator) -> Tensor | None:
    """Return one tensor on the host for all ranks, or None unless all can map it. Collective.

    It has no name that a kill could leave behind, and does not count against the size of `/dev/shm`.
    """
    size, path, name, found = math.prod(shape) * dtype.itemsize, "", uuid.uuid4().hex, None
    with ExitStack() as stack:
        if communicator.rank == 0 and hasattr(os, "memfd_create"):
            with suppress(OSError):
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
        path, name = communicator.gather_objects((path, name))[0]
        with suppress(OSError):
            if name in os.readlink(path):  # On another machine, the path means another file.
                with open(path, "r+b") as file:
                    found = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(tuple(shape))
        return found if all(communicator.gather_objects(found is not None)) else None
