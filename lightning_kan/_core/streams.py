"""CUDA streams for threads of our own, and for copies that run beside the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Work on a stream, and leave the thread on its GPU. With None it touches no accelerator, unlike torch's own.

    A new thread begins on GPU 0, and going back there would open a context of several hundred megabytes.
    """
    if stream is None:
        yield
        return
    torch.cuda.set_device(stream.device)
    with torch.cuda.stream(stream):
        yield


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on `device`. A GPU gets it from pinned memory while earlier work runs, and no thread waits."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    user = torch.cuda.current_stream(device)
    with torch.cuda.stream(copying := _stream_beside(user)):
        copied = tensor.pin_memory().to(device, non_blocking=True)
    copied.record_stream(user)
    user.wait_stream(copying)
    return copied


@cache
def _stream_beside(user: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(user.device, priority=-2)  # No stream of this priority is ever captured.
