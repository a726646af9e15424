"""The one compiled entry point of the kernels, and its cache on disk."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from lightning_kan.kan.cpu.job import BACKWARD, FORWARD, JOB
from lightning_kan.kan.cpu.passes import backward, forward, pack_gradient
from lightning_kan.kan.cpu.simd import at, instruction, take_ticket

_NEXT_PART, _NEXT_THREAD = 0, 8  # Where the counters lie in a JOB, in bytes.
_PATIENCE_SECONDS = 60.0


@instruction(numba.from_dtype(JOB), types.int64)
def _job_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.ArrayType(ir.IntType(8), JOB.itemsize).as_pointer())


def compile_worker() -> Any:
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
                forward(job, part * job.part_size, scratch)
            elif job.kind == BACKWARD:
                backward(job, part * job.part_size, scratch)
            else:
                pack_gradient(job, part * job.part_size)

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
    """Let workers that start together wait for the first one's code. Without a lock in time, each compiles its own."""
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
