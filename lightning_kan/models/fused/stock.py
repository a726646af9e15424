"""Whether a network is as `TabularKAN` builds it. The kernels check no bounds, so anything else must not reach them."""

import torch
from torch import Tensor, nn

from lightning_kan.data.splits import FOLDS
from lightning_kan.kan import FastKANLayer
from lightning_kan.kan.modules import GaussianBasis, SplineLinear
from lightning_kan.models.derived import DerivedColumns
from lightning_kan.models.fused.gaussians import RUN
from lightning_kan.models.tabular import Basis, Dropout, FirstLayer, HiddenLayer, LevelWeights, TabularKAN
from lightning_kan.models.terms import Counted, Ranked, Standardised

_PARTS = {TabularKAN, DerivedColumns, FirstLayer, Counted, Ranked, Standardised, Basis, LevelWeights, HiddenLayer}
_PARTS |= {Dropout, GaussianBasis, SplineLinear, nn.Linear, nn.ModuleList}
_INDICES = "columns", "owners", "keys", "rows"


def is_ordinary(tensor: Tensor, dtype: torch.dtype = torch.float32, *, any_strides: bool = False) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == dtype
        and tensor.layout == torch.strided
        and (any_strides or tensor.is_contiguous())
    )


def is_stock(network: TabularKAN) -> bool:
    if not all(type(module) in _PARTS for module in network.modules()) or type(network.dropout) is not Dropout:
        return False
    weights = [*network.named_parameters(remove_duplicate=False)]
    tensors = [*weights, *network.named_buffers(), *(() if network.derive is None else network.derive.tables.items())]
    return (
        len(weights) == len({id(weight) for _, weight in weights})
        and all(is_ordinary(each, torch.int64 if name.endswith(_INDICES) else torch.float32) for name, each in tensors)
        and _widths_agree(network)
        and _tables_agree(network)
    )


def _widths_agree(network: TabularKAN) -> bool:
    first, units = network.first, network.first.lines.weight.shape[0]
    if first.lines.weight.shape[1] != len(first.means) or first.lines.bias is None or len(network.layers) == 0:
        return False
    for basis in first.bases:
        if not (isinstance(basis, Basis) and basis.rbf.num_grids % RUN == 0 and _maps(basis, basis.input_dim, units)):
            return False
    width = units / network.members
    for layer in network.layers:
        if not (
            isinstance(layer, HiddenLayer) and layer.rbf.num_grids == RUN and _maps(layer, width, layer.output_dim)
        ):
            return False
        if layer.base_linear.weight.shape != (layer.output_dim, width) or layer.base_linear.bias is None:
            return False
        width = layer.output_dim
    return width == len(network.start) and (network.levels is None or len(network.levels.mixing) == units)


def _maps(layer: FastKANLayer, inputs: float, outputs: int) -> bool:
    return layer.input_dim == inputs and layer.spline_linear.weight.shape == (outputs, inputs * layer.rbf.num_grids)


def _tables_agree(network: TabularKAN) -> bool:
    if network.derive is None or not (levels := (derived := network.derive.derived).all_levels):
        return True
    tables, sums = network.derive.tables, 1 + len(derived.outputs)
    slots = sum(levels) + len(tables.get("keys", ()))
    shapes: dict[str, tuple[int, ...]] = {
        "totals": (slots, sums),
        "folds": (slots, sums, FOLDS),
        "rows": (sum(levels),),
    }
    shapes["medians"] = (sum(levels[category] for _, category, _, _ in derived.deviations),)
    if network.levels is not None:
        shapes["gains"] = shapes["shares"] = (len(network.levels.table),)
    return all(tables[name].shape == shape for name, shape in shapes.items() if name in tables)
