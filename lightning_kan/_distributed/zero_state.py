"""Between a ZeRO optimiser's pieces and the state dict that the same torch optimiser has on one device.

ZeRO joins each group's parameters end to end and gives every rank a piece of that, on which the torch optimiser steps.
`groups` are the parameters as that optimiser had them before. Every rank must make each call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_kan._lightning import zero


def gather(optimizer: Any, groups: list[list[Tensor]], *, keep: bool) -> dict[str, Any]:
    """Return the state dict, on the host. It is empty on a rank that does not `keep` it."""
    from deepspeed.utils import safe_get_full_optimizer_state

    state: dict[int, dict[str, Any]] = {}
    stored_groups, number = [], 0
    for parameters, group, pieces in zip(groups, optimizer.param_groups, _pieces(optimizer), strict=True):
        stored_groups.append(group | {"params": list(range(number, number + len(parameters)))})
        own = optimizer.optimizer.state.get(pieces[0], {})
        for parameter in parameters:
            for key, value in own.items() if parameter.requires_grad else ():
                if _is_for_each_weight(value):
                    value = safe_get_full_optimizer_state(parameter, key)
                if keep:
                    state.setdefault(number, {})[key] = value.to("cpu", copy=True) if torch.is_tensor(value) else value
            number += 1
    return {"state": state, "param_groups": stored_groups}


def scatter(optimizer: Any, groups: list[list[Tensor]], stored: dict[str, Any], rank: int) -> None:
    """Load a state dict into an optimiser that has not stepped yet."""
    if [len(group["params"]) for group in stored["param_groups"]] != [*map(len, groups)]:
        raise ValueError("the checkpoint's optimiser has other parameters than this one")
    whole: list[tuple[Tensor, str, Tensor]] = []
    for parameters, group, saved, pieces in zip(
        groups, optimizer.param_groups, stored["param_groups"], _pieces(optimizer), strict=True
    ):
        group.update({key: value for key, value in saved.items() if key not in ("params", "fused", "foreach")})
        for parameter, number in zip(parameters, saved["params"], strict=True):
            for key, value in stored["state"].get(number, {}).items():
                for piece in pieces:
                    if key not in optimizer.optimizer.state[piece]:
                        optimizer.optimizer.state[piece][key] = _room_for(value, piece, fused=bool(group.get("fused")))
                if _is_for_each_weight(value):
                    whole.append((parameter, key, value))
    if whole and not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        zero.link_optimizer_state(optimizer)
    for parameter, key, value in whole:
        _set(parameter, value, key, rank)


def restore_master_weights(module: nn.Module, weights: dict[str, Any]) -> None:
    """Under half precision, DeepSpeed has made its float32 weights from rounded ones."""
    for name, parameter in module.named_parameters():
        if name in weights and zero.has_master_weights(parameter):
            _set(parameter, weights[name], None, torch.distributed.get_rank())


def _set(parameter: Tensor, value: Tensor, key: str | None, rank: int) -> None:
    from deepspeed import utils

    if (piece := getattr(parameter, "ds_tensor", None)) is None:
        if key is None:
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, key)
        return
    # In stage 3 those two cannot take a parameter whose last piece is padded.
    size = piece.ds_numel
    own = value.flatten()[rank * size : (rank + 1) * size]
    own = torch.nn.functional.pad(own, (0, size - len(own)))
    if key is None:
        utils.safe_set_local_fp32_param(parameter, own)
    else:
        utils.safe_set_local_optimizer_state(parameter, own, key)


def _pieces(optimizer: Any) -> list[list[Tensor]]:
    """Return the float32 tensors that this rank steps on, by group."""
    if not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        return [[piece] for piece in optimizer.single_partition_of_fp32_groups]
    flat, owner = optimizer.fp32_partitioned_groups_flat, optimizer.sub_group_to_group_id
    return [
        [piece for i, piece in enumerate(flat) if owner[i] == group] for group in range(len(optimizer.param_groups))
    ]


def _is_for_each_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _room_for(value: Any, piece: Tensor, *, fused: bool) -> Any:
    if _is_for_each_weight(value):
        return torch.zeros_like(piece)
    return value.to(piece.device if fused else "cpu", copy=True) if isinstance(value, Tensor) else value
