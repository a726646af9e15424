"""Two fits into one run folder, and what a killed one leaves there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_kan import fit
from lightning_kan._core.files import as_path
from lightning_kan.runs import lock
from tests import toys

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 0.02)


def run(out, steps, during=None):
    options = {"devices": 1, "enable_progress_bar": False, "callbacks": [LambdaCallback(on_train_end=during)]}
    fit(toys.loader(), toys.loader(), model=toys.Logistic(), out=out, max_steps=steps, **options)
    return json.loads((as_path(out) / "summary.json").read_text())["best_step"]


@pytest.mark.parametrize("out", ["run", "memory://locked/run"])
def test_a_second_fit_is_refused_and_changes_nothing(out, monkeypatch):
    def second(*_):
        with pytest.raises(OSError, match=f"another fit is using the run folder '{out}'"):
            run(out, 1)

    monkeypatch.setattr(lock, "_RENEWALS_MISSED", 5000)
    assert run(out, 2, second) == 2
    assert not [path for path in as_path(out).iterdir() if path.name.startswith(("earlier", "."))]


def test_a_killed_holder_keeps_nobody_out_and_its_partial_files_go():
    Path("run/plots").mkdir(parents=True)
    for name in (".last.ckpt.0123abcd.partial", ".summary.json.0123abcd.partial", "plots/.aupr.png.0123abcd.partial"):
        Path("run", name).touch()
    program = f"import filelock; (held := filelock.FileLock('run/{lock.LOCK}')).acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(OSError, match="another fit is using"):
            run("run", 1)
        holder.kill()
    assert run("run", 1) == 1
    assert not [*Path("run").rglob(".*")]


def test_a_remote_lock_that_is_no_longer_renewed_is_taken_over(remote):
    for name in (lock.LOCK, ".last.ckpt.0123abcd.partial"):
        (as_path(remote) / "run" / name).write_text("a killed run's")
    assert run(f"{remote}/run", 1) == 1
    assert not [path for path in (as_path(remote) / "run").iterdir() if path.name.startswith(".")]


def test_a_holder_never_trips_over_its_own_renewals(remote, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 0)
    with lock.locked(folder := as_path(remote) / "run") as check:
        for _ in range(40):
            check()
    assert not (folder / lock.LOCK).exists()


def test_a_fit_that_has_lost_a_remote_folder_reports_no_result(monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 1000)
    path = as_path("memory://lost/run") / lock.LOCK
    with pytest.raises(OSError, match="another fit took over"):
        run("memory://lost/run", 1, lambda *_: path.write_text("another run's"))
    assert (path.read_text(), path.with_name("summary.json").exists()) == ("another run's", False)
