"""The record that tells the compiled code what to do."""

from typing import Any

import numpy as np

FORWARD, PACK_GRADIENT, BACKWARD = range(3)

_COUNTERS = ("next_part", "next_thread")
_SIZES = ("kind", "parts", "part_size", "scratch_size", "samples", "inputs", "outputs", "grids", "chunk")
# Of contiguous float32 arrays, or 0 for one that is absent or not wanted. Where x is absent, z feeds both branches.
_ADDRESSES = (
    *("scratch", "z", "x", "grid", "spline_weight", "base_weight", "bias", "y"),
    *("y_grad", "packed", "z_grad", "x_grad", "spline_grad", "base_grad"),
)

FIELDS = (*_COUNTERS, *_SIZES, *_ADDRESSES, "spacing")
JOB = np.dtype([(name, np.float64 if name == "spacing" else np.int64) for name in FIELDS])
Job = Any  # Inside a kernel, one record of JOB.
