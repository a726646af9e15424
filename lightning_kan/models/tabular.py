"""The network of the `tabular` recipe.

Each weight is multiplied by a fixed *gain* before it is used. Under Adam that scales its learning rate, and under
weight decay it sets how large the weight grows. Linear terms have high gains and Gaussians low ones, which regularises
each curve towards a straight line.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_kan.kan import FastKANLayer, backends, plain
from lightning_kan.models.columns import FINE_GRIDS, Columns
from lightning_kan.models.derived import DerivedColumns, Tables
from lightning_kan.models.ordering import sorted_columns
from lightning_kan.models.plan import Gains, Plan
from lightning_kan.models.terms import Counted, Ranked, Standardised, Term

_FLAGS_TO_A_FEATURE, _CATEGORIES_TO_A_FEATURE = 7, 1.4
GATE_RANGE = 3.0
_LEVEL_WIDTH, _MOST_LEVEL_WEIGHTS, _LEVEL_GAIN = 32, 1 << 19, 1.2
_MEMORABLE_LEVELS, _LOOKUPS_DROPPED = 32, 0.4
_FIRST_WEIGHTS, _FIRST_BIAS, _LAST_WEIGHTS = 0.13, 0.4, 0.6
_KNOTS, _FINE_KNOTS = 64, 256
_VALUES_AT_A_TIME = 1 << 18
_ROWS_TO_CENTRE_BY = 8192


class TabularKAN(nn.Module):
    """An ensemble of KANs for tables, from x (n, features) to each member's outputs (n, members, outputs).

    The members have first layers of their own and share the rest, as in TabM (Gorishniy, Kotelnikov and Babenko, 2025).
    No layer has a LayerNorm, which would mix unrelated columns and erase a row of one or two.
    """

    start: Tensor

    def __init__(self, plan: Plan, *, num_grids: int, dropout: float, backend: str) -> None:
        super().__init__()
        widths, columns, gains = plan.widths, plan.columns, plan.gains
        assert columns is not None
        assert gains is not None
        self.features, self.members = widths[0], plan.members
        derived, units = plan.derived, plan.members * widths[1]
        self.derive = None if derived is None else DerivedColumns(derived)
        inputs, levels = (widths[0], []) if derived is None else (derived.width, derived.all_levels)
        numbers = len(columns.curves) + len(columns.counts) + len(columns.flags) / _FLAGS_TO_A_FEATURE
        share = math.sqrt(10 / max(1, numbers + len(levels) / _CATEGORIES_TO_A_FEATURE))
        self.first = FirstLayer(columns, gains, share, inputs, units, num_grids, backend, gated=derived is not None)
        self.levels = LevelWeights(plan.learned_levels, levels, units, share) if plan.learned_levels > 1 else None
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(
            HiddenLayer(inputs, outputs, gains, num_grids, backend, last=number == len(widths) - 3)
            for number, (inputs, outputs) in enumerate(pairwise(widths[1:]))
        )
        self.register_buffer("start", torch.zeros(widths[-1]))

    def load_tables(self, tables: Tables) -> None:
        if self.derive is not None:
            self.derive.load_tables(tables)

    @torch.no_grad()
    def fit_to(self, numbers: Tensor, start: Tensor) -> None:
        """Fit the scaling and knots to some rows' derived `numbers`, and set the outputs to `start` from."""
        self.first.fit_to(numbers)
        self.start.copy_(start)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.features:
            raise ValueError(f"the model takes {self.features} features, but the input is shaped {tuple(x.shape)}")
        if self.derive is None:
            y = self.first(x)
        else:
            numbers, slots = self.derive(x)
            y = self.first(numbers)
            if self.levels is not None:
                tables = self.derive.tables
                y = y + self.levels(tables["rows"][slots], tables["gains"], tables["shares"])
        y = y.unflatten(1, (self.members, -1))
        for layer in self.layers:
            y = layer(self.dropout(y))
        return y + self.start


class FirstLayer(nn.Module):
    """An additive layer: each output is a sum of one learned curve for each feature. Nothing before it is learned.

    Every term is centred. Otherwise thousands of weights act as one bias, which Adam moves by thousands of times the
    learning rate, and that caps the learning rate far below what the other directions need.

    If it is `gated`, a learned factor multiplies each feature's lines and coarse Gaussians for all outputs together, so
    that a feature can be turned up, or out, in a few steps.
    """

    gains: Tensor
    means: Tensor
    owners: Tensor

    def __init__(
        self,
        columns: Columns,
        gains: Gains,
        share: float,
        features: int,
        outputs: int,
        grids: int,
        backend: str,
        *,
        gated: bool,
    ) -> None:
        super().__init__()
        curves, counted = columns.curves, sorted(columns.flags + columns.counts)
        terms: list[tuple[Term, float]] = []
        if curves and columns.wide:
            terms += [(Standardised(curves, features), gains.line)]
        elif curves:
            terms += [(Ranked(curves, features, _KNOTS, by_rows=0.5), gains.rank)]
            terms += [(Standardised(curves, features, robust=robust), gains.line) for robust in (False, True)]
        if columns.counts:
            terms += [(Standardised(columns.counts, features), gains.line)]
        if counted:
            terms += [(Counted(counted, features), gains.count)]
        self.terms = nn.ModuleList(term for term, _ in terms)
        factors = torch.cat([torch.full((term.width,), share * gain) for term, gain in terms])
        self.register_buffer("gains", factors, persistent=False)
        self.register_buffer("means", torch.zeros(len(self.gains)))
        self.register_buffer("owners", torch.cat([term.columns for term, _ in terms]), persistent=False)
        self.gates = nn.Parameter(torch.zeros(features)) if gated else None
        self.lines = nn.Linear(len(self.gains), outputs)
        nn.init.normal_(self.lines.weight, std=_FIRST_WEIGHTS)
        nn.init.normal_(self.lines.bias, std=_FIRST_BIAS)
        # The coarse Gaussians take the first of the terms, and the fine ones a term of their own.
        self.bases = nn.ModuleList([Basis(len(curves), outputs, grids, share * gains.curve, backend)] if curves else [])
        self.fine = Ranked(columns.fine, features, _FINE_KNOTS, by_rows=0.0) if columns.fine else None
        if columns.fine:
            self.bases.append(Basis(len(columns.fine), outputs, FINE_GRIDS, share * gains.fine, backend))

    def fit_to(self, x: Tensor) -> None:
        columns = [*sorted_columns(x.numpy())]
        inliers = [column.inliers() for column in columns]
        for term in self.modules():
            if isinstance(term, Term):
                term.fit(columns, inliers)
        x = x[:: 1 + len(x) // _ROWS_TO_CENTRE_BY]
        for part in x.split(1 + _VALUES_AT_A_TIME // x.shape[1]):
            lines, curved = self._expand(part)
            self.means += lines.sum(0) / len(x)
            for basis, z in zip(self.bases, curved, strict=False):
                assert isinstance(basis, Basis)
                basis.means += basis.summed_gaussians(z) / len(x)

    def forward(self, x: Tensor) -> Tensor:
        # Under DeepSpeed the weights may be in half precision while the buffers are not.
        (lines, curved), dtype = self._expand(x), self.lines.weight.dtype
        gates = None if self.gates is None else (self.gates.tanh() * GATE_RANGE).exp().index_select(0, self.owners)
        gains = self.gains if gates is None else self.gains * gates
        y: Tensor = self.lines((lines.sub_(self.means) * gains).to(dtype))
        for basis, z, factors in zip(self.bases, curved, (gates, None), strict=False):
            y = y + basis(z.to(dtype), gates=None if factors is None else factors[: z.shape[1]])
        return y

    def _expand(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the input of the linear terms, and that of each basis."""
        x = x.to(self.means.dtype)
        terms = [term(x) for term in self.terms]
        return torch.cat(terms, 1), terms[:1] if self.fine is None else [terms[0], self.fine(x)]


class Basis(FastKANLayer):
    """A FastKAN layer of centred Gaussians alone, with no base branch or LayerNorm."""

    means: Tensor

    def __init__(self, inputs: int, outputs: int, grids: int, gain: float, backend: str) -> None:
        super().__init__(
            inputs,
            outputs,
            num_grids=grids,
            use_base_update=False,
            use_layernorm=False,
            spline_weight_init_scale=_FIRST_WEIGHTS,
            backend=backend,
        )
        self.gain = gain
        self.register_buffer("means", torch.zeros(inputs * grids))

    def summed_gaussians(self, x: Tensor) -> Tensor:
        """Sum each Gaussian over the rows of x (n, inputs). The tails are cut, since `exp` is slow to underflow."""
        distances = ((x - centre).div_(self.rbf.denominator) for centre in self.rbf.grid)
        sums = [each.square_().clamp_(max=60).neg_().exp_().sum(0) for each in distances]
        return torch.stack(sums, 1).flatten()

    def forward(self, x: Tensor, use_layernorm: bool = False, gates: Tensor | None = None) -> Tensor:
        weight, grids = self.spline_linear.weight, len(self.rbf.grid)
        gain = self.gain if gates is None else (gates * self.gain)[:, None].expand(-1, grids).flatten().to(weight.dtype)
        weight = weight * gain
        return _run(self, x, weight, None, None) - weight @ self.means.to(weight.dtype)


class LevelWeights(nn.Module):
    """Embeddings of the levels of every category, which are looked up, summed and mapped to the outputs.

    The embeddings are narrower where there are very many levels. Row 0 is for those that have none. A few columns of
    many levels would identify a row, and let its label be memorised, so training drops some of their lookups.
    """

    kept: Tensor

    def __init__(self, rows: int, levels: list[int], outputs: int, share: float) -> None:
        super().__init__()
        width = min(max(_MOST_LEVEL_WEIGHTS // rows, 2), _LEVEL_WIDTH)
        self.gain = share * _LEVEL_GAIN
        self.table = nn.Parameter(torch.randn(rows, width) * _FIRST_WEIGHTS)
        self.mixing = nn.Parameter(torch.randn(outputs, width) / (_LEVEL_GAIN * math.sqrt(width)))
        kept = [1 - _LOOKUPS_DROPPED * (count > _MEMORABLE_LEVELS) for count in levels]
        self.register_buffer("kept", torch.tensor(kept), persistent=False)

    def forward(self, rows: Tensor, gains: Tensor, shares: Tensor) -> Tensor:
        """Map `rows` (n, categories) of the table to (n, outputs). Its rows' `shares` of training centre the sum."""
        table = self.table * (gains * self.gain).to(self.table.dtype)[:, None]
        found = table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if self.training:
            found = found * ((torch.rand(rows.shape, device=rows.device) < self.kept) / self.kept)[:, :, None]
        return nn.functional.linear(found.sum(1).to(table.dtype) - shares.to(table.dtype) @ table, self.mixing)


class HiddenLayer(FastKANLayer):
    """A FastKAN layer with gains, from (..., inputs) to (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, gains: Gains, grids: int, backend: str, *, last: bool) -> None:
        spread = (_LAST_WEIGHTS if last else 1.0) / math.sqrt(inputs) / gains.hidden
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
        self.gains = gains

    def forward(self, x: Tensor, use_layernorm: bool = False) -> Tensor:
        base, gains = self.base_linear, self.gains
        return _run(self, x, self.spline_linear.weight * gains.hidden_curve, base.weight * gains.hidden, base.bias)


class Dropout(nn.Dropout):
    """Dropout from 16 random bits a unit. On a CPU, torch's draws a whole number each, which took a fifth of a step."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        kept = bits[: input.numel()].view(input.shape) >= dropped - 2**15
        return input * kept.view(torch.uint8).to(input.dtype).mul_(2**16 / (2**16 - dropped))


def _run(layer: FastKANLayer, x: Tensor, spline: Tensor, base: Tensor | None, bias: Tensor | None) -> Tensor:
    arguments = x, x, layer.rbf.grid, layer.rbf.denominator, spline, base, bias
    y = backends.run_kernel(layer.backend, *arguments)
    return plain.layer(*arguments) if y is None else y
