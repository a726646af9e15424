import os
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    threads, environment = torch.get_num_threads(), dict(os.environ)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    # `seed_everything` and Lightning's launchers leave variables that would reach later tests and their workers.
    for name in os.environ.keys() - environment.keys() - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]


@pytest.fixture
def _wandb_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    yield
    if (wandb := sys.modules.get("wandb")) is not None:
        wandb.finish()
        wandb.teardown()
