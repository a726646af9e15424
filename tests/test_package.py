import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_kan

ROOT = Path(lightning_kan.__file__).parent
# From the bottom up. A part may import only from the layers below its own.
LAYERS = (
    {"metrics", "_native"},
    {"_core"},
    {"kan", "data"},
    {"matrix", "_lightning"},
    {"_distributed"},
    {"models", "solvers", "callbacks", "strategies"},
    {"runs", "export"},
    {"cli", "estimators"},
)
NEVER = {
    "kan": set().union(*LAYERS) - {"_native"},
    "models": {"_distributed"},
    "solvers": {"_distributed"},
    "callbacks": {"kan", "matrix", "data", "_distributed"},
    "strategies": {"kan", "data"},
    "_distributed": {"kan", "data"},
}
PARTS = sorted({path.stem for path in ROOT.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()})


def imports(part, paths=None):
    for path in paths or [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", [part for part in PARTS if not part.startswith("__")])
def test_imports_point_one_way(part):
    (height,) = [height for height, layer in enumerate(LAYERS) if part in layer]
    allowed = set().union(*LAYERS[:height]) - NEVER.get(part, set())
    used = {name.split(".")[1] for name in imports(part) if name.startswith("lightning_kan.")}
    assert used - {part, "__version__"} <= allowed


def test_no_import_goes_in_a_circle():
    """Those within functions, and those for type checking only, count too."""
    paths = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    used = {name: {*imports(name, [path])} for name, path in paths.items()}
    graph = {name: {each if each in paths else each.rpartition(".")[0] for each in used[name]} for name in paths}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(paths)


def test_the_root_and_the_strategies_stay_small():
    assert len([*ROOT.glob("*.py")]) <= 6
    classes = [node for path in ROOT.glob("strategies/*.py") for node in ast.parse(path.read_text()).body]
    assert all(node.name.endswith("Strategy") for node in classes if isinstance(node, ast.ClassDef))


@pytest.mark.parametrize("part", ["_core", "kan", "matrix", "models/step", "models/objectives", "solvers/driver"])
def test_the_core_knows_nothing_of_lightning(part):
    assert not [name for name in imports(part) if name.startswith(("lightning.", "lightning_kan._lightning"))]


@pytest.mark.timeout(120)
def test_importing_registers_the_strategies_and_loads_nothing_heavy():
    program = """
import sys
# The device tests and benchmark must import without these.
sys.modules.update(dict.fromkeys(["cloudpickle", "joblib", "psutil", "upath"]))
import lightning, torch
before = set(sys.modules)
import lightning_kan
assert {"kan_ps", "kan_ps_ensemble", "kan_deepspeed"} <= set(lightning.pytorch.strategies.StrategyRegistry)
assert lightning_kan.callbacks.BestCheckpoint("run").folder.name == "run"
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
