"""`PET`: the LightningModule."""

from typing import Any, Literal

from torch import Tensor

from lightning_kan.data import ScanDataModule
from lightning_kan.solvers import checks
from lightning_kan.solvers.engine import Engine
from lightning_kan.solvers.module import Solver
from lightning_kan.solvers.pet.engine import PETEngine
from lightning_kan.solvers.pet.scanner import image_shape


class PET(Solver):
    """Emission tomography by accelerated MLEM: reconstructs an `image`, shaped as `size`, from a scan's counts (bins).

    It minimises the negative Poisson log-likelihood of the counts, plus `regularization` times the penalty.

    Args:
        size: The pixels along a side, or a list of the sides. By default half the detectors of a ring, or for your
            own system matrix, a square.
        penalty: "quadratic" is half the sum of squared differences between neighbours. "tv" is the isotropic total
            variation, which keeps edges.
        regularization: The strength of the penalty, in the image's units.
        accelerate: Whether to use momentum. With False and no penalty, each step is one of plain MLEM.
        tolerance: Stop once a step lowers the objective by less than this share of its excess over a perfect fit's.
        memory: The budget of each rank, in bytes or as "4GB". By default it is measured.
        memory_slack: The share of the measured free memory to use.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_kan.solvers.pet import phantom, simulate
        >>> model, (counts, _) = PET(8, penalty="tv", tolerance=1e-3), simulate(phantom(8), detectors=24)
        >>> Trainer(accelerator="cpu", devices=1, barebones=True).fit(model, ScanDataModule(counts))
        >>> model.image.shape
        torch.Size([8, 8])
    """

    data_class = ScanDataModule

    def __init__(
        self,
        size: int | list[int] | None = None,
        *,
        penalty: Literal["none", "quadratic", "tv"] = "none",
        regularization: float = 0.1,
        accelerate: bool = True,
        tolerance: float = 1e-5,
        memory: int | str | None = None,
        memory_slack: float = 0.9,
    ) -> None:
        super().__init__()
        if size is not None:
            image_shape(size)
        checks.choice(self.hparams, "penalty", "none", "quadratic", "tv")
        checks.amounts(self.hparams, "regularization")
        if penalty == "none" and regularization not in (0, 0.1):
            raise ValueError(f"regularization is {regularization}, but there is no penalty: choose 'quadratic' or 'tv'")

    @staticmethod
    def engine_class() -> type[Engine]:
        return PETEngine

    @property
    def image(self) -> Tensor:
        """The activity of each pixel, in float64."""
        return self.fitted["image"]

    def results(self) -> dict[str, Any]:
        return {"image.npy": self.image}

    def pictures(self) -> dict[str, Any]:
        from lightning_kan.solvers import figures

        return super().pictures() | {"image": figures.image(self.image)}
