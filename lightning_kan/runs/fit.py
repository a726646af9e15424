"""Training in one call."""

import inspect
from collections.abc import Iterable
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import class_path
from lightning_kan._core.files import PathName
from lightning_kan.models import KANClassifier
from lightning_kan.runs.run import Run
from lightning_kan.runs.warm_start import start_from_best


def fit(
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    model: LightningModule | None = None,
    out: PathName = "run",
    ckpt_path: PathName | None = None,
    warm_start: PathName | None = None,
    **options: Any,
) -> LightningModule:
    """Train on all devices, score in the background, and return the best model, ready to predict.

    Args:
        train_loader: Batches of `(x, y)`.
        val_loader: Batches of `(x, y)` on which the best model is chosen.
        model: A `KANRegressor`, or any module that `BackgroundAUPR` can score. By default, a `KANClassifier`.
        out: The run folder, or an fsspec URL. An earlier run in it is set aside, never overwritten. It is
            locked until the fit ends.
        ckpt_path: A checkpoint to resume from.
        warm_start: A folder whose best checkpoint gives the first weights, unless the fit resumes.
        **options: Arguments of `KANClassifier`, such as `hidden`, and of `Trainer`, such as `devices` or `max_epochs`.

    Raises:
        OSError: Another fit is using `out`.
        ValueError: No snapshot had a score, as when the validation rows hold no positive.

    Example:
        >>> import torch
        >>> x = torch.randn(400, 3)
        >>> batches = torch.utils.data.DataLoader([*zip(x, x.sum(1) > 1)], batch_size=200)
        >>> fit(batches, batches, devices=1, max_epochs=2, enable_progress_bar=False, enable_model_summary=False).task
        'classification'
    """
    for_model = {name: options.pop(name) for name in inspect.signature(KANClassifier).parameters if name in options}
    if unknown := options.keys() - inspect.signature(Trainer).parameters.keys():
        raise TypeError(f"neither KANClassifier nor Trainer has an option {min(unknown)!r}")
    if model is None:
        model = KANClassifier(**for_model)
    elif for_model:
        raise TypeError(f"{min(for_model)!r} is an option of the default model, but a model was given")
    if warm_start is not None and ckpt_path is None:
        start_from_best(model, warm_start)
    config = {
        "model": {
            "class_path": class_path(type(model)),
            "init_args": _plain(model.hparams),
        },
        "trainer": _plain(options),
    }
    with quiet.for_a_run():
        run = Run(model.train(), out, options, yaml.safe_dump(config))
        run.fit(train_dataloaders=train_loader, val_dataloaders=val_loader, ckpt_path=ckpt_path)
    return run.model.eval()


def _plain(value: Any) -> Any:
    """Return what YAML can hold, with any other object reduced to the name of its class."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (str, int, float, bool, type(None)) else type(value).__name__
