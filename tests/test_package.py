import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_kan

ROOT = Path(lightning_kan.__file__).parent
SHARED = {path.stem for path in ROOT.glob("*.py")} - {"__init__", "__main__", "export"}
MAY_IMPORT = {
    "kan": set(),
    "matrix": {"data"},  # For `DistMatrix.load`.
    "data": {"compiling", "explanations", "matrix"},
    "solvers": SHARED | {"kan", "data", "matrix"},
    "strategies": SHARED | {"matrix"},
    "callbacks": SHARED,
    "models": SHARED | {"kan", "data"},
}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    ours = {name.split(".")[1] for name in imports(folder) if name.startswith("lightning_kan.")}
    assert ours - {folder} <= MAY_IMPORT[folder]


@pytest.mark.parametrize("folder", ["kan", "matrix"])
def test_the_network_and_the_matrix_know_nothing_of_lightning(folder):
    assert "lightning" not in {name.split(".")[0] for name in imports(folder)}


@pytest.mark.timeout(120)
def test_importing_registers_the_strategies_and_loads_nothing_heavy():
    program = """
import sys
sys.modules["cloudpickle"] = None  # The device tests and benchmark must run without it.
import lightning, torch
before = set(sys.modules)
import lightning_kan
assert {"kan_ps", "kan_ps_ensemble", "kan_deepspeed"} <= set(lightning.pytorch.strategies.StrategyRegistry)
assert not torch.cuda.is_initialized()
print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "lightning_kan" in loaded
    assert not {
        "numba",
        "matplotlib",
        "jsonargparse",
        "wandb",
        "lightgbm",
        "catboost",
        "deepspeed",
        "triton",
        "onnx",
    } & set(loaded)
