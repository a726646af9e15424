"""A new user's first steps: in a new environment, with no compiler, no extras and a read-only package folder.

`make test-install` runs these. They download the dependencies.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[1]
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=1500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def sources(package):
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in files}


def obey_permissions():
    """root would write to a read-only folder."""
    if sys.platform == "linux" and os.geteuid() == 0:
        ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of what a build reads, with the working tree's changes."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("lightning_kan", "callbacks", "strategies", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("_lightning_kan_entry.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def environment(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    call(sys.executable, "-m", "venv", folder / "venv")
    pip = folder / "venv/bin/pip"
    call(pip, "wheel", "--no-deps", "--wheel-dir", folder, shutil.copytree(project, folder / "source"))
    (wheel,) = folder.glob("*-py3-none-any.whl")
    call(pip, "install", "--only-binary", ":all:", "--constraint", ROOT / "constraints.txt", wheel)
    (package,) = folder.glob("venv/lib/*/site-packages/lightning_kan")
    call("chmod", "-R", "a-w", package)
    yield folder, package
    call("chmod", "-R", "u+w", package)
    shutil.rmtree(folder)


@pytest.fixture
def user(environment, tmp_path):
    """Run a program of the new environment, which is all that is on the path."""
    programs = environment[0] / "venv/bin"
    place = {
        "env": {"PATH": str(programs), "HOME": str(environment[0])},
        "cwd": tmp_path,
        "preexec_fn": obey_permissions,
    }

    def run(program, *arguments, failing=False):
        if failing:
            return subprocess.run(
                [programs / program, *arguments], capture_output=True, text=True, timeout=300, **place
            )
        done = call(programs / program, *arguments, **place)
        assert not re.search(r"\.py:\d+:|warning|Tip|TPU", done.stderr), done.stderr
        return done.stdout

    return run


def test_the_wheel_holds_the_package_alone_and_it_is_read_only(project, environment, user):
    package = environment[1]
    assert sources(package) == sources(project / "lightning_kan")
    top_level = next(package.parent.glob("lightning_kan-*/top_level.txt")).read_text().split()
    assert top_level == ["_lightning_kan_entry", "lightning_kan"]
    assert "PermissionError" in user("python", "-c", f"open('{package}/kan/new', 'w')", failing=True).stderr


def test_a_git_url_installs_the_same(project, environment, tmp_path):
    source, author = shutil.copytree(project, tmp_path / "source"), ("-c", "user.name=test", "-c", "user.email=test")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-verify", "--message", "Add the project")):
        call("git", *command, cwd=source)
    call(
        environment[0] / "venv/bin/pip", "install", "--no-deps", "--target", tmp_path / "site", f"git+{source.as_uri()}"
    )
    assert sources(tmp_path / "site/lightning_kan") == sources(project / "lightning_kan")


def test_a_messy_csv_trains_on_two_workers_and_predicts(user, tmp_path):
    random = np.random.default_rng(0)
    amount, city = random.normal(2000, 500, 900), random.choice(["Köln", " Wien", "Zürich "], 900)
    left = amount + 400 * (city == "Köln") + random.normal(0, 100, 900) > 2700
    frame = pd.DataFrame({"Betrag": amount.round(2), "Stadt": city, "Alter": random.choice(["31", "45", "N/A"], 900)})
    frame["Tag"] = pd.date_range("2023-01-01", periods=900).strftime("%d.%m.%Y")
    spreadsheet = {"sep": ";", "decimal": ",", "index": False, "encoding": "cp1252", "lineterminator": "\r\n"}
    frame.assign(label=np.where(left, "yes", "No")).to_csv(tmp_path / "table.csv", **spreadsheet)
    frame.iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    fit = "fit --data.path table.csv --data.target label --trainer.devices 2 --out run"
    assert "Best validation AUPR" in user("lightning-kan", *fit.split())
    user("lightning-kan", "predict", "--ckpt_path", "run/best.ckpt", "--data.path", "new.csv")
    assert average_precision_score(left, pd.read_csv(tmp_path / "scores.csv").score) > 0.85


def test_the_notebooks_code_runs(user):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    program = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert float(user("python", "-c", program).split()[-1]) > 0.6


@pytest.mark.parametrize("name", ["cox", "falkon", "mds", "nmf", "pet", "recommenders"])
def test_a_solvers_example_runs(name, user, environment, tmp_path):
    assert float(user("python", shutil.copy(ROOT / f"examples/solvers/{name}.py", tmp_path)).split()[-1]) > 0
    assert [*tmp_path.rglob("*.png")]
    if name == "cox":
        assert [*environment[0].glob(".cache/numba/**/*.nbc")], "the compiled kernels were not kept"


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("fit --model BoostedTrees", "boosting"),
        ("compare", "boosting"),
        ("fit --trainer.strategy kan_deepspeed", "deepspeed"),
        ("fit --trainer.logger WandbLogger", "wandb"),
    ],
)
def test_a_missing_extra_is_named_in_one_line(line, extra, user, tmp_path):
    (tmp_path / "table.csv").write_text("a,label\n" + "1,0\n2,1\n" * 20)
    done = user("lightning-kan", *line.split(), "--data.path", "table.csv", "--data.target", "label", failing=True)
    assert done.returncode == 1
    (message,) = done.stderr.splitlines()
    assert f"lightning-kan[{extra}]" in message
