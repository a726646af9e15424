"""Arithmetic on local shards, one or both of which may be sparse. A result that would fill the zeros is refused."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_kan.matrix import sparse

_FILLS = "would turn the zeros of a sparse matrix into other values: call to_dense() first"


def apply(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    if sparse.is_sparse(rows) and function(rows.values().new_zeros(1)) != 0:
        raise ValueError(f"this function {_FILLS}")
    result = function(values := sparse.stored(rows))
    if result.shape != values.shape:
        raise ValueError(f"an element-wise function keeps the shape, but {(*values.shape,)} became {(*result.shape,)}")
    return sparse.with_values(rows, result)


def combine(operation: Callable[[Any, Any], Tensor], left: Any, right: Any, *, fills: bool = True) -> Tensor:
    """Combine two numbers or 2-D tensors that broadcast together. With `fills`, the result may become dense."""
    thin = [isinstance(each, Tensor) and sparse.is_sparse(each) for each in (left, right)]
    if not any(thin):
        return operation(left, right)
    if not isinstance(right, Tensor):
        return apply(lambda values: operation(values, right), left)
    if not isinstance(left, Tensor):
        return apply(lambda values: operation(left, values), right)
    shape = torch.broadcast_shapes(left.shape, right.shape)
    if any(is_thin and each.shape != shape for is_thin, each in zip(thin, (left, right), strict=True)):
        raise ValueError("a sparse matrix cannot be repeated to match a larger one: call to_dense() first")
    if all(thin):
        return _both_sparse(operation, left, right)
    full = right if thin[0] else left
    if operation is operator.mul or (operation is operator.truediv and thin[0]):
        rows, columns, values = sparse.entries(matrix := left if thin[0] else right)
        return sparse.with_values(matrix, operation(values, full.expand(shape)[rows, columns]))
    if not fills:
        raise ValueError(f"this operation {_FILLS}")
    return operation(sparse.dense(left), sparse.dense(right))


def _both_sparse(operation: Callable[[Any, Any], Tensor], left: Tensor, right: Tensor) -> Tensor:
    if operation(*torch.zeros(2)) != 0:
        raise ValueError(f"this operation {_FILLS}")
    (rows, columns, ours), (other_rows, other_columns, theirs) = sparse.entries(left), sparse.entries(right)
    places = torch.cat([rows, other_rows]), torch.cat([columns, other_columns])
    a, b = (
        sparse.from_entries(*places, torch.cat(values), left.shape)
        for values in ((ours, ours.new_zeros(len(theirs))), (theirs.new_zeros(len(ours)), theirs))
    )
    return sparse.with_values(a, operation(a.values(), b.values()))
