"""The `kan_deepspeed` strategy: Lightning's DeepSpeed strategy, on CPUs too, with ordinary checkpoints."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from lightning_kan._distributed import zero_state
from lightning_kan._lightning import zero
from lightning_kan._lightning.trainer import downloaded

# DeepSpeed allocates a bucket whole, and Lightning's default of 200 million values is 800 MB.
_BUCKET = 25_000_000


class KANDeepSpeedStrategy(DeepSpeedStrategy):
    """DeepSpeed ZeRO, which splits the optimiser's state (stage 1), gradients (2) and weights (3) over the devices.

    A checkpoint is one ordinary file, gathered in rank 0's host memory. It loads with no DeepSpeed, and resumes under
    any strategy, stage and number of devices.

    Args:
        stage: The ZeRO stage.
        offload_optimizer: Keep the optimiser's state in host memory, and step there.
        offload_parameters: In stage 3, keep the weights in host memory too.
        options: Further arguments of Lightning's `DeepSpeedStrategy`.

    Example:
        >>> print("ZeRO 3:"); KANDeepSpeedStrategy(stage=3, offload_optimizer=True).zero_stage_3  # It may log a line.
        ZeRO 3:...
        True
    """

    strategy_name = "kan_deepspeed"

    def __init__(
        self,
        stage: int = 2,
        *,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        if stage not in (1, 2, 3):
            raise ValueError(f"stage must be 1, 2 or 3; got {stage!r}")
        if offload_parameters and stage != 3:
            raise ValueError(f"offload_parameters needs stage=3, where the weights are split; got stage={stage}")
        if find_spec("deepspeed") is None:
            raise ModuleNotFoundError("kan_deepspeed needs DeepSpeed: pip install 'lightning-kan[deepspeed]'")
        usual: dict[str, Any] = {"allgather_bucket_size": _BUCKET, "reduce_bucket_size": _BUCKET}
        usual["logging_batch_size_per_gpu"] = 1  # Lightning cannot find it for a loader that yields whole batches.
        with isolate_rng(include_cuda=False):  # Importing DeepSpeed must not change a seeded run.
            super().__init__(
                stage=stage,
                offload_optimizer=offload_optimizer,
                offload_parameters=offload_parameters,
                **usual | (options or {}),
            )
        self._groups: list[list[Tensor]] = []
        self._resumed_weights: dict[str, Any] = {}

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="DeepSpeed ZeRO 2", override=True)

    # Running on CPUs.

    @property
    def root_device(self) -> torch.device:
        # DeepSpeed takes the device's index for the local rank.
        device = super().root_device
        return torch.device("cpu", self.local_rank) if device.type == "cpu" else device

    def determine_ddp_device_ids(self) -> list[int] | None:
        return None if self.root_device.type == "cpu" else super().determine_ddp_device_ids()

    def setup_environment(self) -> None:
        from deepspeed.accelerator import get_accelerator

        if (theirs := get_accelerator().device_name()) != (ours := self.root_device.type):
            raise ValueError(f"DeepSpeed has chosen the {theirs} and the Trainer the {ours}: set DS_ACCELERATOR={ours}")
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if self.root_device.type == "cpu":
            zero.start_on_cpus(self)
        else:
            super().setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        zero.allow_torch_optimizer(trainer)
        zero.keep_layers_whole(trainer, module)
        super().setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            zero_state.restore_master_weights(module, self._resumed_weights)
        self._resumed_weights = {}

    def _init_optimizers(self) -> tuple[Optimizer, LRSchedulerConfig | None]:
        """Note the parameter groups, before DeepSpeed replaces their parameters."""
        optimizer, scheduler = super()._init_optimizers()
        self._groups = [list(group["params"]) for group in optimizer.param_groups]
        return optimizer, scheduler

    # Checkpoints.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return zero.whole_state_dict(self.lightning_module, keep=self.is_global_zero)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return zero_state.gather(optimizer, self._known_groups(), keep=self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if os.path.isdir(str(checkpoint_path)):
            raise ValueError(f"'{checkpoint_path}' is a folder of shards: resume it with the strategy that wrote it")
        with downloaded(self, checkpoint_path) as file:
            return Strategy.load_checkpoint(self, file, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        assert self.lightning_module is not None
        self._resumed_weights = checkpoint["state_dict"]
        with GatheredParameters(list(self.lightning_module.parameters()), modifier_rank=0):
            self.lightning_module.load_state_dict(self._resumed_weights, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (state,) = checkpoint["optimizer_states"]
        zero_state.scatter(self.optimizers[0], self._known_groups(), state, self.global_rank)

    def _known_groups(self) -> list[list[Tensor]]:
        if not self._groups:
            raise ValueError(
                "kan_deepspeed stores the optimiser of `configure_optimizers`, not one in DeepSpeed's config"
            )
        return self._groups
