"""The network of the `tabular` recipe: FastKAN layers without LayerNorm."""

from itertools import islice, pairwise
from typing import cast

import torch
from torch import Tensor, nn

from lightning_kan.kan import FastKANLayer

_CLIP = 3.0
_ROWS_AT_A_TIME = 128


class TabularKAN(nn.Module):
    """Map (..., widths[0]) to (..., widths[-1]).

    LayerNorm mixes unrelated columns, and erases a row of one or two. So each feature is scaled on its own and then
    clipped smoothly, as in RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024). The first layer then needs no input
    gradient, which saves a third of its arithmetic.

    The first layer's basis is also centred. Otherwise thousands of its weights act as one bias, which Adam moves by
    thousands of times the rate, and that caps the rate far below what the other directions need.
    """

    shift: Tensor
    scale: Tensor
    mean_basis: Tensor
    mean_base: Tensor

    def __init__(self, widths: list[int], *, num_grids: int, dropout: float, backend: str) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(widths[0]))
        self.register_buffer("scale", torch.ones(widths[0]))
        self.register_buffer("mean_basis", torch.zeros(widths[0] * num_grids))
        self.register_buffer("mean_base", torch.zeros(widths[0]))
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            FastKANLayer(
                inputs,
                outputs,
                num_grids=num_grids,
                use_layernorm=False,
                spline_weight_init_scale=0.1 / inputs**0.5,
                backend=backend,
            )
            for inputs, outputs in pairwise(widths)
        )

    @torch.no_grad()
    def standardise_like(self, x: Tensor) -> None:
        """Take each feature's mean and spread from some rows, shaped (n, features)."""
        spread = x.std(0, correction=0)
        self.shift.copy_(x.mean(0))
        self.scale.copy_(torch.where(spread > 1e-7 * x.abs().amax(0), 1 / spread, 1.0))

    @torch.no_grad()
    def centre_like(self, x: Tensor) -> None:
        """Take the first layer's mean activations from some rows, shaped (n, features), once the scaling is set."""
        self.mean_basis.zero_()
        self.mean_base.zero_()
        for part in x.split(_ROWS_AT_A_TIME):
            z = self._scaled(part).to(self.shift.dtype)
            self.mean_basis.add_(self._first.rbf(z).sum(0).flatten(), alpha=1 / len(x))
            self.mean_base.add_(self._first.base_activation(z).sum(0), alpha=1 / len(x))

    @torch.no_grad()
    def start_at_rates(self, y: Tensor) -> None:
        """Start each output at its label's log-odds in `y`, shaped (n, labels), so that no step is spent on them."""
        rate = (y.nansum(0) + 1) / ((~y.isnan()).sum(0) + 2)
        self.get_parameter(f"layers.{len(self.layers) - 1}.base_linear.bias").copy_(rate.logit())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.shift.shape:
            raise ValueError(f"the model takes {len(self.shift)} features, but the input is shaped {tuple(x.shape)}")
        first = self._first
        x = first(self._scaled(x))
        x = x - (first.spline_linear.weight @ self.mean_basis + first.base_linear.weight @ self.mean_base)
        for layer in islice(self.layers, 1, None):
            x = layer(self.dropout(x))
        return x

    @property
    def _first(self) -> FastKANLayer:
        return cast(FastKANLayer, self.layers[0])

    def _scaled(self, x: Tensor) -> Tensor:
        return (x - self.shift).mul_(self.scale / _CLIP).tanh() * _CLIP
