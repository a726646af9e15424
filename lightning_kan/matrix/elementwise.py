"""Element-wise arithmetic on local and on split matrices. A result that would fill a sparse one's zeros is refused."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_kan.matrix import sparse
from lightning_kan.matrix.partitioned import View, oriented

Operand = View | Tensor | float
Operation = Callable[[Any, Any], Tensor]

FUNCTIONS = frozenset(
    "abs ceil clamp cos exp expm1 floor log log1p log2 log10 nan_to_num neg reciprocal relu round rsqrt sigmoid sign "  # noqa: SIM905
    "sin sqrt square tan tanh".split()
)
"""The element-wise functions of torch that take a split matrix."""

OPERATIONS: dict[str, Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}
"""Those that take two operands, by torch's name."""

_FILLS = "would turn the zeros of a sparse matrix into other values: call to_dense() first"


def apply(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    if sparse.is_sparse(rows) and function(rows.values().new_zeros(1)) != 0:
        raise ValueError(f"this function {_FILLS}")
    result = function(values := sparse.stored(rows))
    if result.shape != values.shape:
        raise ValueError(f"an element-wise function keeps the shape, but {(*values.shape,)} became {(*result.shape,)}")
    return sparse.with_values(rows, result)


def combine(operation: Operation, left: Any, right: Any, *, fills: bool = True) -> Tensor:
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


def _both_sparse(operation: Operation, left: Tensor, right: Tensor) -> Tensor:
    if operation(*torch.zeros(2)) != 0:
        raise ValueError(f"this operation {_FILLS}")
    (rows, columns, ours), (other_rows, other_columns, theirs) = sparse.entries(left), sparse.entries(right)
    places = torch.cat([rows, other_rows]), torch.cat([columns, other_columns])
    a = sparse.from_entries(*places, torch.cat([ours, ours.new_zeros(len(theirs))]), left.shape)
    b = sparse.from_entries(*places, torch.cat([theirs.new_zeros(len(ours)), theirs]), left.shape)
    return sparse.with_values(a, operation(a.values(), b.values()))


def combine_split(operation: Operation, left: Operand, right: Operand) -> View:
    """Combine two operands element by element, with broadcasting. At least one of them must be split."""
    shapes = [tuple(getattr(each, "shape", ())) for each in (left, right)]
    shape = _broadcast_shape(*shapes)
    views = [each for each in (left, right) if isinstance(each, View)]
    leader = next((view for view in views if view.shape[view.axis] == shape[view.axis]), None)
    if leader is None:
        raise ValueError(
            f"this would repeat the one split row or column of a matrix shaped {views[0].shape}: "
            "resplit() or gather() it"
        )
    if operation in (torch.maximum, torch.minimum):
        operation = _taking_numbers(operation, leader.stored.rows.dtype)
    shares = _share(left, leader), _share(right, leader)
    # A dense result costs nothing new where an operand is as large.
    return leader.with_rows(combine(operation, *shares, fills=shapes[0] == shapes[1]))


def _broadcast_shape(left: tuple[int, ...], right: tuple[int, ...]) -> torch.Size:
    clash = any(a != b and 1 not in (a, b) for a, b in zip(reversed(left), reversed(right), strict=False))
    if clash or max(len(left), len(right)) > 2:
        raise ValueError(f"the shapes {left} and {right} do not broadcast to a matrix")
    return torch.broadcast_shapes(left, right)


def _share(operand: Operand, leader: View) -> Tensor | float:
    """Return what of an operand meets this rank's share of `leader`, with the split axis first."""
    stored, total = leader.stored, leader.shape[leader.axis]
    if isinstance(operand, View):
        if operand.shape[leader.axis] == total:
            return operand.resplit(leader.split, stored.counts).stored.rows
        operand = operand.gathered()  # One row or column.
    if not isinstance(operand, Tensor):
        return operand
    if operand.ndim == 0:
        return operand.item()
    rows = oriented(operand if operand.ndim == 2 else operand[None], leader.split).to(stored.rows.device)
    return sparse.take_rows(rows, stored.part) if rows.shape[0] == total else rows


def _taking_numbers(operation: Operation, dtype: torch.dtype) -> Operation:
    """Adapt a function of torch that refuses a plain number."""

    def adapted(*pair: Any) -> Tensor:
        return operation(*(each if isinstance(each, Tensor) else torch.tensor(each, dtype=dtype) for each in pair))

    return adapted
