"""What the subcommands share: a parser whose errors are one plain line."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lightning_kan._core.files import AnyPath, as_path, is_path, reaching
from lightning_kan.cli.usage import DESCRIPTIONS

_PLAINER = {
    r"Expected an? <class '(collections\.abc\.Sequence|list)'>": "Expected a list in brackets, such as [64]",
    r"\b(fit|validate|test|predict)\.(?=data\.|model\b|ckpt_path)": "--",
}


class UsageError(ValueError):
    """The command line or a config file is wrong."""


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # For somebody else's module, that it is not our default class says nothing.
        message = re.sub(r"- Import path \S+ does not correspond to .* KANClassifier\n\s*(?=- )", "", message)
        # An option that takes several types gets a complaint for each. The first type is the usual one.
        if union := re.match(r"(.*?)\s*Does not validate.*?Errors:\s*- (.*?)\n\s*(?:- |Given value)", message, re.S):
            message = " ".join(union.groups())
        for pattern, words in _PLAINER.items():
            message = re.sub(pattern, words, message)
        raise UsageError(message) from ex


def parser_of(command: str) -> Parser:
    return Parser(prog=f"lightning-kan {command}", description=DESCRIPTIONS[command])


def checked_output(name: str, *inputs: Any) -> AnyPath:
    """Return the file that `--out` names, unless it is a folder or one of the inputs (which may be lists)."""
    with reaching(out := as_path(name), "open"):
        is_folder, exists = out.is_dir(), out.exists()
    if is_folder:
        raise UsageError(f"--out '{out}' is a folder: name a file, such as scores.csv")
    sources = [source for given in inputs for source in (given if isinstance(given, list) else [given])]
    if exists and any(_is_same_file(out, as_path(source)) for source in sources if is_path(source)):
        raise UsageError(f"--out '{out}' would overwrite an input: choose another file")
    return out


def _is_same_file(out: AnyPath, source: AnyPath) -> bool:
    if isinstance(out, Path) and isinstance(source, Path):
        return os.path.exists(source) and out.samefile(source)
    return out == source
