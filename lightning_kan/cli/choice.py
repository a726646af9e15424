"""Which model a command line means. The model decides which flags there are, so this comes before parsing."""

import inspect
import os
import pydoc
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from lightning_kan import solvers
from lightning_kan._core.checkpoint import CheckpointError, class_path, our_entry, read_checkpoint
from lightning_kan._core.files import as_path, local_copy
from lightning_kan.cli.parser import UsageError
from lightning_kan.data import TableDataModule
from lightning_kan.kan import FastKAN
from lightning_kan.models import KANClassifier, KANRegressor
from lightning_kan.runs.folder import RunFolder
from lightning_kan.runs.warm_start import find_start, load_weights

_PARSERS_OWN = ("help", "class_path", "dict_kwargs", "init_args")
_SOLVERS = [kind for kind in vars(solvers).values() if isinstance(kind, type) and solvers.Solver in kind.__mro__[1:]]
MODELS: dict[str, Any] = {class_path(kind): kind for kind in (KANClassifier, KANRegressor, *_SOLVERS)}
"""Our own classes, by the path that a checkpoint holds."""


@dataclass(frozen=True)
class Choice:
    """The model and the checkpoint that a command line means, from which its parser is built.

    Attributes:
        arguments: What that parser is to parse.
        kind: The model's class, or None for somebody else's module that is no solver.
        checkpoint: Empty if there is none to load.
    """

    arguments: list[str]
    kind: type[LightningModule] | None
    checkpoint: dict[str, Any]
    resumed: str | None = None

    @property
    def data_class(self) -> type[LightningDataModule]:
        return self.kind.data_class if self.kind and issubclass(self.kind, solvers.Solver) else TableDataModule

    @property
    def resume_defaults(self) -> dict[str, Any]:
        """A resume reads its data as the first fit did, and carries on in that run's folder."""
        if self.resumed is None:
            return {}
        stored = our_entry(self.checkpoint).get("data_options", {})
        known = inspect.signature(self.data_class).parameters
        defaults = {f"data.{name}": value for name, value in stored.items() if name in known}
        if RunFolder(folder := os.path.dirname(self.resumed) or ".").is_home_of(as_path(self.resumed)):
            defaults["out"] = folder
        return defaults


def choose(arguments: list[str]) -> Choice:
    """Take the class that is named, or else the checkpoint's, or else the KAN for the task."""
    given = _peek(arguments)
    named, path = given.get("model"), given.get("ckpt_path")
    kind, resumed = None if named is None else _class_named(named), None if path is None else str(path)
    if given.get("warm_start") is not None and issubclass(kind or object, solvers.Solver):
        raise UsageError("--warm_start is for models trained by gradient; a solver resumes with --ckpt_path")
    path = resumed
    if path is None and given.get("warm_start") is not None:
        path = None if isinstance(start := find_start(str(given["warm_start"])), FastKAN) else str(start)
    checkpoint = {} if path is None else read_checkpoint(path)
    stored = our_entry(checkpoint).get("class", "")
    if named is None:
        kind = MODELS.get(stored) or (KANRegressor if given.get("data.task") == "regression" else KANClassifier)
        if resumed is None and issubclass(kind, solvers.Solver):
            raise UsageError(f"--warm_start is for models trained by gradient, but '{path}' holds {kind.__name__}")
    if kind in MODELS.values():
        # Importing whatever class a file names would run code that the user never chose.
        if path is not None and stored not in MODELS:
            raise CheckpointError(f"'{path}' holds {stored or 'an unknown class'}: name that class with --model")
        if kind is not None and MODELS.get(stored, kind) is not kind:
            raise CheckpointError(f"'{path}' holds a {MODELS[stored].__name__}, but --model is {kind.__name__}")
    return Choice(_with_open_options(arguments, kind), kind, checkpoint, resumed)


def load_model(path: str, kind: type, wanted: str) -> Any:
    """Return the model in a checkpoint. Unless it is ours and of this `kind`, the error says what is `wanted`."""
    stored = our_entry(checkpoint := read_checkpoint(path)).get("class", "")
    if not issubclass(MODELS.get(stored, object), kind):
        raise CheckpointError(f"'{path}' holds {stored or 'an unknown class'}, not {wanted}")
    load_weights(model := MODELS[stored](), checkpoint)
    return model


def _class_named(name: str) -> Any:
    """Return our class or anybody's solver of this name or import path. For another module, return None."""
    package, _, last = name.rpartition(".")
    ours = {kind.__name__: kind for kind in MODELS.values()}
    if last in ours and package.partition(".")[0] in ("", "lightning_kan"):
        return ours[last]
    if not package:
        raise UsageError(f"--model is {name!r}; give one of {', '.join(ours)}, or your own class's import path")
    # As `python -m` would allow, but last, so that nothing here can stand in for an installed package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = pydoc.locate(name)
    return found if isinstance(found, type) and issubclass(found, solvers.Solver) else None


def _with_open_options(arguments: list[str], kind: type | None) -> list[str]:
    """Let `--model.name` set any keyword of a class that takes any, as BoostedTrees does LightGBM's."""
    usual = {} if kind is None else inspect.signature(kind).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in usual.values()):
        return arguments

    def opened(word: str) -> str:
        name = word.removeprefix("--model.").removeprefix("init_args.")
        is_known = name.partition("=")[0].partition(".")[0] in (*usual, *_PARSERS_OWN)
        return f"--model.dict_kwargs.{name}" if word.startswith("--model.") and not is_known else word

    return [*map(opened, arguments)]


def _peek(arguments: list[str]) -> dict[str, Any]:
    """Return the last value that flags and config files give a few options. The parser names any mistake."""
    found: dict[str, Any] = {}
    for word, following in zip(arguments, [*arguments[1:], None], strict=True):
        flag, equals, value = word.partition("=")
        text = value if equals else following
        if flag in ("-c", "--config") and isinstance(config := _as_yaml(text), dict):
            for part in (config, *(config[word] for word in arguments if isinstance(config.get(word), dict))):
                found |= {name: part[name] for name in ("ckpt_path", "warm_start", "data.task") if name in part}
                found |= {"data.task": part["data"].get("task")} if isinstance(part.get("data"), dict) else {}
                found |= _named_in(part.get("model", part.get("model.class_path")))
        elif flag in ("--model", "--model.class_path", "--model.help"):
            found |= _named_in(text)
        elif flag in ("--ckpt_path", "--warm_start", "--data.task"):
            found[flag[2:]] = None if text is None or text == "null" or text.startswith("--") else text
    return found


def _named_in(model: Any) -> dict[str, str]:
    model = _as_yaml(model) if isinstance(model, str) else model
    name = model.get("class_path") if isinstance(model, dict) else model
    return {"model": name} if isinstance(name, str) else {}


def _as_yaml(text: str | None) -> Any:
    if text and re.match(r"[\w:+]+://", text):
        with local_copy(as_path(text), keep=False) as file:
            return _as_yaml(str(file))
    try:
        return yaml.safe_load(Path(text).read_bytes() if text and os.path.isfile(text) else text or "")
    except (OSError, yaml.YAMLError):
        return None
