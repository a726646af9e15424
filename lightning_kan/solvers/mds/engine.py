"""De Leeuw's (1977) SMACOF, accelerated by L-BFGS (Liu and Nocedal, 1989) with the SMACOF step as its preconditioner.

The rows of the pairs are split, and the embedding is on every rank. A step that fails to lower the stress is replaced
by a plain SMACOF step, which cannot raise it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_kan._core.partition import even_part, shifted
from lightning_kan.data import MatrixDataModule
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers import signatures
from lightning_kan.solvers.engine import Engine, Job, Options, Progress, Size, State, number, pack_json, relative_fall
from lightning_kan.solvers.mds import inputs, stress
from lightning_kan.solvers.mds.initialisation import by_shortest_paths, classical

_MEMORY, _TRIES = 8, 3


class MDSEngine(Engine):
    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        n, pairs = size.rows, -(-size.rows // ranks) * size.rows * size.itemsize
        held = {
            "the dissimilarities": pairs * options["precomputed"],
            "the weights": 2 * pairs * size.weighted,
            "the points": n * size.columns * (16 + size.itemsize) * (not options["precomputed"]),
            "the embedding and its history": n * 8 * (options["dim"] * (4 * _MEMORY + 24) + 24 * (options["dim"] + 4)),
        }
        return Needs(held, 6 * 8 * n, max(1, (1 << 18 if size.on_host else 1 << 25) // n))

    def __init__(self, data: MatrixDataModule, job: Job) -> None:
        self._job, self._communicator = job, job.communicator
        communicator, from_points = job.communicator, not job.options["precomputed"]
        with communicator.together():
            source = data.open_matrix()
            if not from_points:
                inputs.check_square(source)
            self.rows = n = source.shape[0]
            weighing = data.open_weights((n, n), source)
        source = source.dealt(communicator, None if from_points else 0)  # Every rank needs every point.
        weighing = weighing and weighing.dealt(communicator, 0)
        dtype = job.float_type(data.dtype, source.float_type)
        job.make_plan(Size(*source.shape, itemsize=dtype.itemsize, weighted=weighing is not None, on_host=job.kernels))
        self._part = even_part(n, communicator.size, communicator.rank)
        self._fixed = {"row_names": pack_json(source.row_names()), "column_names": pack_json(source.column_names())}
        given, weights = inputs.read_pairs(source, weighing, dtype, communicator, points=from_points)
        self._weights, self._from_points = None if weights is None else weights.local, from_points
        if given is None:
            with communicator.together():
                points, centre, self._unit = inputs.read_points(source, dtype)
            self._given = points.to(communicator.device)
            self._fixed |= {"points": points.T, "centre": centre, "unit": number(self._unit)}
            self._scale = n * float(points.double().square().sum())
        else:
            self._given, self._unit = given.local, 1.0
            own = job.blocks.map(len(given.local), lambda part: float(given.local[part].double().square().sum()))
            self._scale = communicator.reduce_numbers([sum(own) / 2])[0]
        # Twice a row's weight bounds the curvature. With equal weights n is exact, and the step is Guttman's transform.
        self._curvature: Tensor | float = float(n) if weights is None else 2 * inputs.row_weights(weights, source)
        self._known: float = n * (n - 1)
        typical_weight = 1.0
        if weights is not None:
            self._known = communicator.reduce_numbers([int(weights.local.count_nonzero())])[0]
            typical_weight = float(weights.mean()) or 1.0
        self._rounding = typical_weight * self._scale * (1e-14 if dtype == torch.float32 else 1e-22)
        first = self._part.start
        marks = [0.0 if each is None else signatures.of_rows(each.local, first) for each in (given, weights)]
        mass = 0.0 if weights is None else float(weights.sum())
        self.signature = [*source.shape, math.sqrt(self._scale) * self._unit, mass, *communicator.reduce_numbers(marks)]
        self.signature.append(signatures.of_rows(self._given.T.abs()) if from_points else 0.0)

    def start(self, state: State | None) -> None:
        device = self._communicator.device
        if state is None:
            self._x = self._first_embedding()
            self._history: list[tuple[Tensor, Tensor]] = []
        else:
            self._x = state["embedding"].to(device) / self._unit
            self._history = [(moved, turned) for moved, turned in state["history"].to(device)]
        self._stress, self._gradient = self._evaluate(self._x)

    def step(self) -> Progress:
        before = self._stress
        direction, length = self._communicator.broadcast(self._direction().contiguous()), 1.0
        slope = self._communicator.agree(2 * float((direction * self._gradient).sum()))
        for _ in range(_TRIES if self._history and slope < 0 else 0):
            after, gradient = self._evaluate(x := self._x + length * direction)
            if after <= before + 1e-4 * length * slope:
                break
            length *= max(0.1, -slope * length / (2 * (after - before - slope * length)))
        else:
            self._history = []
            after, gradient = self._evaluate(x := self._x + self._direction())
        if after < before:
            moved, turned = x - self._x, gradient - self._gradient
            if self._communicator.agree(float((moved * turned).sum())) > 0:
                self._history = [*self._history, (moved, turned)][-_MEMORY:]
            self._x, self._stress, self._gradient = x, after, gradient
        return Progress(self._stress * self._unit**2, relative_fall(before, self._stress, self._rounding))

    def state(self) -> State:
        pairs = [*map(torch.stack, self._history)]
        history = torch.stack(pairs) if pairs else self._x.new_empty(0, 2, *self._x.shape)
        return self._fixed | {"embedding": (self._x * self._unit).cpu(), "history": history.cpu()}

    def _first_embedding(self) -> Tensor:
        """Return classical scaling's embedding, or where pairs are unknown, the better of that and Isomap's."""
        communicator, n, dim = self._communicator, self.rows, self._job.options["dim"]
        starts = [classical(self._inner_products(), n, dim, self._job.seed, communicator.device)]
        if self._weights is not None and not self._from_points and self._known < n * (n - 1):
            found = by_shortest_paths(self._given, self._weights, dim, self._job)
            starts += [] if found is None else [found]
        starts = [*map(communicator.broadcast, starts)]
        return min(starts, key=lambda x: self._evaluate(x)[0]) if len(starts) > 1 else starts[0]

    def _direction(self) -> Tensor:
        direction, shares = -self._gradient, []
        for moved, turned in reversed(self._history):
            shares.append((moved * direction).sum() / (moved * turned).sum())
            direction = direction - shares[-1] * turned
        direction = (direction / self._curvature).nan_to_num(0)
        if self._history:
            moved, turned = self._history[-1]
            direction *= (moved * turned).sum() / (turned * turned / self._curvature).sum()
        for (moved, turned), share in zip(self._history, reversed(shares), strict=True):
            direction += (share - (turned * direction).sum() / (moved * turned).sum()) * moved
        return direction

    def _evaluate(self, x: Tensor) -> tuple[float, Tensor]:
        """Return the stress, and half its gradient."""
        sums = x.new_zeros(x.numel() + 1)
        gradient = sums[1:].view_as(x)
        if self._job.kernels:
            from lightning_kan.solvers.mds import kernels

            sums[0], gradient[:] = kernels.stress(x, self._part, self._given, self._weights, points=self._from_points)
        else:

            def work(part: slice) -> Tensor:
                own, weights = shifted(part, self._part.start), None if self._weights is None else self._weights[part]
                if self._from_points:
                    wanted = stress.distances(self._given.T[own], self._given.T)
                else:
                    wanted = self._given[part].to(torch.float64, copy=True)
                wanted.diagonal(own.start).zero_()
                stresses, gradient[own] = stress.of_rows(x[own], x, wanted, weights)
                return stresses.sum() / 2

            sums[0] = sum(self._job.blocks.map(self._part.stop - self._part.start, work))
        self._communicator.all_reduce(sums)
        return float(sums[0]), gradient

    def _inner_products(self) -> Callable[[Tensor], Tensor]:
        given, weights, n = self._given, self._weights, self.rows
        if self._from_points:
            points = given.double()
            return lambda vectors: points.T @ (points @ vectors)
        typical = 2 * self._scale / max(self._known, 1)

        def times(vectors: Tensor) -> Tensor:
            vectors, out = vectors - vectors.mean(0), vectors.new_empty(len(given), vectors.shape[1])

            def work(part: slice) -> None:
                squares = given[part].double().square()
                if weights is not None:  # An unknown pair is taken as a typical one.
                    squares.masked_fill_(weights[part] == 0, typical).diagonal(self._part.start + part.start).zero_()
                out[part] = squares @ vectors

            self._job.blocks.run(len(given), work)
            whole = self._communicator.all_gather(out)
            return (whole.sum(0) / n - whole) / 2

        return times
