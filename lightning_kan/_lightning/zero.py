"""Whole weights from a module that DeepSpeed has split over the ranks. Importing this does not load DeepSpeed."""

from typing import Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor, nn

from lightning_kan.kan import FastKANLayer


def is_sharded(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def is_split(module: nn.Module) -> bool:
    """Whether DeepSpeed has taken over the module's weights."""
    return any(map(has_master_weights, module.parameters()))


def refuse_split_weights(module: nn.Module) -> None:
    if any(hasattr(parameter, "ds_shape") for parameter in module.parameters()):
        raise ValueError("ZeRO 3 has left this model's weights split over its processes: load its best.ckpt instead")


def device_for_whole_weights(trainer: Trainer) -> torch.device:
    """Return where a whole copy goes. ZeRO 3 is chosen for a model that does not fit one device."""
    too_large = isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.zero_stage_3
    return torch.device("cpu") if too_large else trainer.strategy.root_device


def allow_torch_optimizer(trainer: Trainer) -> None:
    """Let DeepSpeed offload torch's fused Adam. Its own needs a compiler, and is no faster."""
    if isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.config is not None:
        trainer.strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)


def keep_layers_whole(trainer: Trainer, module: nn.Module) -> None:
    """Have ZeRO 3 gather all of a FastKAN layer's weights when it is called, since its kernel reads them itself."""
    if not (isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.zero_stage_3):
        return
    from deepspeed import zero

    # Not as a "leaf module", whose gradients DeepSpeed reduces too early when its input needs none.
    for layer in module.modules():
        for parameter in layer.parameters() if isinstance(layer, FastKANLayer) else ():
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
        if isinstance(value, nn.Parameter) and has_master_weights(value):
            value = safe_get_full_fp32_param(value)
        elif isinstance(value, nn.Parameter):
            with zero.GatheredParameters(value):
                value = value.detach().clone()
        if keep:
            state[name] = value.detach().cpu() if isinstance(value, Tensor) else value
    return state


def writes_folders(trainer: Trainer) -> bool:
    """Tell whether it has one of Lightning's own DeepSpeed strategies, which store and restore only folders."""
    return is_sharded(trainer) and trainer.strategy.restore_checkpoint_after_setup


def has_master_weights(parameter: Tensor) -> bool:
    """Tell whether a ZeRO optimiser holds this parameter in float32."""
    return parameter.requires_grad and (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping"))


def link_optimizer_state(zero_optimizer: Any) -> None:
    """Have ZeRO 1 or 2 find each parameter's piece of a state that no step of its own has made."""
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def start_on_cpus(strategy: DeepSpeedStrategy) -> None:
    """Do what Lightning's `setup_distributed` does, but for its check of the GPUs' indices."""
    import deepspeed

    # DeepSpeed would compile these collectives for minutes, and fail where there is no compiler. gloo does their work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    reset_seed()
    strategy.set_world_ranks()
    strategy._init_deepspeed_distributed()
