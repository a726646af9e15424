"""What the subcommands share: their descriptions, and a parser whose errors are one plain line."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lightning_kan._core.files import AnyPath, as_path, is_path, reaching

DESCRIPTIONS = {
    "fit": "Train on a table or a matrix, and write the best checkpoint to a run folder.",
    "validate": "Score a checkpoint on a table's validation rows.",
    "test": "Score a checkpoint on a table's test rows, or on all rows if it has no split column.",
    "predict": "Write a checkpoint's score for every row of a table.",
    "recommend": "Write the best unseen items for users, from ALS or BPR.",
    "compare": "Fit the KAN, CatBoost and LightGBM on the same rows and CPU threads, and score them on test rows.",
    "convert": "Write a table as memory-mapped shards, which train at any size. `fit` chooses the target.",
    "export": "Write a checkpoint, with its numeric preprocessing, as a model that runs without this package.",
    "plan": "Print a solver's memory plan for each rank, with no data. --model.memory is its budget.",
}

_COMMANDS = "\n".join(f"  {name:<10} {text}" for name, text in DESCRIPTIONS.items())
OVERVIEW = f"""usage: lightning-kan COMMAND [options]

{_COMMANDS}

For example:
  lightning-kan fit --data.path table.csv --data.target label --trainer.devices 2 --out run
  lightning-kan predict --ckpt_path run/best.ckpt --data.path new.csv --out scores.csv
  lightning-kan fit --model NMF --model.rank 4 --data.path matrix.npy --out nmf

For more:
  lightning-kan COMMAND --help
  lightning-kan fit --model.help KANClassifier     a model's own options
  lightning-kan fit --model NMF --help             a solver's data options
  lightning-kan --version"""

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
