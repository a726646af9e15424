"""A second fit, on the training and validation rows together, for as many steps as validation chose."""

import copy
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_kan._core import quiet
from lightning_kan._core.protocols import JobStrategy, implements
from lightning_kan.data import TableDataModule
from lightning_kan.models.module import KANModule

_KEPT = {"accelerator", "strategy", "devices", "precision", "accumulate_grad_batches", "deterministic"}
_KEPT |= {"gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches"}


class Refit:
    """Make it before the first fit's Trainer, from the same options, of which it keeps those that shape training."""

    def __init__(self, trainer_options: dict[str, Any]) -> None:
        self._options = copy.deepcopy({name: value for name, value in trainer_options.items() if name in _KEPT})
        self.trainer: Trainer

    @staticmethod
    def check(model: LightningModule, table: object, trainer: Trainer) -> None:
        """Raise ValueError, before the first fit, if there could be no second."""
        if not isinstance(model, KANModule) or not isinstance(table, TableDataModule):
            raise ValueError("refit is for KANClassifier and KANRegressor on a table, and not for loaders")
        if model.network is not None:
            raise ValueError("refit starts from new weights, and so would throw a warm start away: choose one")
        table.with_all_rows()
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        starts_its_own = implements(trainer.strategy, JobStrategy) and not getattr(
            cluster, "creates_processes_externally", 0
        )
        if trainer.world_size > 1 and not (starts_its_own and trainer.num_nodes == 1):
            raise ValueError("refit needs one device, or workers that kan_ps starts on this machine")

    def __call__(self, validated: Any, table: TableDataModule, steps: int, **options: Any) -> KANModule:
        """Return the new model. No rows are left to calibrate it on, so it inherits calibration and thresholds."""
        self.trainer = Trainer(
            **self._options | quiet.BARE_TRAINER | options, max_steps=max(steps, 1), limit_val_batches=0
        )
        self.trainer.fit(model := type(validated)(**validated.hparams), table)
        calibration = {name: x for name, x in validated.state_dict().items() if name.startswith("calibration.")}
        model.load_state_dict(calibration, strict=False)
        model.take_validation_notes(validated.validation_notes())
        return model.eval()
