"""The listing of the public names, signatures and flags. `python -m tests.promises.surface` brings it up to date."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import sys
import textwrap
import tomllib
from pathlib import Path

from lightning.pytorch.strategies import StrategyRegistry

from lightning_kan.cli.choice import MODELS
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.matrix import Communicator, MemoryPlan
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.solvers import Job
from lightning_kan.solvers.cox.model import CoxPath
from tests import toys

LISTING = Path(__file__).with_name("public_api.txt")
MODULES = ("", ".callbacks", ".data", ".export", ".kan", ".matrix", ".metrics", ".models", ".solvers", ".solvers.pet")
MODULES += (".strategies", ".estimators")
COMMANDS = ("fit", "validate", "test", "predict", "compare", "convert", "export", "join", "plan", "recommend")
# Users are handed these, and never make one. Only these members are theirs.
HANDED_OUT = {
    Preprocessing: "classes feature_names output_names target_names task transform width",
    Communicator: "all_gather all_reduce barrier broadcast device gather_objects "
    "rank reduce_numbers size together world",
    MemoryPlan: "block_rows budget peak",
    Job: "blocks communicator double make_plan options seed",
    Blocks: "map rows run",
    CoxPath: "coef concordance objective regularization",
}
LIGHTNINGS_FLAGS = re.compile(r"--(trainer.*|verbose|.*(?<!model)\.help)")
ASKED_BY_LIGHTNING = {"is_distributed", "num_nodes", "set_world_ranks", "strategy_name"}
CALLED_BY_USERS = {"forward", "update", "compute"}
OBLIGES = "obliges a subclass to define"
OPERATORS = re.compile(r"__(r?(add|sub|mul|truediv|pow|matmul)|neg|abs|call|len|[lg][te])__")


def listing():
    lines, first_names = [], {}
    for module in (importlib.import_module(f"lightning_kan{name}") for name in MODULES):
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.ismodule(value) or first_names.setdefault(value, path) != path or value in HANDED_OUT:
                lines.append(path)
            else:
                lines += (
                    _of_class(path, value)
                    if inspect.isclass(value)
                    else [path + _signature(value), *_choices(path, value)]
                )
    for kind, names in HANDED_OUT.items():
        assert set(names.split()) <= _members(kind)
        lines += [f"{kind.__name__}.{name}{_signature(getattr(kind, name, None))}" for name in names.split()]
    lines += [f'Trainer strategy "{name}"' for name in sorted(StrategyRegistry) if name.startswith("kan_")]
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].keys() - {"dev", "litdata"}
    return [*lines, *(f"extra {name}" for name in sorted(extras)), *_flags()]


def breaks(old, new):
    """Return why a program that was written against the `old` lines could fail against the `new` ones."""
    now, known = dict(map(_parsed, new)), dict(map(_parsed, old))
    found = [f"now {line}" for line in new if OBLIGES in line and line not in old and line.split()[0] in known]
    for name, before in map(_parsed, old):
        if name not in now and OBLIGES in name:
            continue
        if name not in now:
            found.append(f"{name} is gone")
        elif (before is None) != (now[name] is None) or (before and not _takes_every_call_of(now[name], before)):
            found.append(f"{name} no longer takes every call as it did")
    return found


def _is_ours(kind):
    return kind.__module__.startswith("lightning_kan")


def _members(kind):
    names = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for part in filter(_is_ours, kind.__mro__):
        tree = ast.parse(textwrap.dedent(inspect.getsource(part)))
        stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
        names |= {node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
        names |= {*vars(part), *inspect.get_annotations(part)}
    names = {name for name in names if not _is_internal(kind, name)}
    return {name for name in names if not name.startswith("_") or OPERATORS.fullmatch(name)}


def _is_internal(kind, name):
    members = (vars(part).get(name) for part in kind.__mro__)
    return any(getattr(getattr(member, "fget", member), "is_internal", False) for member in members)


def _of_class(path, kind):
    theirs = [part for part in kind.__mro__ if not _is_ours(part)]
    inherited = {name for part in theirs for name in dir(part)} - CALLED_BY_USERS | ASKED_BY_LIGHTNING
    bases = [part for part in theirs[:1] if part is not object and part.__module__ not in ("abc", "typing")]
    return [
        path + ("" if issubclass(kind, BaseException) else _signature(kind)),
        *(f"{path} {OBLIGES} {name}" for name in sorted(getattr(kind, "__abstractmethods__", ()))),
        *_choices(path, kind),
        *(f"{path} is a {base.__name__}" for base in bases),
        *(f"{path}.{name}{_method(kind, name)}" for name in sorted(_members(kind) - inherited)),
    ]


def _choices(path, function):
    """Yield a line for each word that an option takes."""
    is_error = inspect.isclass(function) and issubclass(function, BaseException)
    for name, each in () if is_error else inspect.signature(function).parameters.items():
        for words in re.findall(r"Literal\[(.*?)\]", str(each.annotation)):
            yield from (f"{path} takes {name}={word}" for word in words.split(", "))


def _method(kind, name):
    return "" if inspect.isclass(value := getattr(kind, name, None)) else _signature(value)


class _Named(str):
    __repr__ = str.__str__


def _signature(function):
    if not callable(function):
        return ""
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


def _shown(default):
    if inspect.isfunction(default):
        return _Named(default.__name__)
    return _Named("...") if repr(default) == "<factory>" else default


def _flags():
    asking = dict.fromkeys(COMMANDS, "--help") | {"fit": "--help_all"}
    lines = [f"{command} {flag}" for command in COMMANDS for flag in _flags_in_help(command, asking[command])]
    for name, kind in sorted((kind.__name__, kind) for kind in MODELS.values()):
        flags = _flags_in_help("fit", "--model.help", name)
        if hasattr(kind, "data_class") and kind.data_class.__name__ != "TableDataModule":
            flags += [flag for flag in _flags_in_help("fit", "--model", name, "--help") if flag.startswith("--data.")]
        lines += [f"fit --model {name} {flag}" for flag in flags if flag != "--help"]
    return [f"lightning-kan {line}" for line in lines]


def _flags_in_help(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        toys.program(" ".join(arguments))
    flags = set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w.]+)", printed.getvalue(), re.M))
    assert flags, arguments
    return sorted(flag.replace(".init_args.", ".") for flag in flags if not LIGHTNINGS_FLAGS.fullmatch(flag))


def _parsed(line):
    name, bracket, rest = line.partition("(")
    return name, ast.parse(f"def f({rest}: pass").body[0].args if bracket else None


def _takes_every_call_of(new, old):
    def positional(arguments):
        return [each.arg for each in (*arguments.posonlyargs, *arguments.args)]

    def by_name(arguments):
        return {each.arg for each in (*arguments.args, *arguments.kwonlyargs)}

    def defaults(arguments):
        last = zip(positional(arguments)[::-1], arguments.defaults[::-1], strict=False)
        named = zip((each.arg for each in arguments.kwonlyargs), arguments.kw_defaults, strict=True)
        return {name: ast.unparse(default) for name, default in (*last, *named) if default is not None}

    def required(arguments):
        return {*positional(arguments), *by_name(arguments)} - defaults(arguments).keys()

    return (
        positional(new)[: len(positional(old))] == positional(old)
        and by_name(new) >= by_name(old)
        and defaults(new).items() >= defaults(old).items()
        and required(new) <= required(old)
        and bool(new.vararg) >= bool(old.vararg)
        and bool(new.kwarg) >= bool(old.kwarg)
    )


if __name__ == "__main__":
    present = listing()
    if broken := breaks(LISTING.read_text().splitlines(), present):
        sys.exit("\n".join(["The listing may only grow:", *broken]))
    LISTING.write_text("\n".join(present) + "\n")
