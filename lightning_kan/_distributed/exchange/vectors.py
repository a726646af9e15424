"""A module's tensors as flat vectors, which is how they travel."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_kan._core.streams import on_stream
from lightning_kan._distributed.exchange.rules import Vector


class ModuleVector:
    """The tensors of a module that can be averaged, laid end to end: float32, or float64 if any of them is.

    These are the floating-point parameters and buffers of its state dict. A buffer that starts with NaN or infinity
    in it, such as an attention mask, is left out. Those in `first` come first.
    """

    def __init__(self, module: nn.Module, first: Sequence[Tensor] = ()) -> None:
        self.tensors = [
            tensor
            for tensor in dict.fromkeys([*first, *_state_tensors(module)])
            if (tensor.is_floating_point() or tensor.is_complex())
            and (isinstance(tensor, nn.Parameter) or tensor.isfinite().all())
        ]
        self._sizes = [as_real(tensor).numel() for tensor in self.tensors]
        double = any(as_real(tensor).dtype == torch.float64 for tensor in self.tensors)
        self._dtype = torch.float64 if double else torch.float32
        devices = {tensor.device for tensor in self.tensors}
        on_one_gpu = len(devices) == 1 and self.tensors[0].is_cuda
        self.device = devices.pop() if on_one_gpu else torch.device("cpu")
        """Where its vectors are made."""

    def zeros(self) -> Tensor:
        return torch.zeros(sum(self._sizes), dtype=self._dtype, device=self.device)

    def view(self, block: NDArray[np.uint8]) -> Vector:
        return block.view(np.float64 if self._dtype == torch.float64 else np.float32)

    def parts(self, vector: Tensor | Vector) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each tensor with the part of `vector` that stands for it, which has its shape."""
        if not isinstance(vector, Tensor):
            vector = torch.from_numpy(vector)
            vector = vector.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else vector
        for tensor, part in zip(self.tensors, vector.split(self._sizes), strict=True):
            yield tensor, part.view(as_real(tensor).shape)

    @torch.no_grad()
    def snapshot(self) -> Tensor:
        """Return a copy. On a GPU that only queues work."""
        flat = [as_real(tensor).reshape(-1).to(self.device, self._dtype) for tensor in self.tensors]
        return torch.cat(flat) if flat else self.zeros()

    def read(self) -> Vector:
        return self.snapshot().cpu().numpy()

    @torch.no_grad()
    def write(self, vector: Tensor | Vector) -> None:
        for tensor, part in self.parts(vector):
            as_real(tensor).copy_(part)

    @torch.no_grad()
    def move(self, sent: Tensor, reply: Tensor, blend: float) -> None:
        """Add `blend * (reply - sent)` to the parameters, so that the steps taken since `sent` survive.

        Buffers are set to `sent + blend * (reply - sent)` instead: a difference could turn a variance negative.
        """
        for (tensor, change), (_, start) in zip(self.parts(reply - sent), self.parts(sent), strict=True):
            if isinstance(tensor, nn.Parameter):
                as_real(tensor).add_(change.to(tensor.device, as_real(tensor).dtype), alpha=blend)
            else:
                as_real(tensor).copy_(start.add(change, alpha=blend))


def read_state(module: nn.Module) -> NDArray[np.uint8]:
    """Return the exact bytes of every tensor in the module's state dict, integers included."""
    parts = [tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for tensor in _state_tensors(module)]
    return torch.cat([torch.empty(0, dtype=torch.uint8), *parts]).numpy()


@torch.no_grad()
def write_state(module: nn.Module, state: NDArray[np.uint8]) -> None:
    """Load what `read_state` returned for a module of the same structure."""
    tensors = _state_tensors(module)
    sizes = [tensor.nbytes for tensor in tensors]
    if sum(sizes) != len(state):
        raise ValueError(f"every worker must build the same module: this has {sum(sizes)} bytes, rank 0's {len(state)}")
    for tensor, part in zip(tensors, torch.from_numpy(state).split(sizes), strict=True):
        if tensor.numel():
            # The copy realigns a part that follows tensors of a narrower type.
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))


def _state_tensors(module: nn.Module) -> list[Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{name}' has no shape yet: run one batch through a lazy module before fit")
    stored = {id(value) for value in module.state_dict(keep_vars=True).values()}
    return [
        tensor
        for _, tensor in named
        if tensor.layout == torch.strided and (isinstance(tensor, nn.Parameter) or id(tensor) in stored)
    ]


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Staging:
    """Copies vectors between a GPU and the host, through pinned memory, on a stream that training never waits for."""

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
        with on_stream(self._stream):
            if ready is not None:
                self._stream.wait_event(ready)
            copies = [(each.pin_memory() if each.is_cpu else each).to(device, non_blocking=True) for each in vectors]
            self._stream.record_event().synchronize()
        return copies
