"""What only a fresh interpreter shows: imports, the cache on disk, forks and other instruction sets."""

import os
import platform

import pytest

# Defines `check()`, which runs a shape with a ragged edge in every dimension, large enough to use both threads.
CHECK = """
import torch
from lightning_kan.kan import FastKAN

torch.set_num_threads(2)
model, reference = FastKAN([77, 91, 3], backend="cpu"), FastKAN([77, 91, 3], backend="plain")
reference.load_state_dict(model.state_dict())
x = torch.randn(157, 77, requires_grad=True)

def results(model):
    y = model(x)
    return y, torch.autograd.grad(y.square().mean(), [x, *(p for p in model.parameters() if p.requires_grad)])

def check():
    torch.testing.assert_close(results(model), results(reference), rtol=1e-4, atol=1e-4)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_loads_lazily_from_the_cache_then_survives_threads_and_forks(run_python):
    import lightning_kan.kan.cpu.launch  # noqa: F401  (fills the cache)

    program = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor

assert "numba" not in sys.modules
check()
from lightning_kan.kan.cpu import launch, ops
assert launch._WORKER.cache_hits == 1

with ThreadPoolExecutor(2) as pool:
    for call in [pool.submit(check) for _ in range(10)]:
        call.result()

def score(rows):
    with torch.no_grad():
        return model(torch.stack(rows))

loader = torch.utils.data.DataLoader(
    x.detach(), batch_size=80, collate_fn=score, num_workers=1, multiprocessing_context="fork", timeout=60
)
assert torch.equal(torch.cat(list(loader)), model(x))
check()

# A child that keeps two threads cannot use its parent's OpenMP pool.
layer = model.layers[0]
arguments = x.detach(), None, layer.rbf.grid, 0.5, layer.spline_linear.weight.detach(), None, None
expected = ops.layer(*arguments).tolist()
child = multiprocessing.get_context("fork").Process(
    target=lambda: sys.exit(ops.layer(*arguments).tolist() != expected), daemon=True
)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    run_python(CHECK + program, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
def test_an_avx2_build_works_with_nowhere_to_cache(run_python, tmp_path):
    import llvmlite.binding

    if not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor cannot run AVX2")
    (tmp_path / "file").touch()
    program = """
import warnings
warnings.simplefilter("error", RuntimeWarning)
check()
from lightning_kan.kan.cpu import launch
print(launch.LANES, launch._WORKER.cache_hits)
"""
    printed = run_python(
        CHECK + program,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma",
        # The only place that Numba may use lies under a file, where not even root can write.
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
    )
    assert printed.split() == ["8", "0"]
