"""The LightningCLI behind `lightning-kan`."""

import inspect
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from torch import Tensor

from lightning_kan._core.checkpoint import CheckpointError, class_path, our_entry
from lightning_kan._core.criteria import CRITERIA
from lightning_kan._core.files import AnyPath
from lightning_kan._core.hyperparameters import chosen_options, inherited_options
from lightning_kan._core.table_files import open_scores, write_tables
from lightning_kan._lightning.table_model import TableModel
from lightning_kan._lightning.trainer import callbacks
from lightning_kan.cli.choice import Choice
from lightning_kan.cli.parser import Parser, UsageError, checked_output
from lightning_kan.cli.scores_file import ScoresWriter
from lightning_kan.cli.usage import DESCRIPTIONS
from lightning_kan.data import TableDataModule
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.models import KANClassifier
from lightning_kan.runs.run import Run, SolverRun, with_default_strategy, with_progress
from lightning_kan.runs.warm_start import load_weights, start_from
from lightning_kan.solvers import Solver

_PREDICTION_ROWS, _PREDICTION_VALUES = 4096, 1 << 21


class Program(LightningCLI):
    """Parses the arguments of `choice`, and runs the subcommand: `fit`, `validate`, `test` or `predict`."""

    def __init__(self, choice: Choice) -> None:
        self._run: Run | None = None
        self._choice, self._kind, self._checkpoint = choice, choice.kind, choice.checkpoint
        self._as_first_given: dict[str, Any] = {}
        self._subparsers: dict[str, LightningArgumentParser] = {}
        self.subcommands = partial(_subcommands, choice.arguments[0])  # type: ignore[method-assign]
        super().__init__(
            LightningModule,
            self._choice.data_class,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning-kan"}
            | {name: {"description": DESCRIPTIONS[name]} for name in self.subcommands()},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self._choice.data_class, "data")
        # The first class is the one that `--model.hidden` implies. As a default, its options would leak into others.
        kinds = self._kind or KANClassifier, LightningModule
        parser.add_subclass_arguments(kinds, "model", fail_untyped=False, as_group=False)
        parser.add_lightning_class_args(Trainer, "trainer")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        command = next(name for name, text in DESCRIPTIONS.items() if text == parser.description)
        self._subparsers[command] = parser
        which = "resume from, such as run/last.ckpt" if command == "fit" else "use, such as run/best.ckpt"
        parser.add_argument("--ckpt_path", type=str | None, default=None, help=f"The checkpoint to {which}.")
        if command == "fit":
            parser.add_argument("--help_all", action="help", help="Show every option, and exit.")
            parser.add_argument("--out", type=str, default="run", help="The run folder or URL. For a resume, its own.")
            parser.add_argument(
                "--warm_start",
                type=str | None,
                default=None,
                help="The first weights: a folder's best checkpoint, a checkpoint, or a FastKAN's state dict.",
            )
            again = "Fit again on all rows, for as many steps as were best, into refit.ckpt."
            parser.add_argument("--refit", type=bool, default=False, help=again)
            parser.set_defaults(self._choice.resume_defaults)
        if command == "predict":
            parser.add_argument("--out", type=str, default="scores.csv", help="The CSV, Parquet or xlsx file to write.")
            for name in ("precision", "recall"):
                flags = f"Flag the rows from the threshold that gave the validation rows this {name}."
                parser.add_argument(f"--{name}", type=float | None, default=None, help=flags)
            parser.add_argument("--threshold", type=float | None, default=None, help="Flag the rows from this score.")
            parser.add_argument(
                "--reasons", type=int, default=0, help="How many leading columns to write for each row."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        self.config = parser.parse_args(self._choice.arguments)
        command = self.config["subcommand"]
        if self._options["ckpt_path"] is None and command != "fit":
            raise UsageError(f"{command} needs --ckpt_path, such as run/best.ckpt")
        if self._options["ckpt_path"] is not None and not self._checkpoint:
            raise UsageError("write --ckpt_path out in full, as a flag or in a config file")
        if self._options.get("model") is None and self._kind is not None:  # Fill in the implied class's defaults.
            self.config = parser.parse_object({command: {"model": {"class_path": class_path(self._kind)}}}, self.config)

    def _parse_ckpt_path(self) -> None:
        """Take the model's options from the checkpoint. LightningCLI's own would forget the class, and undo flags."""
        if self._options["ckpt_path"] is None:
            return
        model, kind = self._options["model"], self._kind
        options = model.get("init_args", Namespace())
        if kind is None:  # Which of another module's options are flags, or its machine's, is not known.
            inherited = dict(self._checkpoint.get("hyper_parameters", {}))
        else:
            inherited = inherited_options(chosen_options(kind, options.as_dict()), self._checkpoint)
            # A model may keep an option in another form, as Falkon keeps only the number of the centres in a file.
            first = chosen_options(kind, our_entry(self._checkpoint).get("model_options", {}))
            self._as_first_given = {name: first[name] for name in inherited if name in first and name in options}
        for name in inherited.keys() & {*options.keys(branches=True)}:
            options[name] = inherited.pop(name)
        # What is left is for a class that takes any keyword.
        if kind is not None and (others := chosen_options(kind, inherited)):
            given = kind(**model.get("dict_kwargs", {})).hparams  # Building it turns aliases into the stored names.
            model["dict_kwargs"] = others | chosen_options(kind, given)

    def before_instantiate_classes(self) -> None:
        loggers = self._options["trainer"]["logger"]
        for logger in loggers if isinstance(loggers, list) else [loggers]:
            if getattr(logger, "class_path", "").endswith(".WandbLogger") and find_spec("wandb") is None:
                raise ModuleNotFoundError("WandbLogger needs Weights & Biases: pip install 'lightning-kan[wandb]'")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = {**self.config_init[self.subcommand]["trainer"], **kwargs}
        try:
            if self.subcommand == "fit":
                if self._options["warm_start"] is not None and not self._checkpoint:
                    start_from(self.model, self._options["warm_start"])
                if isinstance(self.datamodule, TableDataModule):  # The task decides the callbacks.
                    if self._checkpoint:
                        _use_stored_preprocessing(self.datamodule, self._checkpoint)
                    self.datamodule.bind(self.model)
                kind = SolverRun if isinstance(self.model, Solver) else Run
                self._run = kind(
                    self.model, self._options["out"], options, self._repeatable_config(), self._options["refit"]
                )
                return self._run.trainer
            # One process sees every row once and in order, whatever strategy trained the model.
            options |= {"strategy": "auto", "logger": options["logger"] or False, "enable_checkpointing": None}
            return Trainer(**with_progress(with_default_strategy(options)))
        except TypeError as error:  # Which is how Lightning refuses some values of `devices`.
            raise UsageError(f"a --trainer option is wrong: {error}") from error

    def fit(self, model: LightningModule, datamodule: Any) -> None:
        assert self._run is not None
        # Resuming comes first, so that a run that was warm-started resumes with its own config.
        if (ckpt_path := self._options["ckpt_path"]) is None and self._checkpoint:
            load_weights(model, self._checkpoint)
        if isinstance(datamodule, TableDataModule):
            # A mistake in the data then shows before any worker has started, rather than after the last epoch.
            datamodule.read_for_fit()
        if summary := self._run.fit(datamodule=datamodule, ckpt_path=ckpt_path):
            _print_summary(summary)

    def _repeatable_config(self) -> str:
        options, usual = self._options.clone(), inspect.signature(Trainer).parameters
        options["ckpt_path"] = None
        for name, value in self._as_first_given.items():
            options[f"model.init_args.{name}"] = value
        # A later Lightning may lack an option, and the file must still open.
        for name, value in self._options["trainer"].items(branches=True):
            if name in usual and type(value) is type(usual[name].default) and value == usual[name].default:
                del options["trainer"][name]
        return self._subparsers["fit"].dump(options)

    def validate(self, model: LightningModule, datamodule: TableDataModule, **arguments: Any) -> None:
        self._load(model, datamodule)
        self.trainer.validate(model, datamodule=datamodule, **arguments)

    def test(self, model: LightningModule, datamodule: TableDataModule, **arguments: Any) -> None:
        self._load(model, datamodule)
        self.trainer.test(model, datamodule=datamodule, **arguments)

    def predict(self, model: LightningModule, datamodule: TableDataModule, **arguments: Any) -> None:
        out = checked_output(self._options["out"], self._options["data"].get("path"), self._options["ckpt_path"])
        print(f"Wrote {self._write_scores(model, datamodule, out):,} rows to {out}")

    def _write_scores(self, model: LightningModule, datamodule: TableDataModule, out: AnyPath) -> int:
        self._load(model, datamodule)
        # The default suits training. Here the Trainer's work for each batch would rival the model's.
        if datamodule.batch_size == self._subparsers["predict"].get_default("data.batch_size"):
            fitting = min(_PREDICTION_ROWS, _PREDICTION_VALUES // datamodule.preprocessing.width)
            datamodule.batch_size = max(datamodule.batch_size, fitting)
        decisions = self._decisions(model)
        with open_scores(out) as write:
            writer = ScoresWriter(write, datamodule.preprocessing.output_names, datamodule.row_ids(), *decisions)
            callbacks(self.trainer).append(writer)
            self.trainer.predict(model, datamodule=datamodule, return_predictions=False)
        return writer.rows

    def _decisions(self, model: LightningModule) -> tuple[Tensor | None, int]:
        """Return the thresholds by which to flag rows, if any, and the number of reasons."""
        asked = {name: x for name in ("precision", "recall", "threshold") if (x := self._options[name]) is not None}
        if len(asked) > 1 or (reasons := self._options["reasons"]) < 0:
            raise UsageError("give at most one of --precision, --recall and --threshold, and --reasons of 0 or more")
        if (reasons or asked.keys() - {"threshold"}) and not isinstance(model, TableModel):
            raise UsageError(
                f"--precision, --recall and --reasons are for our models of a table, not {type(model).__name__}"
            )
        if not asked:
            return None, reasons
        levels = asked["threshold"] if "threshold" in asked else model.threshold(**asked)  # type: ignore[operator]
        print("Flagging scores from", *(f"{x:.6g}" for x in torch.as_tensor(levels).reshape(-1).tolist()))
        return torch.as_tensor(levels, dtype=torch.float64), reasons

    def _load(self, model: LightningModule, table: TableDataModule) -> None:
        """Load the weights and preprocessing. With `ckpt_path`, Lightning would also ask for the fit's callbacks."""
        load_weights(model, self._checkpoint)
        _use_stored_preprocessing(table, self._checkpoint)

    @property
    def _options(self) -> Namespace:
        options: Namespace = self.config[self.config["subcommand"]]
        return options


def _subcommands(first_word: str) -> dict[str, set[str]]:
    """Return LightningCLI's subcommands, without the arguments of the Trainer's methods that are ours to set.

    Each one's parser takes a tenth of a second to build, so a command that comes first is the only one.
    """
    ours, usual = {"ckpt_path", "weights_only", "return_predictions"}, LightningCLI.subcommands()
    return {command: usual[command] | ours for command in ([first_word] if first_word in usual else usual)}


def _print_summary(summary: dict[str, Any]) -> None:
    print(f"Rows seen: {summary['rows_seen']:,} in {summary['fit_seconds']:.1f} s, workers: {summary['workers']}")
    if "objective" in summary:
        ending = "converged" if summary["converged"] else "not converged"
        print(f"Stopped after {summary['steps']:,} steps, {ending}")
        print(f"Objective: {summary['objective']:.8g}")
    if "best_step" in summary:
        print(f"Best step: {summary['best_step']:,}")
    for criterion in CRITERIA:
        for title, key in (("Best validation", f"best_val_{criterion.name}"), ("Test", f"test_{criterion.name}")):
            if key in summary:
                print(f"{title} {criterion.title}: {criterion.shown(summary[key])}")
    print(f"Checkpoint: {summary['best_checkpoint']}")
    if "refit_checkpoint" in summary:
        print(f"Refitted on all rows: {summary['refit_checkpoint']}")


def _use_stored_preprocessing(table: TableDataModule, checkpoint: dict[str, Any]) -> None:
    if (state := checkpoint.get(TableDataModule.__qualname__)) is not None:
        table.load_state_dict(state)
    elif (state := our_entry(checkpoint).get("preprocessing")) is not None:
        table.preprocessing = Preprocessing.from_state_dict(state)
    else:
        raise CheckpointError("the checkpoint was trained on a loader's own tensors, so it cannot read a table")


class SolverProgram(Program):
    """The same for a solver that has a data module of its own, and so no loaders."""

    def validate(self, model: Any, datamodule: Any, **arguments: Any) -> None:
        self._assess(model, datamodule, "val")

    def test(self, model: Any, datamodule: Any, **arguments: Any) -> None:
        self._assess(model, datamodule, "test")

    def _write_scores(self, model: Any, datamodule: Any, out: AnyPath) -> int:
        if self._decisions(model)[0] is not None:
            raise UsageError(f"--threshold is for the models of a table, not {type(model).__name__}")
        load_weights(model, self._checkpoint)
        return write_tables(out, model.predictions(datamodule))

    def _assess(self, model: Any, datamodule: Any, part: str) -> None:
        load_weights(model, self._checkpoint)
        for name, value in model.assess(datamodule, part).items():
            print(f"{part}/{name}: {value:.6g}")
