"""Refusing a solver's bad options when it is made, and a matrix's bad entries on all ranks together."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_kan._core.partition import steps
from lightning_kan.data import DataError
from lightning_kan.data.matrices import MatrixSource
from lightning_kan.matrix import sparse
from lightning_kan.solvers.engine import Options


def whole_numbers(options: Options, *names: str, least: int = 1) -> None:
    for name in names:
        if type(options[name]) is not int or options[name] < least:
            raise ValueError(f"{name} must be a whole number, at least {least}; got {options[name]!r}")


def amounts(options: Options, *names: str, zero: bool = True) -> None:
    for name in names:
        value = options[name]
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (zero or value):
            raise ValueError(f"{name} must be a number, {'0 or more' if zero else 'above 0'}; got {value!r}")


def choice(options: Options, name: str, *allowed: object) -> None:
    if options[name] not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {options[name]!r}")


def refuse_entries(
    rows: Tensor, first: int, source: MatrixSource, is_wrong: Callable[[Tensor], Tensor], advice: str
) -> None:
    """Raise DataError for the first wrong entry of a source's rows, the first of which is row `first`."""
    for part in steps(rows.shape[0], max(1, (1 << 20) * rows.shape[0] // max(sparse.stored(rows).numel(), 1))):
        block = sparse.take_rows(rows, part)
        if (wrong := is_wrong(sparse.stored(block)).flatten()).any():
            index = int(wrong.byte().argmax())
            row, column = divmod(index, rows.shape[1])
            if sparse.is_sparse(block):
                row, column = (int(places[index]) for places in sparse.entries(block)[:2])
            value = float(sparse.stored(block).flatten()[index])
            held = "a missing value" if math.isnan(value) else f"{value:g}"
            raise DataError(f"there is {held} in {source.place(first + part.start + row, column)}; {advice}")


def refuse_weights(weights: Tensor, first: int, source: MatrixSource) -> None:
    refuse_entries(weights, first, source, is_no_weight, "give a weight of 0 or more")


def is_negative_or_infinite(values: Tensor) -> Tensor:
    return (values < 0) | (values == math.inf)


def is_no_weight(values: Tensor) -> Tensor:
    return ~((values >= 0) & (values < math.inf))


def is_not_finite(values: Tensor) -> Tensor:
    return ~values.isfinite()


def extremes(rows: Tensor) -> tuple[float, float]:
    """Return the least and greatest stored value, which are NaN if any is. One pass thus clears most matrices."""
    values = sparse.stored(rows)
    least, greatest = (
        torch.aminmax(values.byte() if values.dtype == torch.bool else values) if values.numel() else (0.0, 0.0)
    )
    return float(least), float(greatest)
