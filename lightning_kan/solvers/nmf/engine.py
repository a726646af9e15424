"""NMF with the rows of X and of W split, and H on every rank. The extrapolation is Ang and Gillis's (2019)."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_kan.data import MatrixDataModule
from lightning_kan.data.matrices.shared import SharedSource
from lightning_kan.matrix import DistMatrix, sparse
from lightning_kan.matrix.parts import Part
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers import checks, signatures
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State, number, pack_json, relative_fall
from lightning_kan.solvers.nmf import entries, updates
from lightning_kan.solvers.nmf.initialisation import MeanImputed, first_factors

_BLOCK_BYTES = 8 << 20
_FIRST_MOMENTUM, _GROWTH, _CEILING_GROWTH, _CUT = 0.5, 1.1, 1.02, 1.5


class _Iterate(NamedTuple):
    """The factors. `left` is W's transpose and `right` is H; `left_behind` lacks momentum, and `right_ahead` has it."""

    left: Tensor
    right: Tensor
    left_behind: Tensor
    right_ahead: Tensor
    objective: float


def penalised(gram: Tensor, cross: Tensor, ridge: float, l1: float) -> tuple[Tensor, Tensor]:
    if ridge:
        gram = gram + ridge * torch.eye(len(cross), dtype=gram.dtype, device=gram.device)
    return gram, cross - l1 / 2 if l1 else cross


class NMFEngine(Engine):
    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        rank, own = options["rank"], -(-size.rows // ranks)
        held = {
            "the matrix": size.share(ranks),
            "its weights": 2 * size.share(ranks) * size.weighted,
            # The start works in float64, on both signs of each singular vector.
            "the factors": (own + size.columns) * (rank + 4) * 72,
            "the Gram matrices": size.columns * rank**2 * 24 * size.weighted,
        }
        stored = max(1, size.share(1) // size.rows)
        equations = rank * size.itemsize * (6 + 3 * rank * size.weighted)
        row = stored * (8 // size.itemsize) * (1 + 2 * size.weighted) + equations
        return Needs(held, row, min(own, max(256, _BLOCK_BYTES // stored) if size.on_host else (1 << 30) // row + 1))

    def __init__(self, data: MatrixDataModule, job: Job) -> None:
        self._job, self._communicator, options = job, job.communicator, job.options
        communicator = job.communicator
        with communicator.together():
            source = data.open_matrix()
            weighing = data.open_weights(source.shape, source)
        source, weighing = source.dealt(communicator, 0), weighing and weighing.dealt(communicator, 0)
        dtype = job.float_type(data.dtype, source.float_type)
        part = (weighing if isinstance(weighing, SharedSource) else source).row_shares(communicator.size)[
            communicator.rank
        ]
        stored = source.entries if weighing is None or weighing.entries is not None else None
        size = Size(*source.shape, stored, dtype.itemsize, weighted=weighing is not None, on_host=job.kernels)
        job.make_plan(size)
        with communicator.together():
            own = entries.read(source, weighing, part, dtype, communicator.device)
        own_greatest = checks.extremes(own.weighted)[1]
        weighted, greatest = communicator.reduce_numbers([own.weights is not None, own_greatest], "max")
        if weighted and not size.weighted:  # Missing entries show only now.
            job.make_plan(replace(size, weighted=True), held=size.share(communicator.size))
            own = own.with_weights()
        # Squares of squares must stay in range. A power of 4 changes no digit of X, W or H.
        self._unit = 2.0 ** round(math.log2(greatest) / 2) if greatest and not 1e-5 < greatest < 1e5 else 1.0
        if self._unit != 1:
            scaled = sparse.stored(own.weighted) / self._unit / self._unit
            own = own._replace(weighted=sparse.with_values(own.weighted, scaled))
        self._entries, self._matrix = own, DistMatrix(own.weighted, "rows", communicator)
        self._own_rows = part.stop - part.start
        self._penalties = options["regularization"] / self._unit**2, options["l1"] / self._unit**3
        own_norm = sum(job.blocks.map(self._own_rows, lambda block: own.take(block).squared_norm()))
        self._norm = communicator.reduce_numbers([own_norm])[0]
        self._names = pack_json(source.column_names())
        self._update = updates.METHODS[options["method"]]
        if job.kernels and self._update is updates.hals:
            from lightning_kan.solvers.nmf import kernels

            self._update = kernels.hals
        # Sweeps are repeated while they cost little beside the product that precedes them (Gillis and Glineur, 2012).
        count, most = stored or math.prod(source.shape), 10 if self._update is not updates.hals and not weighted else 2
        self._sweeps = [min(most, 2 + count // (lines * options["rank"] * 16)) for lines in source.shape]
        self.rows, self.signature = source.shape[0], [*source.shape, math.sqrt(self._norm) * self._unit**2]
        self.signature += communicator.reduce_numbers([signatures.of_rows(own.weighted, part.start)])

    def start(self, state: State | None) -> None:
        matrix, extrapolates = self._matrix, self._job.options["method"] == "hals"
        if state is None:
            filled = MeanImputed(matrix, self._entries.weights, self._job.blocks)
            left, right = first_factors(filled, self._job.options["rank"], self._job.seed)
            self._iterate = _Iterate(left, right, left, right, math.inf)
            self._momentum, self._ceiling, self._precise = _FIRST_MOMENTUM * extrapolates, 1.0, False
            return
        tensors = state["W"][matrix.part].T, state["H"], state["W_behind"][matrix.part].T, state["H_ahead"]
        scaled = ((each / self._unit).to(matrix.device, matrix.dtype).contiguous() for each in tensors)
        left, right, behind, ahead = scaled
        self._iterate = _Iterate(left, right, behind, ahead, float(state["scaled_objective"]))
        self._momentum, self._ceiling = float(state["momentum"]), float(state["momentum_ceiling"])
        self._precise = bool(state["is_precise"])

    def step(self) -> Progress:
        before = self._iterate
        after = self._advance(before, self._momentum)
        if after.objective <= before.objective:
            self._momentum = min(self._ceiling, self._momentum * _GROWTH)
            self._ceiling = min(1.0, self._ceiling * _CEILING_GROWTH)
        elif self._momentum:
            self._momentum, self._ceiling = self._momentum / _CUT, self._momentum
            after = self._advance(before._replace(right_ahead=before.right), 0.0)
        # In float32 the objective is a small difference of large sums. Once a step's gain nears their rounding, H's
        # equations are formed in float64.
        rounding = 3e-7 * self._norm / math.sqrt(before.right.numel())
        is_single = self._matrix.dtype == torch.float32
        if is_single and not self._precise and before.objective - after.objective < 10 * rounding:
            self._precise, after = True, after._replace(objective=self._objective_of(after))
            self._iterate = after
            return Progress(min(before.objective, after.objective) * self._unit**4, math.inf)
        self._iterate = after = after if after.objective <= before.objective else before
        floor = self._norm * (1e-13 if is_single else 1e-15)
        return Progress(after.objective * self._unit**4, relative_fall(before.objective, after.objective, floor))

    def final_objective(self) -> float:
        return self._objective_of(self._iterate) * self._unit**4

    def state(self) -> State:
        now, unit = self._iterate, self._unit
        return {
            "W": Part([(now.left.T * unit).contiguous()]).collected(self._communicator),
            "H": (now.right * unit).cpu(),
            "W_behind": Part([(now.left_behind.T * unit).contiguous()]).collected(self._communicator),
            "H_ahead": (now.right_ahead * unit).cpu(),
            "scaled_objective": number(now.objective),
            "momentum": number(self._momentum),
            "momentum_ceiling": number(self._ceiling),
            "is_precise": number(self._precise),
            "column_names": self._names,
        }

    def _advance(self, now: _Iterate, momentum: float) -> _Iterate:
        """Update W and then H. Each block of X serves for both while it is in cache."""
        left, behind, dtype = torch.empty_like(now.left), torch.empty_like(now.left), now.left.dtype

        def work(part: slice) -> tuple[Tensor, Tensor]:
            block = self._entries.take(part)
            equations = penalised(*block.equations_of_rows(now.right_ahead), *self._penalties)
            behind[:, part] = updated = self._update(now.left[:, part], *equations, self._sweeps[0])
            left[:, part] = updated = torch.lerp(updated, now.left_behind[:, part], -momentum).clamp_(min=0)
            return (block.precise_equations_of_columns if self._precise else block.equations_of_columns)(updated)

        gram, cross, penalty = self._equations_of_columns(work, left)
        right = self._update(now.right_ahead, gram.to(dtype), cross.to(dtype), self._sweeps[1])
        ahead = torch.lerp(right, now.right, -momentum).clamp_(min=0)
        return _Iterate(left, right, behind, ahead, self._objective(right, gram, cross, penalty))

    def _objective_of(self, now: _Iterate) -> float:
        def work(part: slice) -> tuple[Tensor, Tensor]:
            return self._entries.take(part).precise_equations_of_columns(now.left[:, part])

        return self._objective(now.right, *self._equations_of_columns(work, now.left))

    def _objective(self, right: Tensor, gram: Tensor, cross: Tensor, penalty: float) -> float:
        return self._communicator.agree(max(0.0, self._norm + updates.quadratic(right.double(), gram, cross) + penalty))

    def _equations_of_columns(
        self, work: Callable[[slice], tuple[Tensor, Tensor]], left: Tensor
    ) -> tuple[Tensor, Tensor, float]:
        """Sum the blocks' terms over all ranks, in one message. Return H's penalised equations, and W's penalty."""
        rank, columns, (ridge, l1) = len(left), self._matrix.shape[1], self._penalties
        shape = (rank, rank) if self._entries.weights is None else (columns, rank, rank)
        sums = left.new_zeros(math.prod(shape) + rank * columns + 1, dtype=torch.float64)
        gram, cross = sums[: math.prod(shape)].view(shape), sums[math.prod(shape) : -1].view(rank, columns)
        for block_gram, block_cross in self._job.blocks.map(self._own_rows, work):
            gram += block_gram
            cross += block_cross
        if ridge or l1:
            sums[-1] = (left * (ridge * left + l1)).sum(dtype=torch.float64)
        self._communicator.all_reduce(sums)
        return *penalised(gram, cross, ridge, l1), float(sums[-1])
