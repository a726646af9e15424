"""The base class of our LightningModules."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar, Self

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import CheckpointError, read_any_checkpoint
from lightning_kan._core.files import as_path, is_path, local_copy
from lightning_kan._core.hyperparameters import as_builtins, chosen_options, inherited_options
from lightning_kan._lightning.trainer import callbacks_of, has_limit

if TYPE_CHECKING:
    from builtins import classmethod as classmethod_only
else:
    classmethod_only = _restricted_classmethod  # A call on an instance raises TypeError.


class BaseModule(LightningModule, ABC):
    """A module that stops by itself, checks a checkpoint before loading it, and is torn down however a fit ends.

    The arguments of a subclass's constructor become the `hparams`.
    """

    _most_epochs: ClassVar[int]
    """The Trainer's `max_epochs` where it has no limit."""

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(as_builtins(dict(self.hparams)))
        self._sets_own_limit = False
        self._undo = ExitStack()
        """Takes back, at `teardown`, whatever was changed for the length of a stage."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_undo": ExitStack()}

    @abstractmethod
    def _check_is_fitted(self) -> None:
        """Raise RuntimeError if there is no result to use yet."""

    def _check_strategy(self) -> None:
        """Raise ValueError if the Trainer's strategy cannot fit this module. It has not connected its ranks yet."""

    @property
    def _fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if self._fitting:
            self._check_strategy()
        # By the first hook, Lightning has replaced "no limit" with 1,000 epochs and a warning.
        self._sets_own_limit = self._fitting and self.trainer.max_epochs is None and not has_limit(self.trainer)
        if self._sets_own_limit:
            self.trainer.fit_loop.max_epochs = self._most_epochs

    def configure_callbacks(self) -> list[Callback]:
        return [] if callbacks_of(self.trainer, _TearDown) else [_TearDown()]

    def setup(self, stage: str) -> None:
        self._undo.close()
        self._undo.enter_context(quiet.ignoring(quiet.FEW_BATCHES, quiet.OWN_EARLY_STOPPING))

    def teardown(self, stage: str) -> None:
        self._undo.close()

    def _log_each_step(self, name: str, value: Tensor, **options: Any) -> None:
        """As `log`, which takes up to a millisecond. After an epoch's first batch, only the value is replaced."""
        trainer, key = self._trainer, f"training_step.{name}"
        if trainer is not None and self._current_fx_name == "training_step":
            results = trainer.fit_loop.epoch_loop._results
            if key in results and trainer._logger_connector._first_loop_iter is False:
                results.update_metrics(key, value.detach(), 1)
                return
        self.log(name, value, **options)

    def _inherit_options(self, checkpoint: Mapping[str, Any], names: Iterable[str] | None = None) -> None:
        """Take from a checkpoint the options, or those of `names`, that were left at their defaults."""
        inherited = inherited_options(chosen_options(type(self), self.hparams), checkpoint)
        self.hparams.update(
            inherited if names is None else {name: inherited[name] for name in inherited.keys() & names}
        )

    @classmethod_only
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """As Lightning's own, but a file or URL that is damaged, or of a newer format, raises `CheckpointError`."""
        if not is_path(checkpoint_path):
            return super().load_from_checkpoint(checkpoint_path, *arguments, **options)
        # Lightning would load a changed tensor without a word, and build the module before any hook sees the format.
        try:
            read_any_checkpoint(path := as_path(checkpoint_path))
        except CheckpointError as error:
            if not isinstance(error.__cause__, pickle.UnpicklingError):  # That is for `weights_only` to decide.
                raise
        with local_copy(path) as file:
            return super().load_from_checkpoint(file, *arguments, **options)


class _TearDown(Callback):
    """Calls the module's `teardown` after an exception, for which a module has no hook of its own."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, BaseModule):
            pl_module.teardown(trainer.state.fn or "fit")
