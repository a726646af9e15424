"""The way between a worker's device and the host, which the training stream never waits for."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_kan._distributed.exchange.rules import Vector


class Staging:
    """On a GPU, vectors go through pinned memory on a stream of their own. On the host they are passed as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def download(self, vectors: Sequence[Tensor]) -> Callable[[], list[Vector]]:
        """On the training thread: return what, on another thread, gives the vectors once the steps so far are done."""
        ready = None if self._stream is None else torch.cuda.current_stream(self._device).record_event()

        def wait() -> list[Vector]:
            return [vector.numpy() for vector in self._copy(vectors, torch.device("cpu"), ready)]

        return wait

    def upload(self, vectors: Sequence[Vector]) -> list[Tensor]:
        """On another thread: return the vectors, whole, on the device. The training thread must then `adopt` them."""
        return self._copy([*map(torch.from_numpy, vectors)], self._device, None)

    def adopt(self, vectors: Sequence[Tensor]) -> None:
        """Keep their memory from being used again before the training stream has done with it."""
        for vector in vectors if self._stream is not None else ():
            vector.record_stream(torch.cuda.current_stream(self._device))

    def _copy(self, vectors: Sequence[Tensor], device: torch.device, ready: torch.cuda.Event | None) -> list[Tensor]:
        if self._stream is None:
            return list(vectors)
        with torch.cuda.stream(self._stream):
            if ready is not None:
                self._stream.wait_event(ready)
            copies = [(each.pin_memory() if each.is_cpu else each).to(device, non_blocking=True) for each in vectors]
            self._stream.record_event().synchronize()
        return copies
