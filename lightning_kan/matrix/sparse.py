"""Operations on local CSR matrices that torch lacks. Each also takes a dense matrix where that makes sense."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import steps

BLOCK_VALUES = 1 << 22


def is_sparse(matrix: Tensor) -> bool:
    return matrix.layout != torch.strided


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Build a CSR matrix, with 32-bit indices where those are enough."""
    _silence_the_beta_notice()
    index = torch.int32 if max(*shape, len(values)) < 2**31 else torch.int64
    return torch.sparse_csr_tensor(starts.to(index), columns.to(index), values, tuple(shape), check_invariants=False)


def as_matrix(given: Any) -> Tensor:
    """Turn an array, a tensor or a SciPy sparse matrix into a dense or CSR tensor."""
    if hasattr(given, "tocsr"):
        rows = given.tocsr()
        if not rows.has_canonical_format:
            (rows := rows.copy()).sum_duplicates()
        starts, columns, values = map(as_matrix, (rows.indptr, rows.indices, rows.data))
        return csr(starts, columns, values, rows.shape)
    if not isinstance(given, Tensor):
        return torch.from_numpy(np.require(given, requirements=["C", "W", "E"]))
    if not is_sparse(given):
        return given.detach()
    _silence_the_beta_notice()
    rows = given.detach().to_sparse_csr()
    return csr(rows.crow_indices(), rows.col_indices(), rows.values(), rows.shape)


def from_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Build a CSR matrix from entries in any order. Those at one place are summed."""
    places = torch.stack([rows.long(), columns.long()])
    return as_matrix(torch.sparse_coo_tensor(places, values, tuple(shape), check_invariants=False).coalesce())


def entries(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row, the column and the value of each stored entry, in row order."""
    rows = torch.repeat_interleave(matrix.crow_indices().diff().long(), output_size=len(matrix.values()))
    return rows, matrix.col_indices().long(), matrix.values()


def stored(matrix: Tensor) -> Tensor:
    """Return the values that take memory: all of a dense matrix's."""
    return matrix.values() if is_sparse(matrix) else matrix


def with_values(matrix: Tensor, values: Tensor) -> Tensor:
    """Return the matrix with other values in place of those that `stored` gives."""
    return csr(matrix.crow_indices(), matrix.col_indices(), values, matrix.shape) if is_sparse(matrix) else values


def take_rows(matrix: Tensor, part: slice) -> Tensor:
    """Return a view of a run of rows."""
    if not is_sparse(matrix):
        return matrix[part]
    start, stop, _ = part.indices(matrix.shape[0])
    if (start, stop) == (0, matrix.shape[0]):
        return matrix
    starts = matrix.crow_indices()[start : stop + 1]
    held = slice(int(starts[0]), int(starts[-1]))
    return csr(starts - starts[0], matrix.col_indices()[held], matrix.values()[held], (stop - start, matrix.shape[1]))


def dense(matrix: Tensor) -> Tensor:
    if not is_sparse(matrix):
        return matrix
    rows, columns, values = entries(matrix)
    return values.new_zeros(matrix.shape).index_put_((rows, columns), values)


def transposed(matrix: Tensor) -> Tensor:
    """Return the transpose: a view of a dense matrix, and a new CSR matrix for a sparse one."""
    if not is_sparse(matrix):
        return matrix.T
    rows, columns, values = entries(matrix)
    order = columns.argsort(stable=True)
    starts = torch.nn.functional.pad(columns.bincount(minlength=matrix.shape[1]).cumsum(0), (1, 0))
    return csr(starts, rows[order], values[order], matrix.shape[::-1])


def times(matrix: Tensor, factor: Tensor) -> Tensor:
    """Return `matrix @ factor` for a dense factor (columns, k)."""
    if is_sparse(matrix) and 0 in (len(matrix.values()), factor.shape[1]):
        return factor.new_zeros(matrix.shape[0], factor.shape[1])
    return matrix @ (factor.contiguous() if is_sparse(matrix) else factor)


def transposed_times(matrix: Tensor, factor: Tensor) -> Tensor:
    """Return `matrix.T @ factor` for a dense factor (rows, k). A sparse matrix is not transposed for it."""
    if not is_sparse(matrix):
        return (factor.T @ matrix).T
    if not matrix.is_cpu:
        return scattered_product(matrix, factor)
    from scipy.sparse import csr_array

    arrays = tuple(part.numpy() for part in (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
    return torch.from_numpy(csr_array(arrays, shape=tuple(matrix.shape)).T @ factor.contiguous().numpy())


def scattered_product(matrix: Tensor, factor: Tensor) -> Tensor:
    """As `transposed_times`, a few megabytes at a time. On a GPU, torch's own would convert the whole matrix."""
    starts, columns, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    out = factor.new_zeros(matrix.shape[1], factor.shape[1])
    for part in steps(len(values), 1 + BLOCK_VALUES // max(factor.shape[1], 1)):
        places = torch.arange(part.start, part.stop, dtype=starts.dtype, device=starts.device)
        rows = torch.searchsorted(starts[1:], places, right=True)
        out.index_add_(0, columns[part], factor[rows].mul_(values[part, None]))
    return out


@functools.cache
def _silence_the_beta_notice() -> None:
    """Use up the warning that torch gives once in a process, for the first CSR tensor."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
