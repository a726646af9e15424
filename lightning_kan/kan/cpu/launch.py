"""Sizes the parts and the scratch of a pass, and runs it. The tensors are contiguous float32, of shapes that agree."""

import numpy as np
import torch
from torch import Tensor

from lightning_kan.kan.cpu import entry, passes, threads
from lightning_kan.kan.cpu.blocks import PANEL
from lightning_kan.kan.cpu.job import BACKWARD, FIELDS, FORWARD, JOB, PACK_GRADIENT
from lightning_kan.kan.cpu.simd import LANES

_WORKER = entry.compile_worker()

_MOST_SAMPLES = 512  # In a forward part: enough to repay copying the weights, few enough for the sums to stay in cache.
_MOST_SPLINES = 512  # In a chunk, for the same two reasons.
_MOST_BACKWARD_SPLINES = 256  # A backward chunk has four blocks of this height, which must fit a 512 KB cache.
_MOST_WEIGHTS = 400_000  # In a backward chunk, which holds them and their gradients.
_LEAST_SHARED_WORK = 2_000_000  # Multiply-adds. Less is done before another thread has woken.
_BASIS_COST = 16  # Making a Gaussian takes about as long as this many multiply-adds.

Arrays = dict[str, Tensor | None]


def forward(arrays: Arrays, samples: int, inputs: int, outputs: int, grids: int, spacing: float) -> None:
    """Fill ``arrays["y"]``. The keys are the address fields of ``JOB``."""
    team = _team(samples * inputs * grids * (outputs + _BASIS_COST))
    chunk = _widest_chunk(inputs, grids, _MOST_SPLINES)
    parts = _round_up(-(-samples // _MOST_SAMPLES), team)
    part_size = _round_up(-(-samples // parts), LANES)
    scratch = passes.forward_scratch(chunk, grids, outputs, part_size)
    sizes = {"samples": samples, "inputs": inputs, "outputs": outputs, "grids": grids, "spacing": spacing}
    _run(FORWARD, samples, part_size, scratch, team, arrays, chunk=chunk, **sizes)


def backward(arrays: Arrays, samples: int, inputs: int, outputs: int, grids: int, spacing: float) -> None:
    """Fill the gradients in ``arrays`` that are not None."""
    team = _team(samples * inputs * grids * (outputs + _BASIS_COST))
    chunk = _widest_chunk(inputs, grids, _MOST_BACKWARD_SPLINES)
    # Several parts for each thread, so that all end together, but no narrower than a vector unless one would be idle.
    while chunk > LANES and (chunk * grids * outputs > _MOST_WEIGHTS or (team > 1 and inputs < 4 * team * chunk)):
        chunk = _round_up(chunk // 2, LANES)
    chunk = min(chunk, -(-inputs // team))
    arrays = {**arrays, "packed": _floats(passes.packed_size(samples, outputs))}
    sizes = {"samples": samples, "inputs": inputs, "outputs": outputs, "grids": grids, "spacing": spacing}
    _run(PACK_GRADIENT, samples, PANEL, 0, _team(samples * outputs * _BASIS_COST * 4), arrays, **sizes)
    _run(BACKWARD, inputs, chunk, passes.backward_scratch(chunk, grids, outputs), team, arrays, chunk=chunk, **sizes)


def _team(work: int) -> int:
    # All of torch's threads or one: OpenMP would end and restart threads for a team of any other size.
    return torch.get_num_threads() if work >= _LEAST_SHARED_WORK else 1


def _widest_chunk(inputs: int, grids: int, most_splines: int) -> int:
    chunk = max(1, min(PANEL, most_splines // grids))
    return min(inputs, chunk - chunk % LANES if chunk > LANES else chunk)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _floats(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device="cpu")


def _run(kind: int, extent: int, part_size: int, scratch_size: int, team: int, arrays: Arrays, **sizes: float) -> None:
    parts = -(-extent // part_size)
    arrays = {**arrays, "scratch": _floats(min(team, parts) * scratch_size)}
    fields: dict[str, float] = {name: array.data_ptr() for name, array in arrays.items() if array is not None}
    fields.update(sizes, kind=kind, parts=parts, part_size=part_size, scratch_size=scratch_size)
    job = np.array(tuple([fields.get(name, 0) for name in FIELDS]), dtype=JOB)
    threads.run(_WORKER.address, job.ctypes.data, team if parts > 1 else 1, owner=(job, arrays))
