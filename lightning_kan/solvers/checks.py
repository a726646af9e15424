"""Validation of a solver's options, and of the entries of its input matrices."""

import math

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
    rows: Tensor, first: int, source: MatrixSource, advice: str, *, signed: bool = False, gaps: bool = False
) -> bool:
    """Raise DataError for the first entry that is infinite, negative unless `signed`, or missing unless `gaps`.

    `rows` are those of `source` from row `first` on. Returns whether any entry is missing.
    """
    least, greatest = extremes(rows)
    if math.isfinite(least) and math.isfinite(greatest) and (signed or least >= 0):
        return False
    for part in steps(rows.shape[0], max(1, (1 << 20) * rows.shape[0] // sparse.stored(rows).numel())):
        values = sparse.stored(block := sparse.take_rows(rows, part)).flatten()
        if (wrong := values.isinf() | ((values < 0) & (not signed)) | (values.isnan() & (not gaps))).any():
            index = int(wrong.byte().argmax())
            row, column = divmod(index, rows.shape[1])
            if sparse.is_sparse(block):
                row, column = (int(places[index]) for places in sparse.entries(block)[:2])
            held = "a missing value" if values[index].isnan() else f"{float(values[index]):g}"
            raise DataError(f"there is {held} in {source.place(first + part.start + row, column)}; {advice}")
    return True


def refuse_weights(weights: Tensor, first: int, source: MatrixSource) -> None:
    refuse_entries(weights, first, source, "give a weight of 0 or more")


def extremes(rows: Tensor) -> tuple[float, float]:
    """Return the least and greatest stored value, in one pass. Both are NaN if any value is."""
    if not (values := sparse.stored(rows)).numel():
        return 0.0, 0.0
    least, greatest = torch.aminmax(values.byte() if values.dtype == torch.bool else values)
    return float(least), float(greatest)
