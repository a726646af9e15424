"""Chooses what must move for an operator, from how its operands are split. A plain tensor counts as replicated."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_kan._core.partition import even_counts
from lightning_kan.matrix import elementwise, products, sparse
from lightning_kan.matrix.views import Split, View, axis_of, oriented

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


def combine(operation: Operation, left: Operand, right: Operand) -> View:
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
        operation = _taking_numbers(operation, leader.shards.rows.dtype)
    shares = _share(left, leader), _share(right, leader)
    # A dense result costs nothing new where an operand is as large.
    return leader.holding(elementwise.combine(operation, *shares, fills=shapes[0] == shapes[1]))


def multiply(left: View, right: View | Tensor, split: Split | None) -> View | Tensor:
    """Return the product that `DistMatrix.matmul` describes."""
    if len(right.shape) not in (1, 2) or right.shape[0] != left.shape[1]:
        raise ValueError(f"cannot multiply a matrix shaped {left.shape} by one shaped {tuple(right.shape)}")
    ours, dtype = left.shards, (right.shards.rows if isinstance(right, View) else right).dtype
    if dtype != ours.rows.dtype:
        raise ValueError(f"cannot multiply {ours.rows.dtype} by {dtype}: convert one with to()")
    if isinstance(right, Tensor) and right.ndim == 1:
        column = multiply(left, right[:, None], None)
        return (column.gathered() if isinstance(column, View) else column)[:, 0]
    if left.split == "rows":
        product = _product_by_rows(left, right)
    elif isinstance(right, View) and right.split == "columns":
        product = View(products.rows_by_rows(right.shards, ours), "columns")
    else:
        return _summed_product(left, right, split)
    return product if split is None else product.split_by(split)


def _product_by_rows(left: View, right: View | Tensor) -> View:
    if isinstance(right, Tensor):
        return left.holding(products.local(left.shards.rows, right))
    product = products.rows_by_rows if right.split == "rows" else products.outer
    return View(product(left.shards, right.shards), "rows")


def _summed_product(left: View, right: View | Tensor, split: Split | None) -> View | Tensor:
    """The product over the split axis, which is a sum over the ranks."""
    ours = left.shards
    theirs = right.shards if isinstance(right, View) else ours.holding(sparse.take_rows(right, ours.part))
    if split is None:
        return products.inner(ours, theirs)
    first, second = (theirs, ours) if axis_of(split) else (ours, theirs)
    return View(products.inner_split(first, second, even_counts(first.shape[1], ours.communicator.size)), split)


def _broadcast_shape(left: tuple[int, ...], right: tuple[int, ...]) -> torch.Size:
    clash = any(a != b and 1 not in (a, b) for a, b in zip(reversed(left), reversed(right), strict=False))
    if clash or max(len(left), len(right)) > 2:
        raise ValueError(f"the shapes {left} and {right} do not broadcast to a matrix")
    return torch.broadcast_shapes(left, right)


def _share(operand: Operand, leader: View) -> Tensor | float:
    """Return what of an operand meets this rank's share of `leader`, in the form in which shards hold it."""
    shards, total = leader.shards, leader.shape[leader.axis]
    if isinstance(operand, View):
        if operand.shape[leader.axis] == total:
            return operand.resplit(leader.split, shards.counts).shards.rows
        operand = operand.gathered()  # One row or column.
    if not isinstance(operand, Tensor):
        return operand
    if operand.ndim == 0:
        return operand.item()
    rows = oriented(operand if operand.ndim == 2 else operand[None], leader.split).to(shards.rows.device)
    return sparse.take_rows(rows, shards.part) if rows.shape[0] == total else rows


def _taking_numbers(operation: Operation, dtype: torch.dtype) -> Operation:
    """Adapt a function of torch that refuses a plain number."""

    def adapted(*pair: Any) -> Tensor:
        return operation(*(each if isinstance(each, Tensor) else torch.tensor(each, dtype=dtype) for each in pair))

    return adapted
