"""Every public class documents its arguments and has an example, and every example in the package runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import lightning_kan
from tests.promises.surface import MODULES

ROOT = Path(lightning_kan.__file__).parent
EXPORTED = [importlib.import_module(f"lightning_kan{name}") for name in MODULES]
PUBLIC = {vars(module)[name] for module in EXPORTED for name in module.__all__}
CLASSES = [kind for kind in PUBLIC if isinstance(kind, type) and not issubclass(kind, BaseException)]
WITH_EXAMPLES = [path.relative_to(ROOT.parent) for path in sorted(ROOT.rglob("*.py")) if ">>> " in path.read_text()]


@pytest.mark.parametrize("kind", sorted(CLASSES, key=str), ids=lambda kind: kind.__name__)
def test_a_public_class_names_its_arguments_and_has_an_example(kind):
    text = vars(kind)["__doc__"]
    arguments = {name for name in inspect.signature(kind).parameters if name not in ("args", "kwargs")}
    assert not [name for name in arguments if not re.search(rf"^ +\**(\w+, )*{name}(, \w+)*:|`{name}`", text, re.M)]
    assert ">>> " in text


@pytest.mark.timeout(240)
@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=str)
def test_the_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    assert doctest.testmod(module, verbose=False, optionflags=doctest.ELLIPSIS).failed == 0
