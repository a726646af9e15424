"""The tile shapes that each kernel may use, and the timing that picks one for a problem."""

import functools
import statistics
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

_TIMINGS = 5
_SHORTEST_WAIT, _LONGEST_WAIT = 1 << 13, 1 << 19


class Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    warps: int = 4
    stages: int = 3
    slots: int = 1


# By kernel, and by the type of the products. The first of each list is the one to use where nothing may be timed.
TILES: dict[str, dict[str, list[Tile]]] = {
    "forward": {
        "half": [Tile(64, 64, 64), Tile(64, 32, 64)],
        "tf32": [Tile(64, 32, 64)],
        "ieee": [Tile(64, 16, 64, 2, 1), Tile(32, 16, 64, 2, 1)],
    },
    "input_gradient": {
        "half": [Tile(64, 64, 64), Tile(64, 64, 64, 8)],
        "tf32": [Tile(128, 32, 64, 8)],
        "ieee": [Tile(64, 64, 16, 8, 2)],
    },
    "weight_gradient": {
        "half": [Tile(64, 32, 64, slots=4), Tile(64, 16, 64, slots=4)],
        "tf32": [Tile(32, 64, 64, slots=2)],
        "ieee": [Tile(16, 64, 64, 8, 2, slots=2)],
    },
}

_fastest: dict[Hashable, Tile] = {}


def products(dtype: torch.dtype) -> str:
    """Return "half", or for float32 "tf32" if torch's own products may use that, and otherwise "ieee"."""
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def covering(size: int) -> int:
    """Return the shortest side that `tl.dot` takes and that is at least `size`."""
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def candidates(kernel: str, products: str, inputs: int, outputs: int) -> list[Tile]:
    """Return the kernel's tiles, cut down to a narrow layer."""
    cut = (
        tile._replace(inputs=min(tile.inputs, covering(inputs)), outputs=min(tile.outputs, covering(outputs)))
        for tile in TILES[kernel][products]
    )
    return list(dict.fromkeys(cut))


def fastest(problem: Hashable, tiles: list[Tile], run: Callable[[Tile], object], device: torch.device) -> Tile:
    """Return the tile with which `run` is fastest. They are timed once for each `problem`, where timing is allowed."""
    if len(tiles) == 1 or not may_time(device):
        return tiles[0] if torch.are_deterministic_algorithms_enabled() else _fastest.get(problem, tiles[0])
    if problem not in _fastest:
        _fastest[problem] = min(tiles, key=lambda tile: device_seconds(lambda: run(tile)))
    return _fastest[problem]


def may_time(device: torch.device) -> bool:
    """Whether tiles may be timed. That changes the order of sums between runs, and a graph cannot capture a wait."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return False
    return not torch.cuda.is_current_stream_capturing()


def device_seconds(work: Callable[[], object]) -> float:
    """Return the median time that the device takes over `work`, without the host's time to launch it."""
    work()
    length, seconds = _SHORTEST_WAIT, list[float]()
    while len(seconds) < _TIMINGS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # One thread adds up each column, which keeps the device busy while the host queues the work.
        torch.ones(length, 2, device="cuda").cumsum(0)
        start.record()
        work()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time or length >= _LONGEST_WAIT:
            seconds.append(start.elapsed_time(end) / 1000)
        else:
            length *= 4
    return statistics.median(seconds)
