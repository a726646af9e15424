"""Copies of the training state that later steps cannot change."""

import copy
import types
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_kan._lightning import zero
from lightning_kan._lightning.patches import weights_only_checkpoint
from lightning_kan._lightning.trainer import callbacks_of

T = TypeVar("T")


class Stamper(Callback):
    """A callback whose `on_save_checkpoint` only labels a checkpoint, and so suits one of weights alone too."""


@dataclass
class Snapshot:
    """The weights at one step, and perhaps a whole checkpoint of it."""

    step: int
    epoch: int
    seconds: float
    weights: dict[str, Any]
    checkpoint: dict[str, Any] | None
    ready: torch.cuda.Event | None
    """On a GPU the copies are only queued, and are whole once this has happened."""


def take_snapshot(trainer: Trainer, seconds: float, *, with_checkpoint: bool) -> Snapshot | None:
    """Copy the weights, and perhaps a whole checkpoint, on rank 0. Under `ddp` every rank must call this."""
    hooked = is_overridden("on_save_checkpoint", trainer.lightning_module)
    checkpoint = capture_checkpoint(trainer) if with_checkpoint or hooked or zero.is_sharded(trainer) else None
    if not trainer.is_global_zero:
        return None
    # A hook may have put other weights in the checkpoint, such as a moving average, and those are the ones to score.
    weights = trainer.lightning_module.state_dict()
    if checkpoint is not None:
        weights |= {name: value for name, value in checkpoint["state_dict"].items() if name in weights}
    # Both alias the live weights. Copied together, they share one copy of each.
    weights, checkpoint = _copied((weights, checkpoint if with_checkpoint else None))
    device = trainer.strategy.root_device
    ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    return Snapshot(trainer.global_step, trainer.current_epoch, seconds, weights, checkpoint, ready)


def _copied(value: T) -> T:
    """As `deepcopy`, which takes ten times as long over a small tensor as `clone` does."""
    clones: dict[object, Tensor] = {}
    known: dict[int, Any] = {}
    parts: list[Any] = [value]
    for part in parts:
        if isinstance(part, dict | list | tuple):
            parts += part.values() if isinstance(part, dict) else part
        elif type(part) is Tensor and part.layout == torch.strided and not (part.requires_grad or part.is_quantized):
            if (key := (part.data_ptr(), part.device, part.dtype, part.shape, part.stride())) not in clones:
                clones[key] = part.clone()
            known[id(part)] = clones[key]
    return copy.deepcopy(value, known)


def replicate(module: LightningModule) -> LightningModule:
    """Return a copy in evaluation mode. Attributes that cannot be copied, such as locks and files, are shared."""
    try:
        replica = copy.deepcopy(module, zero.blank_parameters(module))
    except (TypeError, RuntimeError):
        shared = {id(value): value for value in _uncopyable_attributes(module)}
        replica = copy.deepcopy(module, shared | zero.blank_parameters(module))
    for part in replica.modules():
        # torch.compile leaves a function here that is tied to the original, and so to its live weights.
        if isinstance(vars(part).get("forward"), types.FunctionType) and hasattr(part.forward, "__wrapped__"):
            del part.forward
    replica.zero_grad()
    return replica.eval()


class _Capture(CheckpointIO):
    checkpoint: dict[str, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.checkpoint = checkpoint

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        raise NotImplementedError("a capture is never read back")

    def remove_checkpoint(self, path: Any) -> None:
        raise NotImplementedError("a capture has no file")


def capture_checkpoint(trainer: Trainer) -> dict[str, Any] | None:
    """Return on rank 0 what `trainer.save_checkpoint` would write. It aliases the live weights."""
    if zero.writes_folders(trainer):
        return _whole_weights(trainer)
    capture, writer = _Capture(), trainer.strategy.checkpoint_io
    trainer.strategy.checkpoint_io = capture
    try:
        trainer.save_checkpoint("snapshot", weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = writer
    return capture.checkpoint


def _whole_weights(trainer: Trainer) -> dict[str, Any] | None:
    module, keep = trainer.lightning_module, trainer.is_global_zero
    checkpoint = weights_only_checkpoint(trainer, lambda: zero.whole_state_dict(module, keep=keep))
    for stamper in callbacks_of(trainer, Stamper):  # For weights alone, Lightning calls no callback's hook.
        stamper.on_save_checkpoint(trainer, module, checkpoint)
    return checkpoint if keep else None


def _uncopyable_attributes(module: LightningModule) -> list[Any]:
    # With the modules and their own tensors counted as copied already, each attribute is tried on its own merits.
    parts: list[nn.Module | Tensor] = [*module.modules(), *module.parameters(), *module.buffers()]
    found = []
    for part in module.modules():
        for value in dict(part.__getstate__()).values():
            try:
                copy.deepcopy(value, {id(known): known for known in parts})
            except (TypeError, RuntimeError):
                found.append(value)
    return found
