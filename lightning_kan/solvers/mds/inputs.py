"""Reading and checking what MDS is given: points, dissimilarities and weights."""

import math

import torch
from torch import Tensor

from lightning_kan._core import rng
from lightning_kan._core.partition import even_part, steps
from lightning_kan.data import DataError
from lightning_kan.data.matrices import MatrixSource
from lightning_kan.data.matrices.source import in_another_order
from lightning_kan.matrix import Communicator, DistMatrix, sparse
from lightning_kan.solvers import checks

_ASYMMETRY = 1e-5


def read_points(source: MatrixSource, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """Return all points, centred and in a unit of their own size, as (coordinates, n); their centre; and that unit."""
    points = sparse.dense(sparse.as_matrix(source.read(slice(0, source.shape[0]), 0, torch.float64)))
    checks.refuse_entries(points, 0, source, "MDS needs every coordinate of every point", signed=True)
    centre = points[0] + (points - points[0]).mean(0)
    points = points - centre
    greatest = float(points.abs().max())
    unit = 2.0 ** round(math.log2(greatest)) if greatest else 1.0  # Dividing by a power of 2 changes no digit.
    return points.div_(unit).T.to(dtype).contiguous(), centre, unit


def read_pairs(
    source: MatrixSource, weighing: MatrixSource | None, dtype: torch.dtype, communicator: Communicator, *, points: bool
) -> tuple[DistMatrix | None, DistMatrix | None]:
    """Return the dissimilarities unless `points`, and the weights if any pair has one. A missing pair has weight 0."""
    part, values, weights = even_part(source.shape[0], communicator.size, communicator.rank), None, None

    def read(matrix: MatrixSource) -> Tensor:
        return sparse.dense(sparse.as_matrix(matrix.read(part, 0, dtype))).to(communicator.device)

    with communicator.together():
        if weighing is not None:
            weights = read(weighing)
            if weights.diagonal(part.start).any():  # Inverse distances are infinite there.
                weights = weights.clone()
                weights.diagonal(part.start).zero_()
            checks.refuse_weights(weights, part.start, weighing)
        if not points:
            values = read(source) if weights is None else read(source).masked_fill(weights == 0, 0)
            if not checks.extremes(values)[0] >= 0:
                values = values.masked_fill((values < 0) & (values >= -_rounding(values, source)), 0)
            advice = "a dissimilarity must be finite, and 0 or more; leave an unknown one empty"
            has_gaps = checks.refuse_entries(values, part.start, source, advice, gaps=True)
    if values is not None and communicator.reduce_numbers([has_gaps])[0]:
        weights = (~values.isnan()).to(dtype) if weights is None else weights.masked_fill(values.isnan(), 0)
        weights.diagonal(part.start).zero_()
        values = values.nan_to_num(0)
    given, weighed = (None if rows is None else DistMatrix(rows, "rows", communicator) for rows in (values, weights))
    if given is not None:
        _check_symmetry(given, source)
    if weighed is not None:
        _check_symmetry(weighed, weighing or source)
    if given is not None:
        _check_diagonal(given, source)
    return given, weighed


def _rounding(rows: Tensor, source: MatrixSource) -> Tensor:
    """Return for each row (n, 1) how far below 0 a difference such as `1 - cosine` may have been rounded."""
    return 16 * torch.finfo(source.float_type).eps * rows.nan_to_num(0, 0, 0).amax(1, keepdim=True).clamp(min=1)


def row_weights(weights: DistMatrix, source: MatrixSource) -> Tensor:
    """Return each point's total weight, as float64 (n, 1). Raises DataError for a point that has none."""
    totals = weights.sum(1).double()[:, None]
    if len(totals) > 1 and (alone := totals <= 0).any():
        row = int(alone.byte().argmax())
        raise DataError(
            f"row {row} of {source.origin}, counted from 0, has no pair with a value and a weight; remove it"
        )
    return totals


def check_square(source: MatrixSource) -> None:
    if source.shape[0] != source.shape[1]:
        raise DataError(
            f"{source.origin} is shaped {source.shape}; give a square matrix, or leave precomputed out for points"
        )
    if source.entries is not None:
        raise DataError(
            f"{source.origin} is sparse, so a gap could be 0 or unknown; give a dense matrix, with NaN for unknown"
        )
    if in_another_order(source.row_names(), source.column_names()):
        raise DataError(
            f"the rows and columns of {source.origin} have the same names in different orders; sort them alike"
        )


def _check_diagonal(given: DistMatrix, source: MatrixSource) -> None:
    diagonal = given.diagonal()
    if (wrong := diagonal > 1e-3 * given.amax()).any():
        row = int(wrong.byte().argmax())
        raise DataError(
            f"there is {float(diagonal[row]):g} in {source.place(row, row)}, but a point's dissimilarity to itself "
            "is 0; turn similarities into dissimilarities first"
        )


def _check_symmetry(matrix: DistMatrix, source: MatrixSource) -> None:
    """Refuse an asymmetric matrix. Comparing its left and right products with a random vector sends no transpose."""
    communicator, n, rows = matrix.communicator, matrix.shape[0], matrix.local
    probe = rng.draw(0, range(n), range(1), normal=True)[:, 0].to(matrix.device)
    gaps = torch.zeros_like(probe)
    for part in steps(len(rows), max(1, (1 << 18) // n)):
        block, own = rows[part].double(), slice(matrix.part.start + part.start, matrix.part.start + part.stop)
        gaps -= probe[own] @ block
        gaps[own] += block @ probe
    row = int(communicator.all_reduce(gaps).abs().argmax())
    both = gaps.new_zeros(2, n)
    both[1, matrix.part] = rows[:, row]
    if matrix.part.start <= row < matrix.part.stop:
        both[0] = rows[row - matrix.part.start]
    across, down = communicator.all_reduce(both)
    column = int((across - down).abs().argmax())
    if abs(across[column] - down[column]) > _ASYMMETRY * both.max():
        raise DataError(
            f"{source.place(row, column)}, differs from row {column}, column {row}; MDS needs a symmetric matrix, "
            "so fill in both triangles alike"
        )
