"""Sizes the grid and the parts of each kernel, and runs it. The tensors are contiguous, of shapes that agree."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_kan.kan.triton import kernels, tiles
from lightning_kan.kan.triton.tiles import Tile

Result = TypeVar("Result")

_PADDING = 128  # No tile is longer, so none reaches beyond a slot.
_BLOCK = 256
_VALUES_IN_A_NORM = 4096
_PROGRAMS_PER_PROCESSOR = 4
_WAVES, _MOST_PARTS = 4, 64
_PROCESSORS_OF_AN_INTERPRETER = 2
_LEAST_ROWS_IN_A_PART = 128


class Norm(NamedTuple):
    """A LayerNorm of ``z``: its rows' :func:`moments`, its weight and its bias."""

    moments: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None


class Layer(NamedTuple):
    """The arguments of :func:`lightning_kan.kan.plain.layer` but the bias, and the type of the products."""

    z: Tensor
    x: Tensor | None
    grid: Tensor
    spacing: float
    spline_weight: Tensor
    base_weight: Tensor | None
    dtype: torch.dtype
    norm: Norm = Norm()

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Rows, inputs, outputs and grids."""
        return self.z.shape[0], self.z.shape[1], self.spline_weight.shape[0], self.grid.shape[0]


def forward(layer: Layer, bias: Tensor | None) -> Tensor:
    """Return the output (rows, outputs), in the type of the products."""
    (rows, inputs, outputs, grids), slots = layer.sizes, _packed(layer)

    def run(tile: Tile) -> Tensor:
        grid = _count(rows, tile.rows), _count(outputs, tile.outputs)
        # Few rows would leave most of the device idle, so the inputs are shared out too.
        part_size = _part_size(inputs, tile.inputs, _parts_to_fill(layer.z.device, grid[0] * grid[1]))
        parts = _count(inputs, part_size)
        shape, dtype = ((parts, rows, outputs), torch.float32) if parts > 1 else ((rows, outputs), layer.dtype)
        y = layer.z.new_empty(shape, dtype=dtype)
        kernels.forward[(*grid, parts)](
            *(y, layer.z, layer.x, *layer.norm, layer.grid, slots, bias, rows, inputs, outputs, grids),
            *(slots.stride(1), slots.stride(0), part_size, 1 / layer.spacing),
            BASE=layer.base_weight is not None,
            **_options(layer, tile),
        )
        return y.sum(0).to(layer.dtype) if parts > 1 else y

    return _tuned("forward", layer, run)


def input_gradient(layer: Layer, y_grad: Tensor, z_grad: Tensor | None, x_grad: Tensor | None) -> Tensor | None:
    """Fill whichever of ``z_grad`` and ``x_grad`` is not None. Return the gradients (2, inputs) of any norm."""
    (rows, inputs, outputs, grids), slots = layer.sizes, _packed(layer)

    def run(tile: Tile) -> Tensor | None:
        moments, down = layer.norm.moments, _count(rows, tile.rows)
        parts = None if moments is None else moments.new_empty((down, 2, inputs))
        kernels.input_gradient[(down * _count(inputs, tile.inputs),)](
            *(z_grad, x_grad, parts, y_grad, layer.z, layer.x, *layer.norm, layer.grid, slots),
            *(rows, inputs, outputs, grids),
            *(slots.stride(1), slots.stride(0), 1 / layer.spacing),
            BASE=layer.base_weight is not None and (layer.x is None or x_grad is not None),
            WIDE=outputs > tile.outputs,
            **_options(layer, tile),
        )
        return None if parts is None else parts.sum(0)

    return _tuned("input_gradient", layer, run)


def normed_input_gradient(layer: Layer, y_grad: Tensor, wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradient of a normed layer's input if it is ``wanted``, and those of the norm."""
    if not wanted:  # As for a first layer, whose backward pass then writes nothing of the input's size.
        return None, input_gradient(layer, y_grad, None, None)
    x, tile = layer.z, _whole_rows(layer.z)
    z_grad = torch.empty_like(x, dtype=torch.float32)
    x_grad = None if layer.base_weight is None else torch.empty_like(z_grad)
    sums = input_gradient(layer, y_grad, z_grad, x_grad)
    kernels.through_norm[(_count(len(x), tile["ROWS"]),)](z_grad, x_grad, x, *layer.norm[:2], *x.shape, **tile)
    return z_grad, sums


def weight_gradient(layer: Layer, y_grad: Tensor, spline_grad: Tensor, base_grad: Tensor | None) -> None:
    (rows, inputs, outputs, grids), base = layer.sizes, int(base_grad is not None)

    def run(tile: Tile) -> None:
        grid = _count(inputs, tile.inputs) * (_count(grids, tile.slots) + base), _count(outputs, tile.outputs)
        # Its programs differ in length, so it takes several times as many for all to end together.
        wanted = min(_parts_to_fill(layer.z.device, grid[0] * grid[1] / _WAVES), _MOST_PARTS)
        part_size = _part_size(rows, max(tile.rows, _LEAST_ROWS_IN_A_PART), wanted)
        parts = layer.z.new_empty((_count(rows, part_size), grids + 1, inputs, outputs), dtype=torch.float32)
        kernels.weight_gradient[(*grid, len(parts))](
            *(
                parts,
                y_grad,
                layer.z,
                layer.x,
                *layer.norm,
                layer.grid,
                rows,
                inputs,
                outputs,
                grids,
                part_size,
                1 / layer.spacing,
            ),
            BASE=base,
            SLOTS=tile.slots,
            **_options(layer, tile),
        )
        kernels.unpack[(_count(inputs * outputs, _BLOCK), grids + base)](
            spline_grad, base_grad, parts, len(parts), inputs, outputs, grids, BLOCK=_BLOCK
        )

    _tuned("weight_gradient", layer, run)


def moments(x: Tensor, epsilon: float) -> Tensor:
    """Return (2, rows): each row's mean, and the reciprocal of its deviation."""
    found, tile = x.new_empty((2, len(x)), dtype=torch.float32), _whole_rows(x)
    kernels.row_moments[(_count(len(x), tile["ROWS"]),)](found, x, *x.shape, epsilon, **tile)
    return found


def _whole_rows(x: Tensor) -> dict[str, int]:
    width = tiles.covering(x.shape[1])
    return {"ROWS": max(1, _VALUES_IN_A_NORM // width), "INPUTS": width, "num_warps": 8}


def _packed(layer: Layer) -> Tensor:
    _, inputs, outputs, grids = layer.sizes
    padded = (min(_count(size, _PADDING) * _PADDING, tiles.covering(size)) for size in (outputs, inputs))
    slots = layer.z.new_empty((grids + 1, *padded), dtype=layer.dtype)
    kernels.pack[(_count(slots.stride(0), _BLOCK), grids + 1)](
        *(slots, layer.spline_weight, layer.base_weight, inputs, outputs, grids, slots.stride(1), slots.stride(0)),
        BLOCK=_BLOCK,
    )
    return slots


def _tuned(kernel: str, layer: Layer, run: Callable[[Tile], Result]) -> Result:
    (rows, inputs, outputs, grids), kind, device = layer.sizes, tiles.products(layer.dtype), layer.z.device
    problem = kernel, kind, device, rows.bit_length() // 2, inputs, outputs, grids, layer.norm.gain is None
    return run(tiles.fastest(problem, tiles.candidates(kernel, kind, inputs, outputs), run, device))


def _options(layer: Layer, tile: Tile) -> dict[str, Any]:
    return {
        "PRECISION": "tf32" if tiles.products(layer.dtype) == "tf32" else "ieee",
        "ROWS": tile.rows,
        "INPUTS": tile.inputs,
        "OUTPUTS": tile.outputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def _parts_to_fill(device: torch.device, programs_in_a_part: float) -> int:
    return max(1, int(_PROGRAMS_PER_PROCESSOR * _processors(device) / programs_in_a_part))


def _part_size(extent: int, step: int, parts: int) -> int:
    """Return a multiple of `step` that cuts a sum into at most this many parts."""
    return _count(_count(extent, step), parts) * step


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _PROCESSORS_OF_AN_INTERPRETER
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _count(size: int, step: int) -> int:
    return -(-size // step)
