"""Replays a step as a CUDA graph, for models so small that launching their kernels takes longer than running them."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_kan.kan.triton import choice

Result = TypeVar("Result")

_CALLS_BEFORE_CAPTURE = 3


class GraphedStep(Generic[Result]):
    """Wraps a function of tensors, and replays it as a CUDA graph once it has met the same shapes three times running.

    Every call does the step exactly once. Tensors of other shapes, such as an epoch's last batch, and tensors that are
    not on a GPU, go to ``step`` itself. What a replay returns is overwritten by the next one.

    Args:
        step: Called as ``step(*tensors)``. It must do the same on every call, and never wait for the GPU. An optimiser
            in it needs ``capturable=True``, and a learning rate that changes must be a tensor.

    Example:
        >>> import torch
        >>> step = GraphedStep(lambda x, y: (x * y).sum())
        >>> step(torch.ones(3), torch.arange(3.0)), step.is_captured
        (tensor(3.), False)
    """

    def __init__(self, step: Callable[..., Result]) -> None:
        self._step = step
        self._shapes: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._calls = 0
        self._stream: torch.cuda.Stream | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor], Result] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def __call__(self, *tensors: Tensor) -> Result:
        if not tensors or not all(tensor.is_cuda for tensor in tensors):
            return self._step(*tensors)
        shapes = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        if self._captured is None:
            self._shapes, self._calls = shapes, self._calls + 1 if shapes == self._shapes else 1
        if shapes != self._shapes or self._calls <= _CALLS_BEFORE_CAPTURE:
            return self._run_directly(tensors)
        if self._captured is None:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            # Other threads, such as the one that scores, may use the GPU meanwhile.
            with choice.for_a_graph(), torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._captured = graph, inputs, self._step(*inputs)
        graph, inputs, result = self._captured
        for place, tensor in zip(inputs, tensors, strict=True):
            place.copy_(tensor)
        graph.replay()
        return result

    def _run_directly(self, tensors: tuple[Tensor, ...]) -> Result:
        """Run the step on the capture's stream, since autograd and cuBLAS tie their state to the stream they meet."""
        caller = torch.cuda.current_stream(tensors[0].device)
        self._stream = self._stream or torch.cuda.Stream(caller.device)
        self._stream.wait_stream(caller)
        with choice.for_a_graph(), torch.cuda.stream(self._stream):
            result = self._step(*tensors)
        caller.wait_stream(self._stream)
        return result
