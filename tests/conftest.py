import gc
import logging
import os
import sys
import uuid

import fsspec
import pytest
import torch


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all that the tests have imported.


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


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(_s3_server, tmp_path, monkeypatch):
    """The URL of an empty bucket on an S3 server on loopback. Processes that the test starts reach it too."""
    made_up = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    files = dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), str(tmp_path / "no-such-file"))
    for name, value in (made_up | files | {"ENDPOINT_URL": _s3_server, "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}"


@pytest.fixture(params=["memory", "s3"])
def remote(request, tmp_path, monkeypatch):
    """The URL of an empty remote folder, of each kind in turn. Local copies go into the test's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return request.getfixturevalue("s3") if request.param == "s3" else f"memory://{uuid.uuid4().hex}"
