"""Sums, extremes, variances and running sums of a split matrix. Axis 0 is the split one, and None is both."""

import math
from typing import Literal

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import BLOCK_VALUES, RowPartitioned


def count(matrix: RowPartitioned, axis: int | None) -> int:
    return math.prod(matrix.shape) if axis is None else matrix.shape[axis]


def total(matrix: RowPartitioned, axis: int | None) -> Tensor:
    """Sum in float64, so that how the rows are divided hardly shows in the result."""
    return _combined(matrix, _local_sums(matrix.rows, axis), axis, "sum")


def squared_deviations(matrix: RowPartitioned, axis: int | None) -> Tensor:
    """Return the float64 sums of squares about the means."""
    rows, size = matrix.rows, count(matrix, axis)
    means = total(matrix, axis) / size
    own = means[matrix.part] if axis == 1 else means
    if not sparse.is_sparse(rows):
        return _combined(matrix, _local_sums(rows, axis, own), axis, "sum")
    down, across, values = sparse.entries(rows)
    at_entries = own if axis is None else own[down if axis else across]
    # Each zero adds the square of its mean. Counting them apart avoids a cancellation.
    zeros = size - total(matrix.with_rows(sparse.with_values(rows, torch.ones_like(values))), axis)
    return total(matrix.with_rows(sparse.with_values(rows, (values - at_entries) ** 2)), axis) + zeros * means**2


def extreme(matrix: RowPartitioned, axis: int | None, which: Literal["max", "min"]) -> Tensor:
    if count(matrix, axis) == 0:
        raise ValueError(f"a matrix shaped {matrix.shape} has no {which}imum there")
    rows, along, worst = matrix.rows, axis or 0, -math.inf if which == "max" else math.inf
    found = sparse.stored(rows).new_full((rows.shape[1 - along],), worst)
    if sparse.is_sparse(rows):
        down, across, values = sparse.entries(rows)
        places = down if along else across
        found[places.bincount(minlength=len(found)) < rows.shape[along]] = 0
        found.scatter_reduce_(0, places, values, f"a{which}")
    elif rows.shape[along]:
        found = getattr(rows, f"a{which}")(along)
    if axis == 1:
        return _combined(matrix, found, axis, which)
    # The backends' own maximum and minimum may drop a NaN.
    has_nan = _combined(matrix, found.isnan().to(found.dtype), 0, "max") > 0
    found = _combined(matrix, found, 0, which).masked_fill(has_nan, math.nan)
    return getattr(found, f"a{which}")() if axis is None else found


def running_sums(matrix: RowPartitioned, axis: int) -> RowPartitioned:
    sums, communicator = sparse.dense(matrix.rows).cumsum(axis), matrix.communicator
    if axis == 0:
        totals = communicator.all_gather(_local_sums(matrix.rows, 0)[None], [1] * communicator.size)
        sums += totals[: communicator.rank].sum(0)
    return matrix.with_rows(sums)


def diagonal(matrix: RowPartitioned, offset: int) -> Tensor:
    rows, shift = matrix.rows, matrix.part.start + offset
    if not sparse.is_sparse(rows):
        return matrix.communicator.all_gather(rows.diagonal(shift).clone())
    down, across, values = sparse.entries(rows)
    first, on_it = max(0, -shift), across == down + shift
    own = values.new_zeros(max(0, min(rows.shape[0], rows.shape[1] - shift) - first))
    own[down[on_it] - first] = values[on_it]
    return matrix.communicator.all_gather(own)


def _local_sums(rows: Tensor, axis: int | None, centres: Tensor | None = None) -> Tensor:
    """Sum this rank's values in float64, or with `centres`, a dense matrix's squared deviations from them."""
    sums = torch.zeros(rows.shape[1 - (axis or 0)], dtype=torch.float64, device=rows.device)
    if sparse.is_sparse(rows):
        down, across, values = sparse.entries(rows)
        sums.index_add_(0, down if axis else across, values.double())
    else:
        for part in steps(len(rows), max(1, BLOCK_VALUES // 16 // max(rows.shape[1], 1))):
            block = rows[part].double()
            if centres is not None:
                block = (block - (centres[part, None] if axis else centres)).square_()
            (sums[part] if axis else sums).add_(block.sum(axis or 0))
    return sums.sum() if axis is None else sums


def _combined(matrix: RowPartitioned, own: Tensor, axis: int | None, how: Literal["sum", "max", "min"]) -> Tensor:
    communicator = matrix.communicator
    return communicator.all_gather(own, matrix.counts) if axis == 1 else communicator.all_reduce(own, how)
