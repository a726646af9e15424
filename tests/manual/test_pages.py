"""The code in the README and the manual runs, in the order of its page, and their links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import average_precision_score

from lightning_kan.cli.join import join_parser
from tests import toys

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore::lightning_kan.solvers.ConvergenceWarning")]
as_a_user = pytest.mark.usefixtures("_in_a_users_folder")

ROOT = Path(__file__).parents[2]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/**/*.md"))
# These start processes of their own, or need a cluster. Here they are parsed, and the strategies' tests run their like.
ONLY_PARSED = re.compile(r"^(torchrun|srun) |strategy ddp|deepspeed\.yaml|\.address ")
# tests/matrix/test_world.py runs the first under torchrun, and the second has a test below.
RUN_APART = ("matrix.md", "adding-a-solver.md")


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.S | re.M)


def run_commands(script, *, quickly=True):
    for line in script.replace("\\\n", " ").splitlines():
        line = shlex.join(words := shlex.split(line, comments=True))
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif (command := re.search(r"\blightning[-_]kan (.*)", line)) is None:
            assert not words or re.match(r"pip|MASTER_ADDR=|if", words[0]), f"nothing runs {line!r}"
        elif words[1] == "join":
            assert join_parser().parse_args(words[2:]).address == words[2]
        elif ONLY_PARSED.search(line) or "--help" in words:
            with pytest.raises(SystemExit, match=r"^0$"):
                toys.program(command[1].removesuffix("'$RESUME'") + " --print_config")
        else:
            briefly = " --trainer.devices 1 --trainer.max_steps 4" if quickly and words[1] == "fit" else ""
            toys.program(command[1] + briefly)


@as_a_user
@pytest.mark.usefixtures("_wandb_offline")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh", "python") and page.name not in RUN_APART],
    ids=lambda p: p.stem,
)
def test_a_pages_code_runs(page):
    for language, code in blocks(page, "sh", "python"):
        if language == "sh":
            run_commands(code)
        else:
            exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@as_a_user
def test_the_readmes_commands_learn():
    for _, script in blocks(README, "sh"):
        run_commands(script, quickly=False)
    assert average_precision_score(pd.read_csv("table.csv").label, pd.read_csv("scores.csv").score) > 0.8
    np.testing.assert_allclose(np.load("nmf/W.npy") @ np.load("nmf/H.npy"), np.load("matrix.npy"), atol=0.1)


@as_a_user
def test_the_readmes_program_learns_with_no_remark():
    (_, estimator), (_, program) = blocks(README, "python")
    given = "import pandas; X = pandas.read_csv('new.csv'); y = pandas.read_csv('table.csv').label; X_new = X\n"
    keep = "probabilities[:, 1].tofile('estimated'); scores.numpy().tofile('scores')"
    command = [sys.executable, "-c", given + estimator + program + keep]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert not re.search(r"\.py:\d+:(?! The `srun`)|Tip|TPU", done.stderr), done.stderr
    for name in ("estimated", "scores"):
        assert average_precision_score(pd.read_csv("table.csv").label, np.fromfile(name)) > 0.8


@as_a_user
def test_the_added_solver_finds_the_clusters_of_scikit_learn(monkeypatch, capsys):
    random = np.random.default_rng(0)
    np.save("matrix.npy", x := np.repeat(4 * np.eye(3), 30, 0) + random.normal(size=(90, 3)))
    (_, classes), (_, use), (_, commands) = blocks(ROOT / "docs/adding-a-solver.md", "sh", "python")
    Path("kmeans.py").write_text(classes)
    Path("script.py").write_text(classes + use)
    model = runpy.run_path("script.py", run_name="__main__")["model"]
    assert model.converged
    assert model.objective == pytest.approx(KMeans(3, n_init=10, random_state=0).fit(x).inertia_)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    run_commands(commands, quickly=False)
    np.testing.assert_allclose(np.load("run/centres.npy"), model.fitted["centres"])
    assert "the centres and their sums" in capsys.readouterr().out
    del sys.modules["kmeans"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", text).lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_is_in_a_table_of_pages():
    for page in PAGES:
        index = README if page.parent.name == "docs" else ROOT / "docs/solvers.md"
        assert f"]({page.relative_to(index.parent)})" in index.read_text()
