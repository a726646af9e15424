"""The layer's forward and backward pass, cut into independent parts.

The samples are taken a panel at a time, one in each vector lane, and the features a chunk at a time. The basis of one
panel and chunk, with the SiLU appended, is made, multiplied and dropped while it is still in cache. No two parts write
the same result, and every sum has a fixed order, so the bits do not depend on which thread takes which part.
"""

from typing import Any

import numpy as np

from lightning_kan.kan.cpu import blocks
from lightning_kan.kan.cpu.basis import count_in_even_runs, gaussians, gaussians_backward, silu, silu_backward
from lightning_kan.kan.cpu.blocks import LINE, SQUARE, copy, multiply, transpose
from lightning_kan.kan.cpu.simd import LANES, Pointer, at, if_less, kernel, load, magnitude, prefetch, store

# Given a Python int, Numba would compile each function again for that very value.
PANEL = np.int64(blocks.PANEL)

# A gradient this small moves no weight, and its products would be subnormal, which is a hundred times slower.
_NEGLIGIBLE = 2.0**-100

# A job is the record that tells the compiled code which pass to run, and on what.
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


def panels(size: int) -> int:
    """How many panels ``size`` columns fill."""
    return -(-size // blocks.PANEL)


def forward_scratch(chunk: int, grids: int, outputs: int, part_size: int) -> int:
    """Floats that a thread needs for :func:`forward`."""
    return (chunk * (grids + 3) + (panels(part_size) + panels(chunk * grids) + 1) * outputs) * blocks.PANEL


def backward_scratch(chunk: int, grids: int, outputs: int) -> int:
    """Floats that a thread needs for :func:`backward`."""
    return (2 * chunk + 2 * chunk * (grids + 1) * (1 + panels(outputs))) * blocks.PANEL


def packed_size(samples: int, outputs: int) -> int:
    """Floats that :func:`pack_gradient` writes."""
    return panels(samples) * panels(outputs) * 2 * SQUARE


@kernel
def _read_panel(panel: Pointer, source: Pointer, stride: int, samples: int, columns: int) -> None:
    """Transpose (samples, columns) into a panel, with zeros in the lanes of the last vector that hold no sample."""
    if samples % LANES:
        for column in range(columns):
            store(panel + (column * PANEL + samples - samples % LANES), 0.0)
    transpose(panel, PANEL, source, stride, samples, columns)


@kernel
def _expand(job: Job, basis: Pointer, z: Pointer, x: Pointer, corner: int, samples: int, features: int) -> None:
    """Read the inputs from ``corner`` on into the panels ``z`` and ``x``; write their Gaussians, then their SiLU."""
    _read_panel(z, at(job.z) + corner, job.inputs, samples, features)
    if job.x:
        _read_panel(x, at(job.x) + corner, job.inputs, samples, features)
    even = count_in_even_runs(at(job.grid), job.grids, job.spacing)
    for feature in range(features):
        rows = basis + feature * job.grids * PANEL
        gaussians(rows, z + feature * PANEL, samples, at(job.grid), job.grids, even, job.spacing)
        # The next panel's inputs lie too far apart for the processor to foresee; a row at a time hides the wait.
        upcoming = corner + (PANEL + feature) * job.inputs
        for place in range(upcoming, upcoming + features, LINE):
            prefetch(at(job.z) + place)
            prefetch(at(job.x if job.x else job.z) + place)
    if job.base_weight:
        silu(basis + features * job.grids * PANEL, x if job.x else z, features, samples)


@kernel
def forward(job: Job, first: int, scratch: Pointer) -> None:
    """Write ``y`` for ``part_size`` samples from ``first``."""
    last = min(first + job.part_size, job.samples)
    outputs = job.outputs
    z = scratch
    x = z + job.chunk * PANEL
    basis = x + job.chunk * PANEL
    sums = basis + job.chunk * (job.grids + 1) * PANEL
    base_weights = sums + (job.part_size + PANEL - 1) // PANEL * PANEL * outputs
    weights = base_weights + PANEL * outputs

    for feature in range(0, job.inputs, job.chunk):
        features = min(job.chunk, job.inputs - feature)
        splines = features * job.grids
        copy(weights, at(job.spline_weight) + feature * job.grids, job.inputs * job.grids, outputs, splines)
        if job.base_weight:
            copy(base_weights, at(job.base_weight) + feature, job.inputs, outputs, features)
        for sample in range(first, last, PANEL):
            samples = min(PANEL, last - sample)
            _expand(job, basis, z, x, sample * job.inputs + feature, samples, features)
            total = sums + (sample - first) * outputs
            for k in range(0, splines, PANEL):
                left, depth = weights + k * outputs, min(PANEL, splines - k)
                multiply(total, left, basis + k * PANEL, outputs, depth, samples, feature + k > 0, left + SQUARE)
            if job.base_weight:
                activation = basis + splines * PANEL
                multiply(
                    total, base_weights, activation, outputs, features, samples, splines > 0, total + PANEL * outputs
                )

    for sample in range(first, last, PANEL):
        samples = min(PANEL, last - sample)
        total = sums + (sample - first) * outputs
        if job.bias:
            for output in range(outputs):
                for place in range(output * PANEL, output * PANEL + samples, LANES):
                    store(total + place, load(total + place) + at(job.bias)[output])
        transpose(at(job.y) + sample * outputs, outputs, total, PANEL, outputs, samples)


@kernel
def pack_gradient(job: Job, sample: int) -> None:
    """Cut one panel's rows of ``y_grad`` into squares, each followed by its transpose, for :func:`backward`."""
    samples = min(PANEL, job.samples - sample)
    square = at(job.packed) + sample * ((job.outputs + PANEL - 1) // PANEL) * 2 * PANEL
    for output in range(0, job.outputs, PANEL):
        outputs = min(PANEL, job.outputs - output)
        if outputs % LANES:
            for row in range(samples):
                store(square + (row * PANEL + outputs - outputs % LANES), 0.0)
        copy(square, at(job.y_grad) + (sample * job.outputs + output), job.outputs, samples, outputs)
        for row in range(samples):
            for place in range(row * PANEL, row * PANEL + outputs, LANES):
                value = load(square + place)
                store(square + place, if_less(magnitude(value), _NEGLIGIBLE, 0.0, value))
        _read_panel(square + SQUARE, square, PANEL, samples, outputs)
        square = square + 2 * SQUARE


@kernel
def backward(job: Job, feature: int, scratch: Pointer) -> None:
    """Write the wanted gradients for the chunk that starts at ``feature``, over all the samples."""
    features = min(job.chunk, job.inputs - feature)
    splines = features * job.grids
    depth = splines + (features if job.base_weight else 0)
    z = scratch
    x = z + features * PANEL
    basis = x + features * PANEL
    basis_grad = basis + depth * PANEL
    sums = basis_grad + depth * PANEL
    weights = sums + (job.outputs + PANEL - 1) // PANEL * PANEL * depth
    stride, base = job.inputs * job.grids, splines * PANEL
    # How many rows of the basis lead to an input whose gradient is wanted.
    wanted = depth if job.x_grad or (job.z_grad and not job.x) else splines if job.z_grad else 0

    square = at(job.packed)
    for sample in range(0, job.samples, PANEL):
        samples, corner = min(PANEL, job.samples - sample), sample * job.inputs + feature
        _expand(job, basis, z, x, corner, samples, features)
        for output in range(0, job.outputs, PANEL):
            outputs = min(PANEL, job.outputs - output)
            total, block = sums + output * depth, weights + output * depth
            # The weights come in with the first panel and their gradients go out with the last, each while in cache.
            first = output * job.inputs + feature
            if job.spline_grad:
                multiply(total, basis, square, depth, samples, outputs, sample > 0, square + SQUARE)
                if sample + samples == job.samples:
                    transpose(at(job.spline_grad) + first * job.grids, stride, total, PANEL, splines, outputs)
                    if job.base_grad:
                        transpose(at(job.base_grad) + first, job.inputs, total + base, PANEL, features, outputs)
            if sample == 0 and wanted:
                transpose(block, PANEL, at(job.spline_weight) + first * job.grids, stride, outputs, splines)
                if wanted > splines:
                    transpose(block + base, PANEL, at(job.base_weight) + first, job.inputs, outputs, features)
            multiply(basis_grad, block, square + SQUARE, wanted, outputs, samples, output > 0, total + PANEL * depth)
            square = square + 2 * SQUARE
        if wanted > splines:
            silu_backward(x, x if job.x else z, basis_grad + base, features, samples)
        if job.x_grad:
            transpose(at(job.x_grad) + corner, job.inputs, x, PANEL, features, samples)
        if job.z_grad:
            gaussians_backward(z, basis, basis_grad, features, samples, at(job.grid), job.grids, job.spacing)
            if wanted > splines and not job.x:
                for start in range(0, features * PANEL, PANEL):
                    for place in range(start, start + samples, LANES):
                        store(z + place, load(z + place) + load(x + place))
            transpose(at(job.z_grad) + corner, job.inputs, z, PANEL, features, samples)
