"""Decides, once for each shape, whether the Triton kernels are right, and whether they are faster than ``plain``.

The trial runs on numbers of its own, so it changes no random state and holds none of the caller's tensors.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_kan.kan import operators, plain
from lightning_kan.kan.triton import norm, ops, tiles

Result = TypeVar("Result")

_ROWS = (64, 512, 4096, 32768)  # A batch is judged by a trial at the nearest of these.
_ROWS_CHECKED = 257
_MOST_BASIS_VALUES = 1 << 28  # Plain holds several copies of its basis, so beyond this it is not even tried.
_TOLERANCES = {"ieee": 1e-4, "tf32": 1e-2, "half": 5e-2}
_ROUNDS = 7
_LAYER_ARGUMENTS = 7


class Shape(NamedTuple):
    """A problem to try. ``base`` is "none", "shared" (the SiLU takes ``z``) or "apart"; ``training`` adds backward.

    A ``normed`` one has its LayerNorm in the kernels.
    """

    device: torch.device
    dtype: torch.dtype
    rows: int
    inputs: int
    outputs: int
    grids: int
    base: str
    training: bool
    normed: bool = False


verdicts: dict[tuple[Any, ...], bool] = {}
_lock = threading.Lock()
_context = threading.local()


@contextlib.contextmanager
def for_a_graph() -> Iterator[None]:
    """Make trials count the device's time alone, since launches cost nothing in the replay of a CUDA graph."""
    _context.graphed = True
    try:
        yield
    finally:
        _context.graphed = False


def is_graphed() -> bool:
    return getattr(_context, "graphed", False)


def trial_rows(rows: int) -> int:
    """Round a batch size to that of a trial, by comparisons alone, so that ``torch.compile`` keeps it symbolic."""
    for size in _ROWS[:-1]:
        if rows <= 3 * size:
            return size
    return _ROWS[-1]


@torch.compiler.assume_constant_result
def use_kernels(only_if_faster: bool, *fields: Any) -> bool:
    """Whether to use the kernels for ``Shape(*fields)``. Ones that fail or disagree warn once, and are dropped."""
    shape, graphed = Shape(*fields), is_graphed()
    timed = only_if_faster and not torch.are_deterministic_algorithms_enabled()
    key = shape, tiles.products(shape.dtype), timed, graphed
    if key not in verdicts and not ops.has_given_up():
        if shape.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return verdicts.get((*key[:-1], not graphed), False)
        verdicts[key] = apart(shape.device, lambda: _trial(shape, timed, graphed))
    return not ops.has_given_up() and verdicts[key]


def apart(device: torch.device, work: Callable[[], Result]) -> Result:
    """Run ``work`` in a new thread, free of the caller's autocast, inference mode, saved-tensor hooks and tracing."""

    def on_a_stream() -> Result:
        if device.type != "cuda":
            return work()
        torch.cuda.set_device(device)  # A new thread begins on GPU 0, and would open a context there.
        # No stream of this priority is anyone else's, so none is being captured.
        with torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
            return work()

    with _lock, ThreadPoolExecutor(1) as thread:
        return thread.submit(on_a_stream).result()


def _trial(shape: Shape, timed: bool, graphed: bool) -> bool:
    try:
        if not _agrees(shape._replace(rows=min(shape.rows + 1, _ROWS_CHECKED))):
            return False
        if not (timed and shape.device.type == "cuda") or shape.rows * shape.inputs * shape.grids > _MOST_BASIS_VALUES:
            return True
        ours, theirs = (_pass(shape, function) for function in (with_kernels, with_plain))
        return seconds(ours, graphed) <= seconds(theirs, graphed)
    except torch.OutOfMemoryError:
        return True  # The kernels need far less memory than their trial.


def _agrees(shape: Shape) -> bool:
    ours, exact = _pass(shape, with_kernels)(), _pass(shape._replace(dtype=torch.float64), with_plain)()
    if not (error := distance(ours, exact)) <= tolerance(shape.dtype):
        ops.give_up(f"differ from plain PyTorch by {error:.2g} for {shape.inputs} inputs and {shape.outputs} outputs")
    return not ops.has_given_up()


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error."""
    pairs = ((a.double(), b.double()) for a, b in zip(found, expected, strict=True))
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-300) for a, b in pairs]).max().item()


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES[tiles.products(dtype)]


def with_kernels(dtype: torch.dtype, *layer: Any) -> Tensor:
    return ops.layer(*layer, dtype) if plain_function(layer) is plain.layer else norm.layer(dtype, *layer)


def with_plain(dtype: torch.dtype, *layer: Any) -> Tensor:
    if dtype == torch.float64:
        return plain_function(layer)(*operators.cast(layer, dtype))
    return in_precision(plain_function(layer), dtype, *layer)


def plain_function(layer: tuple[Any, ...]) -> Callable[..., Tensor]:
    """Return the function of ``plain`` that takes these arguments."""
    return plain.layer if len(layer) == _LAYER_ARGUMENTS else plain.normed_layer


def in_precision(function: Callable[..., Tensor], dtype: torch.dtype, *layer: Any) -> Tensor:
    is_half = dtype != torch.float32
    with torch.autocast(layer[0].device.type, dtype if is_half else None, enabled=is_half, cache_enabled=False):
        return function(*layer)


def _pass(shape: Shape, function: Callable[..., Tensor]) -> Callable[[], list[Tensor]]:
    """Return what runs the layer, on the same numbers for any function, and gives its output and gradients."""
    generator = torch.Generator(shape.device).manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=shape.device, dtype=torch.float32)

    rows, inputs, outputs, grids = shape.rows, shape.inputs, shape.outputs, shape.grids
    z, spline = normal(rows, inputs), normal(outputs, inputs * grids) / inputs**0.5
    x = normal(rows, inputs) if shape.base == "apart" else None
    base = [None, None] if shape.base == "none" else [normal(outputs, inputs) / inputs**0.5, normal(outputs)]
    grid, y_grad = torch.linspace(-2, 2, grids, device=shape.device, dtype=torch.float32), normal(rows, outputs)
    affine = [1 + normal(inputs) / 4, normal(inputs) / 4] if shape.normed else []
    tensors = z, x, spline, *base, *affine
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor is not None and shape.training]
    y_grad = (y_grad + 1).to(shape.dtype)  # With a mean of 0, a bias's gradient could cancel down to its rounding.

    def run() -> list[Tensor]:
        y = function(shape.dtype, z, x, grid, 4 / max(grids - 1, 1), spline, *base, *affine, *[0.1] * shape.normed)
        # The caller may be in a backward pass itself, whose thread for this device would then be waiting for us.
        with torch.autograd.set_multithreading_enabled(False):
            return [y.detach(), *(torch.autograd.grad(y, leaves, y_grad) if leaves else ())]

    return run


def seconds(work: Callable[[], object], graphed: bool) -> float:
    """Return the median time of some work, with that of launching it unless a graph is to do so."""
    if graphed:
        return tiles.device_seconds(work)
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        work()
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
