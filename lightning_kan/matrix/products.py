"""Products and distances of split matrices. Where both are split the wrong way, one is broadcast block by block."""

import torch
from torch import Tensor

from lightning_kan._core.partition import even_counts, parts, steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import BLOCK_VALUES, RowPartitioned, Split, View, axis_of


def multiply(left: View, right: View | Tensor, split: Split | None) -> View | Tensor:
    """Return the product that `DistMatrix.matmul` describes."""
    if len(right.shape) not in (1, 2) or right.shape[0] != left.shape[1]:
        raise ValueError(f"cannot multiply a matrix shaped {left.shape} by one shaped {tuple(right.shape)}")
    ours, dtype = left.stored, (right.stored.rows if isinstance(right, View) else right).dtype
    if dtype != ours.rows.dtype:
        raise ValueError(f"cannot multiply {ours.rows.dtype} by {dtype}: convert one with to()")
    if isinstance(right, Tensor) and right.ndim == 1:
        column = multiply(left, right[:, None], None)
        return (column.gathered() if isinstance(column, View) else column)[:, 0]
    by_columns = isinstance(right, View) and right.split == "columns"
    if left.split == "columns" and not by_columns:
        return _summed_product(left, right, split)
    if isinstance(right, Tensor):
        rows = ours.rows
        own = summed(sparse.transposed(rows), right) if sparse.is_sparse(right) else sparse.times(rows, right)
        product = left.with_rows(own)
    elif left.split == "rows":
        product = View((outer if by_columns else rows_by_rows)(ours, right.stored), "rows")
    else:
        product = View(rows_by_rows(right.stored, ours), "columns")
    return product if split is None else product.split_by(split)


def _summed_product(left: View, right: View | Tensor, split: Split | None) -> View | Tensor:
    """Return a product whose inner dimension is the split one, which makes it a sum over the ranks."""
    ours = left.stored
    theirs = right.stored if isinstance(right, View) else ours.with_rows(sparse.take_rows(right, ours.part))
    if split is None:
        return ours.communicator.all_reduce(summed(ours.rows, theirs.repartitioned(ours.counts).rows).contiguous())
    first, second = (theirs, ours) if axis_of(split) else (ours, theirs)
    return View(inner_split(first, second, even_counts(first.shape[1], ours.communicator.size)), split)


def summed(left: Tensor, right: Tensor) -> Tensor:
    """Return the dense `left.T @ right` for local matrices of equally many rows."""
    if not sparse.is_sparse(right):
        return sparse.transposed_times(left, right)
    if not sparse.is_sparse(left):
        return sparse.transposed_times(right, left).T
    out = right.values().new_zeros(left.shape[1], right.shape[1])
    for block in steps(right.shape[0], max(1, BLOCK_VALUES // max(right.shape[1], 1))):
        out += summed(sparse.take_rows(left, block), sparse.dense(sparse.take_rows(right, block)))
    return out


def inner_split(left: RowPartitioned, right: RowPartitioned, counts: list[int]) -> RowPartitioned:
    """Return `left.T @ right` with its rows in these shares. No rank holds more than a share's worth at a time."""
    communicator, columns, rows = left.communicator, sparse.transposed(left.rows), right.repartitioned(left.counts).rows
    for rank, part in enumerate(parts(counts)):
        share = communicator.all_reduce(summed(sparse.transposed(sparse.take_rows(columns, part)), rows).contiguous())
        if rank == communicator.rank:
            own = share
    return RowPartitioned(own, counts, communicator)


def rows_by_rows(left: RowPartitioned, right: RowPartitioned) -> RowPartitioned:
    """Return `left @ right`, split as `left` is."""
    out = sparse.stored(left.rows).new_zeros(left.rows.shape[0], right.shape[1])
    columns = sparse.transposed(left.rows)
    for part, block in right.broadcast_blocks(0):
        out += sparse.transposed_times(sparse.take_rows(columns, part), block)
    return left.with_rows(out)


def outer(left: RowPartitioned, right: RowPartitioned) -> RowPartitioned:
    """Return `left @ right.T`, split as `left` is."""
    out = sparse.stored(left.rows).new_empty(left.rows.shape[0], right.shape[0])
    for part, block in right.broadcast_blocks(max(left.counts)):
        out[:, part] = sparse.times(left.rows, block.T)
    return left.with_rows(out)


def distances(left: RowPartitioned, right: RowPartitioned, p: float) -> RowPartitioned:
    """Return the distance from each row of `left` to each row of `right`, split as `left` is."""
    out = sparse.stored(left.rows).new_empty(left.rows.shape[0], right.shape[0])
    for part, block in right.broadcast_blocks(max(left.counts)):
        for own in steps(len(out), max(1, BLOCK_VALUES // max(left.shape[1], 1))):
            # By a matrix product, close points far from the origin would lose all their digits.
            points = sparse.dense(sparse.take_rows(left.rows, own))
            out[own, part] = torch.cdist(points, block, p, compute_mode="donot_use_mm_for_euclid_dist")
    return left.with_rows(out)
