import os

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
