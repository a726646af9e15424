"""Training in one call."""

import inspect
import os
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_kan._core import quiet
from lightning_kan._core.checkpoint import class_path, read_any_checkpoint
from lightning_kan._core.files import PathName, as_path
from lightning_kan.data import TableDataModule
from lightning_kan.data.io import names_files
from lightning_kan.models import KANClassifier, KANRegressor
from lightning_kan.runs.run import Run, SolverRun
from lightning_kan.runs.warm_start import start_from
from lightning_kan.solvers import Solver


def fit(
    train_loader: Any,
    val_loader: Any = None,
    *,
    model: LightningModule | None = None,
    out: PathName = "run",
    ckpt_path: PathName | None = None,
    warm_start: PathName | None = None,
    refit: bool = False,
    **options: Any,
) -> LightningModule:
    """Train on all devices, score in the background, and return the best model, ready to predict.

    Args:
        train_loader: Batches of `(x, y)`; or a data module; or a table, as `TableDataModule` takes one.
        val_loader: Batches of `(x, y)` on which the best model is chosen; or for a table, its target.
        model: A `KANRegressor`, or any module that `BackgroundAUPR` can score. By default a `KANClassifier`, unless
            the data module's task is regression.
        out: The run folder, or an fsspec URL. An earlier run in it is set aside, never overwritten. It is
            locked until the fit ends.
        ckpt_path: A checkpoint to resume from.
        warm_start: What gives the first weights, unless the fit resumes: a folder's best checkpoint, a checkpoint, or a
            file of a published FastKAN's state dict.
        refit: Whether to fit a table's KAN again on all rows, for as many steps as were best, and return that.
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
    data = _fit_arguments(train_loader, val_loader)
    if model is None:
        is_regression = (
            isinstance(table := data.get("datamodule"), TableDataModule) and table.given_task() == "regression"
        )
        model = (KANRegressor if is_regression else KANClassifier)(**for_model)
    elif for_model:
        raise TypeError(f"{min(for_model)!r} is an option of the default model, but a model was given")
    if warm_start is not None and ckpt_path is None:
        start_from(model, warm_start)
    if ckpt_path is not None and str(ckpt_path) not in ("best", "last", "hpc") and not os.path.isdir(str(ckpt_path)):
        read_any_checkpoint(as_path(ckpt_path), checksums=False)  # Lightning's own error would be a bare KeyError.
    if isinstance(table := data.get("datamodule"), TableDataModule) and ckpt_path is None:
        table.bind(model)
    config = {
        "model": {
            "class_path": class_path(type(model)),
            "init_args": _plain(model.hparams),
        },
        "trainer": _plain(options),
    }
    with quiet.for_a_run():
        run = (SolverRun if isinstance(model, Solver) else Run)(
            model.train(), out, options, yaml.safe_dump(config), refit
        )
        run.fit(ckpt_path=ckpt_path, **data)
    return run.model.eval()


def _fit_arguments(first: Any, second: Any) -> dict[str, Any]:
    if isinstance(first, LightningDataModule):
        if second is not None:
            raise TypeError("a data module brings its own validation rows: give it alone")
        return {"datamodule": first}
    if names_files(first) or hasattr(first, "shape"):
        return {"datamodule": TableDataModule(first, second)}
    if second is None:
        raise TypeError("a training loader needs a validation loader beside it, on which the best model is chosen")
    return {"train_dataloaders": first, "val_dataloaders": second}


def _plain(value: Any) -> Any:
    """Return what YAML can hold, with any other object reduced to the name of its class."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (str, int, float, bool, type(None)) else type(value).__name__
