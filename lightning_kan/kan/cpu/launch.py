"""Compiles the kernels' one entry point, and sizes and runs each pass. The tensors are contiguous float32."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from torch import Tensor

from lightning_kan._native import threads
from lightning_kan.kan.cpu import passes
from lightning_kan.kan.cpu.blocks import PANEL
from lightning_kan.kan.cpu.passes import BACKWARD, FIELDS, FORWARD, JOB, PACK_GRADIENT
from lightning_kan.kan.cpu.simd import LANES, at, instruction, take_ticket

_MOST_SAMPLES = 512  # In a forward part: enough to repay copying the weights, few enough for the sums to stay in cache.
_MOST_SPLINES = 512  # In a chunk, for the same two reasons.
_MOST_BACKWARD_SPLINES = 256  # A backward chunk has four blocks of this height, which must fit a 512 KB cache.
_MOST_WEIGHTS = 400_000  # In a backward chunk, which holds them and their gradients.
_LEAST_SHARED_WORK = 2_000_000  # Multiply-adds. Less is done before another thread has woken.
_BASIS_COST = 16  # Making a Gaussian takes about as long as this many multiply-adds.
_NEXT_PART, _NEXT_THREAD = 0, 8  # Where the counters lie in a JOB, in bytes.
_PATIENCE_SECONDS = 60.0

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


@instruction(numba.from_dtype(JOB), types.int64)
def _job_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.ArrayType(ir.IntType(8), JOB.itemsize).as_pointer())


def _compile_worker() -> Any:
    """Return a Numba C function ``void work(JOB *job)``, which takes parts of the job until none is left.

    Any number of threads may run it on one job. It allocates nothing and never touches Python. It comes from Numba's
    cache if it can; a cache that cannot be read or written only costs the time to compile.
    """
    # Numba notices a change in this file only. The digest of the others joins its cache key through the closure.
    sources = sorted((file for file in resources.files(__package__).iterdir() if file.name.endswith(".py")), key=str)
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()

    def work(address: int) -> None:
        _ = digest
        job = _job_at(address)
        thread = -1
        while True:
            part = take_ticket(address + _NEXT_PART)
            if part >= job.parts:
                return
            if thread < 0:
                thread = take_ticket(address + _NEXT_THREAD)
            scratch = at(job.scratch) + thread * job.scratch_size
            if job.kind == FORWARD:
                passes.forward(job, part * job.part_size, scratch)
            elif job.kind == BACKWARD:
                passes.backward(job, part * job.part_size, scratch)
            else:
                passes.pack_gradient(job, part * job.part_size)

    signature = types.void(types.intp)
    # This is most of the time that loading from the cache takes, and processes need not queue for it.
    cpu_target.target_context.refresh()
    try:
        with _one_process_at_a_time():
            return numba.cfunc(signature, cache=True, error_model="numpy")(work)
    except Exception:  # No writable folder, a full disk and a damaged file each raise something else.
        return numba.cfunc(signature, error_model="numpy")(work)


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Hold a lock, so that workers wait for the first one's code. Without it in time, each compiles its own."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Locking this very file needs no write permission, and the lock ends with the process however that ends.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(open(__file__, "rb"))
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.02)
                else:
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                    break
        yield


_WORKER = _compile_worker()
