"""The network of the `tabular` recipe.

Each weight is multiplied by a fixed *gain* before it is used. Under Adam that sets how fast it learns, and under weight
decay how large it grows. Straight lines have high gains and Gaussians low ones, so a curve bends only as far as the
rows insist.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_kan.kan import FastKANLayer, backends, plain
from lightning_kan.models.columns import FINE_GRIDS, Columns
from lightning_kan.models.terms import Counted, Ranked, Standardised

# In the first layer these are for ten features, and shrink with the square root of their number.
_FLAG_GAIN, _LINE_GAIN, _CURVE_GAIN, _FINE_GAIN = 1 / math.log(2), 1.4, 0.2, 1.0
_COUNT_GAIN, _COUNT_LINE_GAIN = 3.0, 1.25
_HIDDEN_GAIN, _HIDDEN_CURVE_GAIN = 0.5, 0.125
_FLAGS_TO_A_FEATURE = 7
_FIRST_WEIGHTS, _FIRST_BIAS = 0.16, 0.3
_KNOTS, _FINE_KNOTS = 64, 256
_VALUES_AT_A_TIME = 1 << 18
_ROWS_TO_CENTRE_BY = 8192


class TabularKAN(nn.Module):
    """Map x (n, features) to each member's outputs (n, members, outputs).

    The members have first layers of their own and share the rest, as in TabM (Gorishniy, Kotelnikov and Babenko, 2025).
    No layer has a LayerNorm, which would mix unrelated columns and erase a row of one or two.
    """

    start: Tensor

    def __init__(
        self, columns: Columns, widths: list[int], *, members: int, num_grids: int, dropout: float, backend: str
    ) -> None:
        super().__init__()
        self.features, self.members = widths[0], members
        self.first = FirstLayer(columns, widths[0], members * widths[1], num_grids, backend)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            HiddenLayer(inputs, outputs, num_grids, backend, last=number == len(widths) - 3)
            for number, (inputs, outputs) in enumerate(pairwise(widths[1:]))
        )
        self.register_buffer("start", torch.zeros(widths[-1]))

    @torch.no_grad()
    def fit_to(self, x: Tensor, start: Tensor) -> None:
        """Take the scaling and knots from some rows, and the outputs from which training is to `start`."""
        self.first.fit_to(x)
        self.start.copy_(start)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.features:
            raise ValueError(f"the model takes {self.features} features, but the input is shaped {tuple(x.shape)}")
        y = self.first(x).unflatten(1, (self.members, -1))
        for layer in self.layers:
            y = layer(self.dropout(y))
        return y + self.start


class FirstLayer(nn.Module):
    """For each output, the sum of one learned curve for each feature. Nothing before it is learned.

    Every term is centred. Otherwise thousands of weights act as one bias, which Adam moves by thousands of times the
    rate, and that caps the rate far below what the other directions need.
    """

    gains: Tensor
    means: Tensor

    def __init__(self, columns: Columns, features: int, outputs: int, num_grids: int, backend: str) -> None:
        super().__init__()
        numbers, counted = sorted(columns.counts + columns.curves), sorted(columns.flags + columns.counts)
        counts = set(columns.counts)
        gain = math.sqrt(10 / max(1, len(numbers) + len(columns.flags) / _FLAGS_TO_A_FEATURE))
        self.terms, gains = nn.ModuleDict(), []
        if numbers:
            self.terms["standardised"] = Standardised(numbers, features)
            gains += [_COUNT_LINE_GAIN if column in counts else _LINE_GAIN for column in numbers]
        if counted:
            self.terms["counted"] = Counted(counted, features)
            gains += [_COUNT_GAIN if columns.mostly_counts else _FLAG_GAIN] * len(counted)
        self.bases = nn.ModuleList()
        if columns.curves:
            # Where the Gaussians' input is among the straight lines, it is not worked out twice.
            self._curved_term = "standardised" if columns.wide and not counts else None if columns.wide else "ranked"
            if not columns.wide:
                self.terms["ranked"] = Ranked(columns.curves, features, _KNOTS, by_rows=0.5)
                gains += [_LINE_GAIN] * len(columns.curves)
            own = None if self._curved_term else Standardised(columns.curves, features)
            self.bases.append(Basis(own, len(columns.curves), outputs, num_grids, gain * _CURVE_GAIN, backend))
        if columns.fine:
            ranked = Ranked(columns.fine, features, _FINE_KNOTS, by_rows=0.0)
            self.bases.append(Basis(ranked, len(columns.fine), outputs, FINE_GRIDS, gain * _FINE_GAIN, backend))
        self.lines = nn.Linear(len(gains), outputs)
        nn.init.normal_(self.lines.weight, std=_FIRST_WEIGHTS)
        nn.init.normal_(self.lines.bias, std=_FIRST_BIAS)
        self.register_buffer("gains", gain * torch.tensor(gains), persistent=False)
        self.register_buffer("means", torch.zeros(len(gains)))

    def fit_to(self, x: Tensor) -> None:
        for term in self.modules():
            if isinstance(term, Standardised | Counted | Ranked):
                term.fit(x)
        x = x[:: 1 + len(x) // _ROWS_TO_CENTRE_BY].to(self.means.dtype)
        for part in x.split(1 + _VALUES_AT_A_TIME // x.shape[1]):
            terms = {name: term(part) for name, term in self.terms.items()}
            self.means += torch.cat([*terms.values()], 1).sum(0) / len(x)
            for basis in self.bases:
                basis.get_buffer("means").add_(basis.rbf(self._input_of(basis, part, terms)).sum(0).flatten() / len(x))

    def forward(self, x: Tensor) -> Tensor:
        terms = {name: term(x) for name, term in self.terms.items()}
        y: Tensor = self.lines(torch.cat([*terms.values()], 1).sub_(self.means).mul_(self.gains))
        for basis in self.bases:
            y = y + basis(self._input_of(basis, x, terms))
        return y

    def _input_of(self, basis: nn.Module, x: Tensor, terms: dict[str, Tensor]) -> Tensor:
        return terms[self._curved_term or ""] if basis.term is None else basis.get_submodule("term")(x)


class Basis(FastKANLayer):
    """Centred Gaussians alone. `term`, if any, makes their input from x."""

    means: Tensor

    def __init__(
        self, term: nn.Module | None, inputs: int, outputs: int, grids: int, gain: float, backend: str
    ) -> None:
        super().__init__(
            inputs,
            outputs,
            num_grids=grids,
            use_base_update=False,
            use_layernorm=False,
            spline_weight_init_scale=_FIRST_WEIGHTS,
            backend=backend,
        )
        self.term, self.gain = term, gain
        self.register_buffer("means", torch.zeros(inputs * grids))

    def forward(self, x: Tensor, use_layernorm: bool = False) -> Tensor:
        weight = self.spline_linear.weight * self.gain
        return _run(self, x, weight, None, None) - weight @ self.means


class HiddenLayer(FastKANLayer):
    """A FastKAN layer with gains, from (..., inputs) to (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, grids: int, backend: str, *, last: bool) -> None:
        spread = (0.3 if last else 1.0) / math.sqrt(inputs) / _HIDDEN_GAIN
        super().__init__(
            inputs,
            outputs,
            num_grids=grids,
            use_layernorm=False,
            spline_weight_init_scale=0.3 * spread,
            backend=backend,
        )
        nn.init.normal_(self.base_linear.weight, std=spread)
        nn.init.zeros_(self.base_linear.bias)

    def forward(self, x: Tensor, use_layernorm: bool = False) -> Tensor:
        base = self.base_linear
        return _run(self, x, self.spline_linear.weight * _HIDDEN_CURVE_GAIN, base.weight * _HIDDEN_GAIN, base.bias)


def _run(layer: FastKANLayer, x: Tensor, spline: Tensor, base: Tensor | None, bias: Tensor | None) -> Tensor:
    arguments = x, x, layer.rbf.grid, layer.rbf.denominator, spline, base, bias
    y = backends.run_kernel(layer.backend, *arguments)
    return plain.layer(*arguments) if y is None else y
