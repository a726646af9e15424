"""Replays a step as a CUDA graph, for models so small that launching their kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lightning_kan.kan.triton import choice

Result = TypeVar("Result")

_CALLS_BEFORE_CAPTURE = 3
_TOLERANCE = 0.05  # Sums by atomics round anew each time, and Adam makes much of a tiny gradient.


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
        self._captured: tuple[Callable[[], Result], list[Tensor]] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def __call__(self, *tensors: Tensor) -> Result:
        if not tensors or not all(map(can_record, tensors)):
            return self._step(*tensors)
        shapes = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        if self._captured is None:
            self._shapes, self._calls = shapes, self._calls + 1 if shapes == self._shapes else 1
        if shapes != self._shapes or self._calls <= _CALLS_BEFORE_CAPTURE:
            return self._run_directly(tensors)
        return self._capture_and_replay(tensors) if self._captured is None else self._replay(tensors)

    def _capture_and_replay(self, tensors: tuple[Tensor, ...]) -> Result:
        self._capture(tensors)
        return self._replay(tensors)

    def _capture(self, tensors: tuple[Tensor, ...]) -> None:
        inputs = [tensor.clone() for tensor in tensors]
        self._captured = record(self._step, inputs, self._stream), inputs

    def _replay(self, tensors: tuple[Tensor, ...]) -> Result:
        assert self._captured is not None
        replay, inputs = self._captured
        for place, tensor in zip(inputs, tensors, strict=True):
            place.copy_(tensor)
        return replay()

    def _run_directly(self, tensors: tuple[Tensor, ...]) -> Result:
        """Run the step on the capture's stream, since autograd and cuBLAS tie their state to the stream they meet."""
        if not tensors[0].is_cuda:
            return self._step(*tensors)
        caller = torch.cuda.current_stream(tensors[0].device)
        self._stream = self._stream or torch.cuda.Stream(caller.device)
        self._stream.wait_stream(caller)
        with choice.for_a_graph(), torch.cuda.stream(self._stream):
            result = self._step(*tensors)
        caller.wait_stream(self._stream)
        return result


class CheckedGraph(GraphedStep[Result]):
    """A `GraphedStep` that is used only if its first replay does what `step` does. Otherwise it warns, and calls that.

    `state` are the tensors that `step` changes.
    """

    def __init__(self, step: Callable[..., Result], state: Sequence[Tensor]) -> None:
        super().__init__(step)
        self._state, self._has_failed = state, False

    def __call__(self, *tensors: Tensor) -> Result:
        return self._step(*tensors) if self._has_failed else super().__call__(*tensors)

    def _capture_and_replay(self, tensors: tuple[Tensor, ...]) -> Result:
        device = tensors[0].device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        caller = torch.cuda.current_stream(device) if device.type == "cuda" else None
        before, random_state = [tensor.clone() for tensor in self._state], generator.get_state()
        result = self._run_directly(tensors)
        expected, later_random_state = self._outcome(result, before), generator.get_state()
        after = [tensor.clone() for tensor in self._state]
        try:
            self._capture(tensors)
            self._restore(before)
            generator.set_state(random_state)
            pairs = zip(self._outcome(self._replay(tensors), before), expected, strict=True)
            # A NaN is the step's own, and for its caller to find.
            if any((ours - theirs).nan_to_num().norm() > _TOLERANCE * theirs.norm() for ours, theirs in pairs):
                raise ArithmeticError("its replay gave other numbers")
        except Exception as error:
            if caller is not None:  # A capture that fails leaves its own stream in place.
                torch.cuda.set_stream(caller)
            self._captured, self._has_failed = None, True
            warnings.warn(f"a step could not be a CUDA graph, so it is launched more slowly: {error}", stacklevel=1)
        self._restore(after)
        generator.set_state(later_random_state)
        return result

    def _outcome(self, result: Any, before: list[Tensor]) -> list[Tensor]:
        """Return each tensor of a result, and all the changes to the state as one."""
        results = [] if result is None else [result] if isinstance(result, Tensor) else [*result]
        changes = [(now.float() - then).flatten() for now, then in zip(self._state, before, strict=True)]
        return [*(each.float().clone() for each in results), *([torch.cat(changes)] if changes else [])]

    def _restore(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)


def can_record(tensor: Tensor) -> bool:
    return tensor.is_cuda


def record(step: Callable[..., Result], inputs: list[Tensor], stream: torch.cuda.Stream | None) -> Callable[[], Result]:
    """Capture a step, and return what replays it on whatever `inputs` then hold."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as the one that scores, may use the GPU meanwhile.
    with choice.for_a_graph(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = step(*inputs)

    def replay() -> Result:
        graph.replay()
        return result

    return replay
