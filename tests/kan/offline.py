"""Compiles the Triton kernels for a GPU that is not here, with the arguments that a real launch would pass."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightning_kan.kan.triton import kernels, launch, tiles


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


class _AbsentDevice:
    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return self._capability  # Triton keeps the code of each device apart.

    def get_current_stream(self, device):
        return 0


class _CompilingOnly:
    def __init__(self, kernel, compiled):
        self._kernel, self._compiled = kernel, compiled

    def __getitem__(self, grid):
        return lambda *args, **options: self._compiled.append(self._kernel.warmup(*args, grid=grid, **options))


@contextmanager
def _replaced(owner, name, value):
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


@contextmanager
def _absent_device(capability):
    earlier = triton.runtime.driver.active if torch.cuda.is_available() else None
    triton.runtime.driver.set_active(_AbsentDevice(capability))
    try:
        yield
    finally:
        triton.runtime.driver.set_active(earlier)


def compile_pass(capability, kernel, products, tile, *, inputs=768, outputs=64, dtype=torch.bfloat16, normed=False):
    """Return the compiled main kernel of a pass, after compiling its helpers too."""
    dtype = dtype if products == "half" else torch.float32
    z, y_grad = torch.empty(512, inputs), torch.empty(512, outputs, dtype=dtype)
    weights = torch.empty(outputs, inputs * 8), torch.empty(outputs, inputs)
    norm = launch.Norm(torch.empty(2, 512), *torch.empty(2, inputs)) if normed else launch.Norm()
    layer = launch.Layer(z, z, torch.empty(8), 0.5, *weights, dtype, norm)
    arguments = {
        "forward": [torch.empty(outputs)],
        "input_gradient": [y_grad, z, z],
        "weight_gradient": [y_grad, *weights],
    }
    main, helpers = [], []
    with (
        _absent_device(capability),
        _replaced(kernels, kernel, _CompilingOnly(getattr(kernels, kernel), main)),
        _replaced(kernels, "pack", _CompilingOnly(kernels.pack, helpers)),
        _replaced(kernels, "unpack", _CompilingOnly(kernels.unpack, helpers)),
        _replaced(tiles, "fastest", lambda *_: tile),
        _replaced(tiles, "products", lambda _: products),
    ):
        getattr(launch, kernel)(layer, *arguments[kernel])
    assert helpers
    return main[0]


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return Resources(registers, stack, compiled.metadata.shared, compiled.asm["ptx"])
