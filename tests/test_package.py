import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_kan

ROOT = Path(lightning_kan.__file__).parent
# From the bottom up. A part may import only from the layers below its own.
LAYERS = (
    {"_private", "compiling", "cores", "explanations", "files", "generators", "job", "metrics", "partition", "quiet"},
    {"criteria", "rows", "seeded", "sharded", "tracking", "trainers"},
    {"checkpoints", "evaluation", "figures"},
    {"options", "stored_module"},
    {"kan", "data"},
    {"matrix", "table_model"},
    {"models", "solvers", "callbacks", "strategies"},
    {"runs", "export", "comparison"},
    {"cli"},
)
NEVER = {
    "kan": set().union(*LAYERS),
    "callbacks": {"kan", "matrix", "data", "table_model"},
    "strategies": {"kan", "data", "table_model"},
}
PARTS = sorted({path.stem for path in ROOT.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()})


def imports(part):
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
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


@pytest.mark.parametrize("part", ["kan", "matrix"])
def test_the_network_and_the_matrix_know_nothing_of_lightning(part):
    assert "lightning" not in {name.split(".")[0] for name in imports(part)}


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
