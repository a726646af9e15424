"""The Triton kernels with no GPU: interpreted against `plain`, and compiled for two generations of GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_kan.kan import FastKAN
from lightning_kan.kan.triton import tiles

pytestmark = [pytest.mark.timeout(400), pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")]

ROOT = Path(__file__).parents[2]
# Cards of the sm_86 and sm_89 families run the code for sm_80, and allow a block this much.
SHARED_BYTES = 99 * 1024
CHOICES = [(kernel, kind, tile) for kernel, kinds in tiles.TILES.items() for kind in kinds for tile in kinds[kind]]


def test_the_device_tests_of_the_kernels_pass_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_kernels.py"]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 20


@pytest.mark.parametrize(("capability", "normed"), [(80, False), (90, True)])
@pytest.mark.parametrize(
    ("kernel", "products", "tile"),
    CHOICES,
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else value,
)
def test_each_tile_compiles_within_the_limits(capability, normed, kernel, products, tile):
    from tests.kan import offline

    found = offline.resources(offline.compile_pass(capability, kernel, products, tile, normed=normed))
    assert found.spilled_bytes == 0
    assert found.shared_bytes <= SHARED_BYTES
    instructions = set(re.findall(r"^\s*(?:@\S+ )?([a-z]\S+)", found.ptx, re.M))
    products_on = {kind for name in instructions if "mma" in name for kind in ("tf32", "bf16") if kind in name}
    assert products_on == {"half": {"bf16"}, "tf32": {"tf32"}, "ieee": set()}[products]
    assert not [name for name in instructions if name.startswith(("atom.", "red."))]


@pytest.mark.parametrize("kernel", tiles.TILES)
def test_the_narrowest_layer_compiles_in_float16(kernel):
    from tests.kan import offline

    tile = tiles.candidates(kernel, "half", 1, 1)[0]
    compiled = offline.compile_pass(80, kernel, "half", tile, inputs=1, outputs=1, dtype=torch.float16)
    assert offline.resources(compiled).spilled_bytes == 0


def test_a_model_made_for_a_gpu_runs_on_the_cpu_kernel(kernel_calls):
    FastKAN([5, 4], backend="triton")(torch.randn(9, 5))
    assert kernel_calls == ["forward"]
