"""The device code. :func:`lightning_kan.kan.plain.layer` is its specification.

The weights are first packed into *slots*, shaped (grids + 1, padded outputs, padded inputs): a matrix for each Gaussian
and a last one for the SiLU, in the type of the products. One tile of inputs then serves every slot, and no load of a
weight needs a mask. A sum that is split over programs goes through float32 *parts*, which are added in a fixed order.

``x`` is None where it is ``z``. With ``moments``, the Gaussians take ``z`` through a LayerNorm of weight ``gain`` and
bias ``shift``, tile by tile. All sums are float32.
"""

import triton
import triton.language as tl

_ROOT_LOG2_E = tl.constexpr(1.2011224087864498)
_FAR = tl.constexpr(1e30)  # An infinite distance would make a slope of zero NaN.


@triton.jit
def _gaussian(distance: tl.tensor) -> tl.tensor:
    """``distance`` is in spacings, times ``_ROOT_LOG2_E``."""
    return tl.exp2(-(distance * distance))


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _tile(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of a row-major matrix, with zeros outside it. ``row`` and ``column`` broadcast to the tile's shape."""
    return tl.load(matrix + row.to(tl.int64) * columns + column, (row < rows) & (column < columns), other=0.0)


@triton.jit
def _standard_tile(
    z: tl.tensor, moments: tl.tensor, row: tl.tensor, feature: tl.tensor, rows: tl.tensor, inputs: tl.tensor
) -> tl.tensor:
    """A tile of ``z``, in deviations from its rows' means. ``moments`` (2, rows) has those, and the factors."""
    mean, factor = tl.load(moments + row, row < rows, other=0.0), tl.load(moments + rows + row, row < rows, other=0.0)
    return (_tile(z, row, feature, rows, inputs).to(tl.float32) - mean) * factor


@triton.jit
def _input_tile(
    z: tl.tensor,
    moments: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    row: tl.tensor,
    feature: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
) -> tl.tensor:
    """A float32 tile of what the Gaussians take."""
    if moments is None:
        values = _tile(z, row, feature, rows, inputs).to(tl.float32)
    else:
        values = _standard_tile(z, moments, row, feature, rows, inputs)
        values *= tl.load(gain + feature, feature < inputs, other=0.0).to(tl.float32)
        values += tl.load(shift + feature, feature < inputs, other=0.0).to(tl.float32)
    return values


@triton.jit
def pack(
    slots: tl.tensor,
    spline_weight: tl.tensor,
    base_weight: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    padded_inputs: tl.tensor,
    slot_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(1)
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    output, feature = place // padded_inputs, place % padded_inputs
    inside, edge = (output < outputs) & (feature < inputs), output * inputs + feature
    value = tl.load(spline_weight + edge * grids + slot, inside & (slot < grids), other=0.0).to(tl.float32)
    if base_weight is not None:
        value += tl.load(base_weight + edge, inside & (slot == grids), other=0.0).to(tl.float32)
    tl.store(slots + slot.to(tl.int64) * slot_size + place, value, place < slot_size)


@triton.jit(do_not_specialize=["rows"])
def forward(
    y: tl.tensor,
    z: tl.tensor,
    x: tl.tensor,
    moments: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    grid: tl.tensor,
    slots: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    padded_inputs: tl.tensor,
    slot_size: tl.tensor,
    part_size: tl.tensor,
    inverse_spacing: tl.tensor,
    BASE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Write ``y`` (parts, rows, outputs), where each part is the sum over ``part_size`` inputs."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    part = tl.program_id(2)
    scale = inverse_spacing * _ROOT_LOG2_E
    kind: tl.constexpr = slots.dtype.element_ty
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(part * part_size, tl.minimum((part + 1) * part_size, inputs), INPUTS):
        feature = tl.multiple_of(start, INPUTS) + tl.arange(0, INPUTS)
        values = _input_tile(z, moments, gain, shift, row, feature[None, :], rows, inputs)
        weights = slots + output.to(tl.int64) * padded_inputs + feature[:, None]
        for k in range(grids):
            basis = _gaussian((values - tl.load(grid + k).to(tl.float32)) * scale)
            total = tl.dot(basis.to(kind), tl.load(weights), total, input_precision=PRECISION)
            weights += slot_size
        if BASE:
            if x is not None:
                values = _tile(x, row, feature[None, :], rows, inputs).to(tl.float32)
            total = tl.dot(_silu(values).to(kind), tl.load(weights), total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + output, (output < outputs) & (part == 0), other=0.0).to(tl.float32)
    place = (part.to(tl.int64) * rows + row) * outputs + output
    tl.store(y + place, total, (row < rows) & (output < outputs))


@triton.jit
def _through_slot(
    y_grad: tl.tensor,
    first: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    padded_inputs: tl.tensor,
    PRECISION: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """``y_grad . slot`` for one tile. ``first`` is the first tile of ``y_grad``, and the only one unless ``WIDE``."""
    total = tl.dot(first, tl.load(weights), input_precision=PRECISION)
    if WIDE:
        step: tl.constexpr = first.shape[1]
        for start in range(step, outputs, step):
            weights += step * padded_inputs
            more = _tile(y_grad, row, tl.multiple_of(start, step) + tl.arange(0, step)[None, :], rows, outputs)
            total = tl.dot(more, tl.load(weights), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["rows"])
def input_gradient(
    z_grad: tl.tensor,
    x_grad: tl.tensor,
    parts: tl.tensor,
    y_grad: tl.tensor,
    z: tl.tensor,
    x: tl.tensor,
    moments: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    grid: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    padded_inputs: tl.tensor,
    slot_size: tl.tensor,
    inverse_spacing: tl.tensor,
    BASE: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Write whichever of ``z_grad`` and ``x_grad`` is not None. ``BASE`` asks for the SiLU's share.

    ``parts`` (tiles of rows, 2, inputs) takes those of the gradients of ``gain`` and ``shift``.
    """
    across = tl.cdiv(inputs, INPUTS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    feature = tl.program_id(0) % across * INPUTS + tl.arange(0, INPUTS)[None, :]
    output = tl.arange(0, OUTPUTS)
    place, inside = row.to(tl.int64) * inputs + feature, (row < rows) & (feature < inputs)
    first = _tile(y_grad, row, output[None, :], rows, outputs)
    weights = slots + output[:, None].to(tl.int64) * padded_inputs + feature
    values = _input_tile(z, moments, gain, shift, row, feature, rows, inputs)
    total = tl.zeros((ROWS, INPUTS), tl.float32)
    if z_grad is not None or parts is not None:
        scale, slot = inverse_spacing * _ROOT_LOG2_E, weights
        scaled = tl.clamp(values * scale, -_FAR, _FAR, tl.PropagateNan.ALL)
        for k in range(grids):
            basis_grad = _through_slot(y_grad, first, slot, row, rows, outputs, padded_inputs, PRECISION, WIDE)
            distance = scaled - tl.load(grid + k).to(tl.float32) * scale
            total += basis_grad * (_gaussian(distance) * distance)
            slot += slot_size
        total *= -2 * inverse_spacing / _ROOT_LOG2_E
    if parts is not None:
        sums = parts + (tl.program_id(0) // across).to(tl.int64) * 2 * inputs + feature
        tl.store(sums + inputs, tl.sum(total, 0, keep_dims=True), feature < inputs)
        along = total * _standard_tile(z, moments, row, feature, rows, inputs)
        tl.store(sums, tl.sum(along, 0, keep_dims=True), feature < inputs)
    if BASE:
        if x is not None:
            values = _tile(x, row, feature, rows, inputs).to(tl.float32)
        weights += tl.cast(grids, tl.int64) * slot_size
        gate = tl.sigmoid(values)
        base = _through_slot(y_grad, first, weights, row, rows, outputs, padded_inputs, PRECISION, WIDE)
        base *= gate * (1 + values * (1 - gate))
        if x is None:
            total += base
        else:
            tl.store(x_grad + place, base, inside)
    if z_grad is not None:
        tl.store(z_grad + place, total, inside)


@triton.jit(do_not_specialize=["rows"])
def weight_gradient(
    parts: tl.tensor,
    y_grad: tl.tensor,
    z: tl.tensor,
    x: tl.tensor,
    moments: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    grid: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    part_size: tl.tensor,
    inverse_spacing: tl.tensor,
    BASE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write ``parts`` (parts, grids + 1, inputs, outputs), where each part is the sum over ``part_size`` rows.

    A program takes ``SLOTS`` Gaussians, or the SiLU. Those that read the same inputs are neighbours, for the cache.
    """
    groups = tl.cdiv(grids, SLOTS) + BASE
    group, corner = tl.program_id(0) % groups, tl.program_id(0) // groups * INPUTS
    feature = corner + tl.arange(0, INPUTS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    begin = tl.program_id(2) * part_size
    end = tl.minimum(begin + part_size, rows)
    kind: tl.constexpr = y_grad.dtype.element_ty
    parts += tl.program_id(2).to(tl.int64) * (grids + 1) * inputs * outputs
    if group * SLOTS < grids:
        k = group * SLOTS + tl.arange(0, SLOTS)
        scale = inverse_spacing * _ROOT_LOG2_E
        centres = tl.load(grid + k, k < grids, other=0.0).to(tl.float32)[None, :, None] * scale
        totals = tl.zeros((OUTPUTS, SLOTS * INPUTS), tl.float32)
        for start in range(begin, end, ROWS):
            row = start + tl.arange(0, ROWS)
            scaled = _input_tile(z, moments, gain, shift, row[:, None], feature, rows, inputs) * scale
            basis = tl.reshape(_gaussian(scaled[:, None, :] - centres), (ROWS, SLOTS * INPUTS))
            gradient = _tile(y_grad, row[None, :], output, rows, outputs)
            totals = tl.dot(gradient, basis.to(kind), totals, input_precision=PRECISION)
        column = tl.arange(0, SLOTS * INPUTS)[None, :]
        its_slot, its_feature = group * SLOTS + column // INPUTS, corner + column % INPUTS
        places = (its_slot.to(tl.int64) * inputs + its_feature) * outputs + output
        tl.store(parts + places, totals, (its_slot < grids) & (its_feature < inputs) & (output < outputs))
    else:
        total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
        for start in range(begin, end, ROWS):
            row = start + tl.arange(0, ROWS)
            activation = _silu(_tile(z if x is None else x, row[:, None], feature, rows, inputs).to(tl.float32))
            gradient = _tile(y_grad, row[None, :], output, rows, outputs)
            total = tl.dot(gradient, activation.to(kind), total, input_precision=PRECISION)
        place = (tl.cast(grids, tl.int64) * inputs + feature) * outputs + output
        tl.store(parts + place, total, (feature < inputs) & (output < outputs))


@triton.jit(do_not_specialize=["count"])
def unpack(
    spline_grad: tl.tensor,
    base_grad: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Add up the ``count`` parts from :func:`weight_gradient`, into the weights' own layout."""
    slot, size = tl.program_id(1), tl.cast(inputs, tl.int64) * outputs
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source = parts + slot * size + place
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.range(count, loop_unroll_factor=4):
        total += tl.load(source, place < size, other=0.0)
        source += (grids + 1) * size
    edge = place % outputs * inputs + place // outputs
    tl.store(spline_grad + edge * grids + slot, total, (place < size) & (slot < grids))
    if base_grad is not None:
        tl.store(base_grad + edge, total, (place < size) & (slot == grids))


@triton.jit(do_not_specialize=["rows"])
def row_moments(
    moments: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row, feature = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, INPUTS)[None, :]
    values = _tile(x, row, feature, rows, inputs).to(tl.float32)
    mean = tl.sum(values, 1, keep_dims=True) / inputs
    centred = tl.where(feature < inputs, values - mean, 0.0)
    tl.store(moments + row, mean, row < rows)
    tl.store(
        moments + rows + row, tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / inputs + epsilon), row < rows
    )


@triton.jit(do_not_specialize=["rows"])
def through_norm(
    z_grad: tl.tensor,
    x_grad: tl.tensor,
    x: tl.tensor,
    moments: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Turn ``z_grad`` into the gradient of ``x``, with the SiLU's ``x_grad`` added unless that is None."""
    row, feature = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, INPUTS)[None, :]
    gains = tl.load(gain + feature, feature < inputs, other=0.0).to(tl.float32)
    gradient = _tile(z_grad, row, feature, rows, inputs) * gains
    unit = _standard_tile(x, moments, row, feature, rows, inputs)
    along = tl.sum(gradient, 1, keep_dims=True) + unit * tl.sum(gradient * unit, 1, keep_dims=True)
    total = (gradient - along / inputs) * tl.load(moments + rows + row, row < rows, other=0.0)
    if x_grad is not None:
        total += _tile(x_grad, row, feature, rows, inputs)
    tl.store(z_grad + row.to(tl.int64) * inputs + feature, total, (row < rows) & (feature < inputs))
