import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start_job(tmp_path):
    """Start `job.py`, perhaps under a launcher. Whatever is still running when the test ends is killed."""
    started = []

    def start(launcher=(), variables=None, **options):
        command = [sys.executable, *launcher, Path(__file__).with_name("job.py"), tmp_path, json.dumps(options)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
        with (tmp_path / f"job{len(started)}.log").open("w") as output:
            started.append(psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        return started[-1]

    yield start
    for number, process in enumerate(started):
        print((tmp_path / f"job{number}.log").read_text()[-3000:])
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()
