import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.timeout(300)

ROOT = Path(__file__).parents[1]


def test_the_demo_ends_with_the_score_and_the_checkpoint(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "examples/digits.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    score, path = (line.split(": ")[1] for line in done.stdout.splitlines()[-2:])
    assert float(score) > 0.9
    assert Path(path) == tmp_path / "best.ckpt"


def test_the_notebook_fits_twice_loads_and_predicts_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=280, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    returned, loaded, recorded, predicted = map(float, re.findall(r"AUPR (\d\.\d{4})", printed))
    assert returned == loaded > 0.6
    assert recorded == predicted > 0.6


def test_the_notebook_of_a_working_day_keeps_its_promises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in nbformat.read(ROOT / "examples/fraud.ipynb", as_version=4).cells:
        exec(cell.source if cell.cell_type == "code" else "", names)
    assert names["aupr"] > 5 * names["y_new"].mean()
    assert 0.4 < names["precision"] < 0.85
    assert names["importance"].index[0] in ("amount", "shop", "distance")


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("nmf", 0.99, 1),
        ("mds", 1, 100),
        ("pet", 0, 0.2),
        ("cox", 0.7, 1),
        ("falkon", 0.9, 1),
        ("trees", 0.9, 1),
        ("recommenders", 0.4, 1),
    ],
)
def test_a_solvers_example_draws_and_ends_with_a_good_figure(name, least, most, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / f"examples/solvers/{name}.py"))
    assert least <= float(capsys.readouterr().out.split()[-1]) <= most
    assert [*tmp_path.rglob("*.png")]
