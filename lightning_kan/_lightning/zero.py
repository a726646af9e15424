"""Whole weights from a module that DeepSpeed has split over the ranks. Importing this does not load DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy
from torch import Tensor, nn

from lightning_kan._lightning import internals


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def is_split(module: nn.Module) -> bool:
    """Whether DeepSpeed has taken over the module's weights."""
    return any(map(internals.has_master_weights, module.parameters()))


def refuse_split_weights(module: nn.Module) -> None:
    if any(hasattr(parameter, "ds_shape") for parameter in module.parameters()):
        raise ValueError("ZeRO 3 has left this model's weights split over its processes: load its best.ckpt instead")


def device_for_whole_weights(trainer: Trainer) -> torch.device:
    """ZeRO 3 is chosen for a model that does not fit one device."""
    too_large = isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.zero_stage_3
    return torch.device("cpu") if too_large else trainer.strategy.root_device


def allow_torch_optimizer(trainer: Trainer) -> None:
    """To offload, DeepSpeed insists on its own Adam, which needs a compiler. torch's fused one is as fast."""
    if isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.config is not None:
        trainer.strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)


def keep_layers_whole(trainer: Trainer, module: nn.Module) -> None:
    """Have ZeRO 3 gather all of a layer's weights when it is called, if it reads those of its submodules itself."""
    if not (isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.zero_stage_3):
        return
    from deepspeed import zero

    # Not as a "leaf module", whose gradients DeepSpeed reduces too early when its input needs none.
    for layer in module.modules():
        for parameter in layer.parameters() if getattr(layer, "_reads_submodule_weights", False) else ():
            zero.register_external_parameter(layer, parameter)


def blank_parameters(module: nn.Module) -> dict[int, Any]:
    """Return a memo for `copy.deepcopy` that gives each parameter that was built in pieces its whole shape."""
    return {
        id(parameter): nn.Parameter(torch.empty(shape, device="cpu"), parameter.requires_grad)
        for parameter in module.parameters()
        if (shape := getattr(parameter, "ds_shape", None)) is not None
    }


def whole_state_dict(module: nn.Module, *, keep: bool) -> dict[str, Any]:
    """Gather the state dict, a tensor at a time, with the optimiser's float32 weights where it has them.

    Every rank must call this. Those that `keep` it get it on the host.
    """
    from deepspeed import zero
    from deepspeed.utils import safe_get_full_fp32_param

    state = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, nn.Parameter) and internals.has_master_weights(value):
            value = safe_get_full_fp32_param(value)
        elif isinstance(value, nn.Parameter):
            with zero.GatheredParameters(value):
                value = value.detach().clone()
        if keep:
            state[name] = value.detach().cpu() if isinstance(value, Tensor) else value
    return state


@contextmanager
def whole_checkpoints(trainer: Trainer) -> Iterator[bool]:
    """Have `save_checkpoint` pass one ordinary checkpoint to the `CheckpointIO`. Yields whether it is weights only.

    Lightning's own DeepSpeed strategies write folders of shards, and have no way back from a whole optimiser state.
    """
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy) or getattr(strategy, "_saves_whole_checkpoints", False):
        yield False
        return

    def state_dict() -> dict[str, Any]:
        return whole_state_dict(trainer.lightning_module, keep=trainer.is_global_zero)

    with internals.saving_with(strategy, state_dict, Strategy.save_checkpoint.__get__(strategy)):
        yield True
