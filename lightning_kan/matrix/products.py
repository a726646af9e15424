"""Products and distances of split matrices. Where both are split the wrong way, one visits in blocks."""

import torch
from torch import Tensor

from lightning_kan._core.partition import parts, steps
from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import BLOCK_VALUES, Shards


def local(left: Tensor, right: Tensor) -> Tensor:
    """Return the dense `left @ right` for local matrices."""
    return summed(sparse.transposed(left), right) if sparse.is_sparse(right) else sparse.times(left, right)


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


def inner(left: Shards, right: Shards) -> Tensor:
    """Return `left.T @ right` whole on every rank."""
    return left.communicator.all_reduce(summed(left.rows, right.redivided(left.counts).rows).contiguous())


def inner_split(left: Shards, right: Shards, counts: list[int]) -> Shards:
    """Return `left.T @ right` with its rows in these shares. No rank holds more than a share's worth at a time."""
    communicator, columns, rows = left.communicator, sparse.transposed(left.rows), right.redivided(left.counts).rows
    for rank, part in enumerate(parts(counts)):
        share = communicator.all_reduce(summed(sparse.transposed(sparse.take_rows(columns, part)), rows).contiguous())
        if rank == communicator.rank:
            own = share
    return Shards(own, counts, communicator)


def rows_by_rows(left: Shards, right: Shards) -> Shards:
    """Return `left @ right`, split as `left` is."""
    out = sparse.stored(left.rows).new_zeros(left.rows.shape[0], right.shape[1])
    columns = sparse.transposed(left.rows)
    for part, block in right.visiting(0):
        out += sparse.transposed_times(sparse.take_rows(columns, part), block)
    return left.holding(out)


def outer(left: Shards, right: Shards) -> Shards:
    """Return `left @ right.T`, split as `left` is."""
    out = sparse.stored(left.rows).new_empty(left.rows.shape[0], right.shape[0])
    for part, block in right.visiting(max(left.counts)):
        out[:, part] = sparse.times(left.rows, block.T)
    return left.holding(out)


def distances(left: Shards, right: Shards, p: float) -> Shards:
    """Return the distance from each row of `left` to each row of `right`, split as `left` is."""
    out = sparse.stored(left.rows).new_empty(left.rows.shape[0], right.shape[0])
    for part, block in right.visiting(max(left.counts)):
        for own in steps(len(out), max(1, BLOCK_VALUES // max(left.shape[1], 1))):
            # By a matrix product, close points far from the origin would lose all their digits.
            points = sparse.dense(sparse.take_rows(left.rows, own))
            out[own, part] = torch.cdist(points, block, p, compute_mode="donot_use_mm_for_euclid_dist")
    return left.holding(out)
