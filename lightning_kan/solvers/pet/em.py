"""The two halves of MLEM in plain torch: the projections of the E step, and the M step under a roughness penalty.

The M step minimises `sum(sensitivity * x - emissions * log(x)) + penalty(x)`, by Chambolle and Pock's (2011) method.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_kan.matrix import sparse

_STEPS_IN_A_ROUND, _MOST_ROUNDS = 10, 100


def project(system: Tensor, counts: Tensor, background: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """For some bins, return the sum of `count * log(count / mean)`, and `count / mean` projected back (pixels)."""
    system = system.double()
    ratios = torch.where(counts > 0, counts / (sparse.times(system, image[:, None])[:, 0] + background), 0)
    return torch.xlogy(counts, ratios).sum(), sparse.transposed_times(system, ratios[:, None])[:, 0]


def sums(system: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float64 sums of the rows and of the columns."""
    system = system.double()
    down, across = (sparse.stored(system).new_ones(count, 1) for count in system.shape)
    return sparse.times(system, across)[:, 0], sparse.transposed_times(system, down)[:, 0]


def differences(image: Tensor) -> Tensor:
    """Return each pixel's step to its next neighbour along each axis, (axes, ...), which is 0 at the far edge."""
    out = image.new_zeros(image.ndim, *image.shape)
    for axis, side in enumerate(image.shape):
        ahead, here = image.narrow(axis, 1, side - 1), image.narrow(axis, 0, side - 1)
        torch.sub(ahead, here, out=out[axis].narrow(axis, 0, side - 1))
    return out


def adjoint(flows: Tensor) -> Tensor:
    """The transpose of `differences`, for flows that are 0 at the far edge."""
    out = -flows.sum(0)
    for axis, side in enumerate(out.shape):
        out.narrow(axis, 1, side - 1).add_(flows[axis].narrow(axis, 0, side - 1))
    return out


@dataclass(frozen=True)
class Penalty:
    """A roughness penalty: half the sum of squared differences ("quadratic"), or the total variation ("tv")."""

    kind: str
    strength: float

    def __call__(self, image: Tensor) -> float:
        if not self.strength:
            return 0.0
        squares = differences(image).square().sum(0)
        return self.strength * float(squares.sqrt().sum() if self.kind == "tv" else squares.sum() / 2)

    def m_step(self, image: Tensor, emissions: Tensor, sensitivity: Tensor, flows: Tensor) -> tuple[Tensor, Tensor]:
        """Return an image that is better than `image` for the M step, and the dual variable from which to go on."""
        if not self.strength:
            return torch.where(sensitivity > 0, emissions / sensitivity, 0), flows

        def surrogate(x: Tensor) -> float:
            return float((sensitivity * x - torch.xlogy(emissions, x)).sum()) + self(x)

        level, seen = float(emissions.sum() / sensitivity.sum()), float(sensitivity.mean())
        if not level:
            return torch.zeros_like(image), flows
        # The steps balance the likelihood's curvature against the penalty's.
        stiffness = self.strength * (40.0 if self.kind == "tv" else level)
        primal = level / (2 * (seen * stiffness * 4 * image.ndim) ** 0.5)
        dual = 1 / (4 * image.ndim * primal)
        first = last = surrogate(x := image)
        scaled, shift = 4 * primal * emissions, primal * sensitivity
        for _ in range(_MOST_ROUNDS):
            for _ in range(_STEPS_IN_A_ROUND):
                moved = torch.sub(x, adjoint(flows), alpha=primal).sub_(shift)
                root = torch.addcmul(scaled, moved, moved).sqrt_()
                # The positive root of a quadratic, in the form that does not cancel.
                x, before = torch.where(moved >= 0, moved + root, scaled / (root - moved)).div_(2), x
                flows = torch.add(flows, differences(torch.lerp(before, x, 2.0)), alpha=dual)
                if self.kind == "tv":
                    flows /= (flows.square().sum(0).sqrt_() / self.strength).clamp_(min=1)
                else:
                    flows /= 1 + dual / self.strength
            now = surrogate(x)
            if now < first and last - now < 0.2 * (first - now):
                break
            last = now
        return x, flows
