"""CUDA streams for threads of our own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
