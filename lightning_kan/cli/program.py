"""The LightningCLI behind `lightning-kan`."""

import inspect
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lightning_kan import _private
from lightning_kan.checkpoints import CheckpointError, our_entry, read_checkpoint
from lightning_kan.cli.scores_file import ScoresWriter, open_scores
from lightning_kan.data import Preprocessing, TableDataModule
from lightning_kan.models import KANClassifier
from lightning_kan.runs.run import Run, with_default_strategy
from lightning_kan.runs.warm_start import load_weights, start_from_best

_DEFAULT_MODEL = {"class_path": "lightning_kan.KANClassifier"}
_DESCRIPTIONS = {
    "fit": "Train on a table, and write the best checkpoint by AUPR to a run folder.",
    "validate": "Score a checkpoint on a table's validation rows.",
    "test": "Score a checkpoint on a table's test rows, or on all rows if it has no split column.",
    "predict": "Write a checkpoint's score for every row of a table.",
}


class UsageError(ValueError):
    """The command line or a config file is wrong."""


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # An option that takes several types gets a complaint for each. The first type is the usual one.
        if union := re.match(r"(.*?)\s*Does not validate.*?Errors:\s*- (.*?)\n\s*(?:- |Given value)", message, re.S):
            message = " ".join(union.groups())
        raise UsageError(message) from ex


class Program(LightningCLI):
    """Parse `sys.argv` and run the subcommand."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._model_flags: dict[str, Any] = {}
        self._subparsers: dict[str, LightningArgumentParser] = {}
        super().__init__(
            LightningModule,
            TableDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": "lightning-kan",
                "description": "Train and use models for large, imbalanced tables.",
                "epilog": "lightning-kan convert SRC DEST writes a table as shards, which train at any size.",
                **{name: {"description": text} for name, text in _DESCRIPTIONS.items()},
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # The first class is the one that `--model.hidden` implies. As a default, its options would leak into others.
        parser.add_subclass_arguments((KANClassifier, LightningModule), "model", fail_untyped=False)
        parser.add_lightning_class_args(TableDataModule, "data")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        command = next(name for name, text in _DESCRIPTIONS.items() if text == parser.description)
        self._subparsers[command] = parser
        if command == "fit":
            parser.add_argument("--out", type=str, default="run", help="The run folder.")
            parser.add_argument(
                "--warm_start",
                type=str | None,
                default=None,
                help="A folder whose best checkpoint gives the first weights. The optimiser and epochs start afresh.",
            )
        if command == "predict":
            parser.add_argument("--out", type=str, default="scores.csv", help="The CSV, Parquet or xlsx file to write.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        command = self.config["subcommand"]
        if self._options.get("model") is None:
            self.config = parser.parse_object({command: {"model": _DEFAULT_MODEL}}, self.config)
        path = self._options["ckpt_path"]
        if path is None:
            if command != "fit":
                raise UsageError(f"{command} needs --ckpt_path, such as RUN/best.ckpt")
            return
        stored = our_entry(read_checkpoint(path)).get("class")
        chosen = self._options["model"]["class_path"]
        # Importing whatever class a file names would run code that the user never chose.
        if chosen.startswith("lightning_kan.") and not (stored or "").startswith("lightning_kan."):
            raise CheckpointError(f"'{path}' holds {stored or 'an unknown class'}: name that class with --model")
        if chosen.endswith(f".{KANClassifier.__name__}"):
            given, defaults = self._options["model"]["init_args"], inspect.signature(KANClassifier).parameters
            usual = {
                name: list(p.default) if isinstance(p.default, tuple) else p.default for name, p in defaults.items()
            }
            self._model_flags = {
                name: given[name]
                for name in usual
                if name in given and given[name] not in (usual[name], defaults[name].default)
            }

    def before_instantiate_classes(self) -> None:
        # LightningCLI has put the checkpoint's options over those of the command line.
        for name, value in self._model_flags.items():
            self._options["model"]["init_args"][name] = value

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = {**self.config_init[self.subcommand]["trainer"], **kwargs}
        try:
            if self.subcommand == "fit":
                self._run = Run(self._options["out"], options)
                return self._run.trainer
            # One process sees every row once and in order, whatever strategy trained the model.
            options |= {"strategy": "auto", "logger": options["logger"] or False, "enable_checkpointing": None}
            return Trainer(**with_default_strategy(options))
        except TypeError as error:  # Which is how Lightning refuses some values of `devices`.
            raise UsageError(f"a --trainer option is wrong: {error}") from error

    def fit(self, model: LightningModule, datamodule: TableDataModule, **arguments: Any) -> None:
        assert self._run is not None
        # Resuming comes first, so that a run that was warm-started resumes with its own config.
        if arguments["ckpt_path"] is not None:
            _use_stored_preprocessing(datamodule, read_checkpoint(arguments["ckpt_path"]))
        elif self._options["warm_start"] is not None:
            _use_stored_preprocessing(datamodule, start_from_best(model, self._options["warm_start"]))
        # A mistake in the data then shows before any worker has started, rather than after the last epoch.
        datamodule.train_dataloader()
        datamodule.val_dataloader()
        if datamodule.test_path is not None:
            datamodule.test_dataloader()
        repeatable = self._options.clone()
        repeatable["ckpt_path"] = None
        config = self._subparsers["fit"].dump(repeatable)
        summary = self._run.fit(model, config, datamodule=datamodule, **arguments)
        if not summary:
            return
        if summary["best_val_aupr"] is None:
            raise ValueError(f"no snapshot was kept as the best: see val/aupr in {self._run.folder / 'metrics.csv'}")
        print(f"Rows seen: {summary['rows_seen']:,} in {summary['fit_seconds']:.1f} s, workers: {summary['workers']}")
        print(f"Best validation AUPR: {summary['best_val_aupr']:.4f}")
        if "test_aupr" in summary:
            print(f"Test AUPR: {summary['test_aupr']:.4f}")
        print(f"Checkpoint: {summary['best_checkpoint']}")

    def validate(self, model: LightningModule, datamodule: TableDataModule, ckpt_path: str, **arguments: Any) -> None:
        _load(model, datamodule, ckpt_path)
        self.trainer.validate(model, datamodule=datamodule, **arguments)

    def test(self, model: LightningModule, datamodule: TableDataModule, ckpt_path: str, **arguments: Any) -> None:
        _load(model, datamodule, ckpt_path)
        self.trainer.test(model, datamodule=datamodule, **arguments)

    def predict(self, model: LightningModule, datamodule: TableDataModule, ckpt_path: str, **arguments: Any) -> None:
        out = Path(self._options["out"]).expanduser()
        if out.is_dir():
            raise UsageError(f"--out '{out}' is a folder: name a file, such as scores.csv")
        for source in (self._options["data"]["path"], ckpt_path):
            if out.exists() and os.path.exists(source) and out.samefile(source):
                raise UsageError(f"--out '{out}' would overwrite an input: choose another file")
        _load(model, datamodule, ckpt_path)
        with open_scores(out) as write:
            writer = ScoresWriter(write, datamodule.preprocessing.target_names, datamodule.ids())
            _private.callbacks(self.trainer).append(writer)
            self.trainer.predict(model, datamodule=datamodule, return_predictions=False)
        print(f"Wrote {writer.rows:,} rows to {out}")

    @property
    def _options(self) -> Namespace:
        options: Namespace = self.config[self.config["subcommand"]]
        return options


def _load(model: LightningModule, table: TableDataModule, path: str) -> None:
    """Load the weights and preprocessing. With `ckpt_path`, Lightning would also ask for the fit's callbacks."""
    checkpoint = read_checkpoint(path)
    load_weights(model, checkpoint)
    _use_stored_preprocessing(table, checkpoint)


def _use_stored_preprocessing(table: TableDataModule, checkpoint: dict[str, Any]) -> None:
    if (state := checkpoint.get(TableDataModule.__qualname__)) is not None:
        table.load_state_dict(state)
    elif (state := our_entry(checkpoint).get("preprocessing")) is not None:
        table.preprocessing = Preprocessing.from_state_dict(state)
    else:
        raise CheckpointError("the checkpoint was trained on a loader's own tensors, so it cannot read a table")
