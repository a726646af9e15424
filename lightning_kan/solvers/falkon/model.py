"""`Falkon`: the LightningModule, and its predictions."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_kan._core.files import is_path
from lightning_kan._core.precision import exact_products
from lightning_kan._core.protocols import Task
from lightning_kan.data.io import open_source
from lightning_kan.matrix.blocks import Blocks
from lightning_kan.solvers import checks
from lightning_kan.solvers.engine import Engine
from lightning_kan.solvers.falkon.engine import FalkonEngine, as_outputs, scaled
from lightning_kan.solvers.falkon.kernel_functions import KERNELS, Kernel
from lightning_kan.solvers.falkon.products import KernelProducts
from lightning_kan.solvers.supervised import SupervisedSolver


class Falkon(SupervisedSolver):
    """Kernel ridge or logistic regression on a few thousand Nystrom centres (Rudi, Carratino and Rosasco, 2017).

    It minimises the mean loss plus `regularization` times the squared kernel norm, summed over the targets or classes.
    The features are those of `TableDataModule`, so standardised. The target's mean, or its log-odds, is the intercept.
    For n rows, `predict` and `predict_proba` return (n), or (n, outputs).

    Args:
        centers: How many training rows to draw as centres; all, if there are fewer. Or your own, as a file, URL,
            frame or array with the table's columns, in its units.
        regularization: The strength of the penalty.
        kernel: With `r = |x - c| / sigma`, "gaussian" is `exp(-r^2 / 2)` and "laplacian" `exp(-r)`. "polynomial" is
            `(1 + x.c / sigma^2)^degree`, and "linear" `x.c`.
        sigma: The bandwidth. By default it comes from the median distance between rows. A list has one for each of the
            table's feature columns, and a dict for those that it names.
        nu: The smoothness of the Matern kernel: 0.5, 1.5 or 2.5.
        degree: The degree of the polynomial kernel.
        loss: By default logistic for classes, and squared for numbers.
        seed: Chooses the centres. By default that of `seed_everything`, or 0.
        tolerance: Stop once the objective falls by less than this share of itself in a step.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_kan import TableDataModule
        >>> model, x = Falkon(centers=20), torch.linspace(0, 3, 200)[:, None]
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, TableDataModule(x, x[:, 0].sin()))
        >>> round(float(model.predict(torch.tensor([[1.0]]))), 2)
        0.84
    """

    budget = 300
    shrinkable = "centers"

    def __init__(
        self,
        centers: int | str | Any = 2000,
        *,
        regularization: float = 1e-6,
        kernel: Literal["gaussian", "laplacian", "matern", "polynomial", "linear"] = "gaussian",
        sigma: float | list[float] | dict[str, float] | None = None,
        nu: float = 1.5,
        degree: int = 3,
        loss: Literal["squared", "logistic"] | None = None,
        seed: int | None = None,
        tolerance: float = 1e-4,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        is_own = is_path(centers) or isinstance(centers, list) or len(getattr(centers, "shape", ()))
        own = centers if is_own else None
        if own is not None:  # The checkpoint holds the centres themselves, and among the options only their number.
            centers = open_source(own).whole().rows
        super().__init__()
        self._own_centers = own
        checks.whole_numbers(self.hparams, "centers", "degree")
        checks.amounts(self.hparams, "regularization")
        given = self.hparams["sigma"]
        if kernel == "linear" and isinstance(given, list | dict):
            raise ValueError("the linear kernel has no bandwidths: leave sigma out")
        for each in given.values() if isinstance(given, dict) else given if isinstance(given, list) else [given]:
            checks.amounts({"sigma": each}, *["sigma"] * (given is not None), zero=False)
        checks.choice(self.hparams, "kernel", *KERNELS)
        checks.choice(self.hparams, "nu", 0.5, 1.5, 2.5)
        checks.choice(self.hparams, "loss", None, "squared", "logistic")

    @staticmethod
    def engine_class() -> type[Engine]:
        return FalkonEngine

    @property
    def centers(self) -> Tensor:
        """The centres (centres, width), as preprocessed rows."""
        return self.fitted["centers"]

    @property
    def sigma(self) -> float | list[float]:
        """The bandwidth, or that of each column of x."""
        return self.fitted.get("bandwidths", self.fitted["sigma"]).tolist()

    def findings(self) -> dict[str, float]:
        return {"sigma": sigma} if isinstance(sigma := self.sigma, float) else {}

    def _wanted_task(self) -> Task | None:
        return "classification" if self.hparams["loss"] == "logistic" else None

    def _open(self, given: Any) -> Any:
        examples = super()._open(given)
        return examples, None if self._own_centers is None else examples.preprocessing.transform(self._own_centers)

    @exact_products()
    def _outputs(self, x: Tensor) -> Tensor:
        state, options = self.fitted, self.hparams
        function = Kernel(options["kernel"], float(state["sigma"]), options["nu"], options["degree"])
        x = x.to(torch.float64 if state["is_double"] else torch.float32)
        centres, alpha, offset = (state[name].to(x.device) for name in ("centers", "alpha", "offset"))
        x, centres = (scaled(each, state.get("bandwidths")) for each in (x, centres))
        if x.requires_grad and torch.is_grad_enabled():
            values = function(x, centres.to(x.dtype)).double() @ alpha
        else:
            blocks = Blocks(1 + (1 << 22) // len(centres))
            values = KernelProducts(function, x.detach(), centres, blocks, fused=x.is_cpu)(alpha)[0]
        assert self.preprocessing is not None
        task, classes = self.preprocessing.task, len(self.preprocessing.classes or ())
        return as_outputs(values + offset, logistic=bool(state["is_logistic"]), task=task, classes=classes)
