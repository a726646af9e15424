"""Moves a LightGBM model along its features.

Standardised sparse rows are sparse only once the encoding of a row of zeros is subtracted. LightGBM trains on those
differences, and its model is moved back, so that a checkpoint's trees take preprocessed rows like any others.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_NOT_MOVABLE = ("linear_tree", "zero_as_missing", "forcedsplits_filename", "forcedbins_filename")


def check_movable(parameters: Mapping[str, Any]) -> None:
    """Raise ValueError for a parameter whose meaning depends on where 0 lies."""
    for name in _NOT_MOVABLE:
        if str(parameters.get(name, "")).lower() not in ("", "false", "0", "-"):
            raise ValueError(f"{name} does not work with sparse features: leave it out, or give a dense table")


def shifted(model: str, shifts: np.ndarray) -> str:
    """Return the text of a model that predicts for `x + shifts` (width) what `model` does for `x`."""
    shifts = shifts.astype(np.float64)

    def thresholds(tree: re.Match[str]) -> str:
        before, by = np.array(tree[3].split(), np.float64), shifts[np.array(tree[2].split(), np.int64)]
        # LightGBM parts zeros from the negatives at -1e-35, which the sum would round onto the zeros.
        after = np.where(before < 0, np.minimum(before + by, np.nextafter(by, -np.inf)), before + by)
        return tree[1] + " ".join(map(repr, after.tolist()))

    def ranges(line: re.Match[str]) -> str:
        ends = (info.strip("[]").split(":") for info in line[0].split())
        pairs = zip(ends, shifts.tolist(), strict=True)
        return " ".join("none" if len(e) < 2 else f"[{float(e[0]) + by!r}:{float(e[1]) + by!r}]" for e, by in pairs)

    model = re.sub(r"^(split_feature=(.*)\nsplit_gain=.*\nthreshold=)(.*)", thresholds, model, flags=re.MULTILINE)
    model = re.sub(r"(?<=\nfeature_infos=).*", ranges, model, count=1)
    # The trees' lengths in bytes have changed, and LightGBM reads a model without them.
    return re.sub(r"\ntree_sizes=.*", "", model, count=1)
