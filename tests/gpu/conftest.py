"""The device tests. They need only torch, triton, lightning, numba, pyarrow and pytest."""

import os

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
    yield torch.device("cuda", 0)
    torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def device(request):
    """Where the Triton kernels run: on the GPU, or under Triton's interpreter on the CPU."""
    return torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def _kernels_never_fall_back(monkeypatch):
    from lightning_kan.kan.triton import ops

    monkeypatch.setattr(ops, "_problem", None)
    yield
    torch.set_float32_matmul_precision("highest")
    assert not ops.has_given_up()
