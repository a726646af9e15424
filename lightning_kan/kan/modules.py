"""FastKAN (Ziyao Li, 2024) with the published arguments and state dict."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_kan.kan import backends, plain


class GaussianBasis(nn.Module):
    """Gaussians on evenly spaced centres, each as wide as the spacing: (...) to (..., num_grids)."""

    def __init__(self, grid_min: float, grid_max: float, num_grids: int) -> None:
        super().__init__()
        _check_count("num_grids", num_grids, least=2)
        if not (math.isfinite(grid_min) and math.isfinite(grid_max) and grid_min < grid_max):
            raise ValueError(f"grid_min must be below grid_max, and both finite; got {grid_min} and {grid_max}")
        self.grid_min = float(grid_min)
        self.grid_max = float(grid_max)
        self.num_grids = int(num_grids)
        self.denominator = (self.grid_max - self.grid_min) / (self.num_grids - 1)
        # A frozen parameter and not a buffer, so that optimiser states saved with the published model line up.
        self.grid = nn.Parameter(torch.linspace(grid_min, grid_max, num_grids), requires_grad=False)

    def forward(self, z: Tensor) -> Tensor:
        return plain.gaussian_basis(z, self.grid, self.denominator)

    def extra_repr(self) -> str:
        return f"grid_min={self.grid_min}, grid_max={self.grid_max}, num_grids={self.num_grids}"


class SplineLinear(nn.Linear):
    """A linear map with no bias, whose weights start from a truncated normal of deviation ``init_scale``."""

    def __init__(self, in_features: int, out_features: int, init_scale: float) -> None:
        if not 0 <= init_scale < math.inf:
            raise ValueError(f"spline_weight_init_scale must be finite and not negative, got {init_scale}")
        self.init_scale = init_scale
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        if self.init_scale == 0:
            nn.init.zeros_(self.weight)
        else:
            nn.init.trunc_normal_(self.weight, std=self.init_scale)


class FastKANLayer(nn.Module):
    """A Kolmogorov-Arnold layer with a Gaussian basis, from (..., input_dim) to (..., output_dim).

    It computes ``y = W_s . gaussians(LayerNorm(x)) + W_b . activation(x) + b``.

    Args:
        input_dim: Width of the input.
        output_dim: Width of the output.
        grid_min: The first Gaussian's centre.
        grid_max: The last Gaussian's centre.
        num_grids: Gaussians for each input, two or more.
        use_base_update: Whether to add the branch ``W_b . activation(x) + b``.
        use_layernorm: Whether to normalise each row before the Gaussians. That erases a row of one or two features,
            so such a layer warns.
        base_activation: The base branch's activation.
        spline_weight_init_scale: Standard deviation of the initial ``W_s``.
        backend: ``"auto"``, ``"plain"``, ``"cpu"`` or ``"triton"``. What a kernel cannot take runs on ``plain``.

    Raises:
        ValueError: For a size, grid or backend that makes no sense, and from ``forward`` for an input of another width.

    Example:
        >>> import torch
        >>> layer = FastKANLayer(4, 2, backend="plain")
        >>> layer(torch.zeros(5, 4)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        grid_min: float = -2.0,
        grid_max: float = 2.0,
        num_grids: int = 8,
        use_base_update: bool = True,
        use_layernorm: bool = True,
        base_activation: Callable[[Tensor], Tensor] = F.silu,
        spline_weight_init_scale: float = 0.1,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        _check_count("input_dim", input_dim, least=1)
        _check_count("output_dim", output_dim, least=1)
        if use_base_update and (isinstance(base_activation, type) or not callable(base_activation)):
            raise TypeError(
                f"base_activation must be a function or a module instance, such as F.silu or nn.SiLU(); "
                f"got {base_activation!r}"
            )
        if use_layernorm and input_dim <= 2:
            warnings.warn(
                f"LayerNorm over {input_dim} feature(s) erases them, so this layer's Gaussians see next to nothing of "
                "their input; build it as FastKANLayer(..., use_layernorm=False)",
                stacklevel=2,
            )
        self.input_dim = int(input_dim)
        self.output_dim = int(output_dim)
        self.backend = backend
        self.layernorm = nn.LayerNorm(self.input_dim) if use_layernorm else None
        self.rbf = GaussianBasis(grid_min, grid_max, num_grids)
        splines = self.input_dim * self.rbf.num_grids
        self.spline_linear = SplineLinear(splines, self.output_dim, spline_weight_init_scale)
        self.use_base_update = use_base_update
        if use_base_update:
            self.base_activation = base_activation
            self.base_linear = nn.Linear(self.input_dim, self.output_dim)

    @property
    def backend(self) -> str:
        """The backend asked for. It may be changed at any time, and is no part of the state dict."""
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        if name not in backends.NAMES:
            raise ValueError(f"unknown backend {name!r}; choose from {', '.join(map(repr, backends.NAMES))}")
        self._backend = name

    def forward(self, x: Tensor, use_layernorm: bool = True) -> Tensor:
        """Map (..., input_dim) to (..., output_dim). ``use_layernorm=False`` skips the LayerNorm for this call."""
        if x.dim() == 0 or x.shape[-1] != self.input_dim:
            got = f"{x.shape[-1]} (shape {tuple(x.shape)})" if x.dim() else "a scalar"
            raise ValueError(f"this layer takes {self.input_dim} features in the last dimension, but got {got}")
        norm = self.layernorm if use_layernorm else None
        has_kernel = self.backend != "plain" and self._has_stock_parts()
        is_folded = has_kernel and norm is not None and backends.can_fold(self.backend, norm, x)
        if is_folded and (y := self._by_kernel(x, x, norm)) is not None:
            return y
        z = x if norm is None else norm(x)
        if has_kernel and not is_folded and (y := self._by_kernel(z, x, None)) is not None:
            return y
        y = self.spline_linear(self.rbf(z).flatten(-2))
        return y + self.base_linear(self.base_activation(x)) if self.use_base_update else y

    def _by_kernel(self, z: Tensor, x: Tensor, folded: nn.LayerNorm | None) -> Tensor | None:
        rbf, spline = self.rbf, self.spline_linear.weight
        base = (self.base_linear.weight, self.base_linear.bias) if self.use_base_update else (None, None)
        return backends.run_kernel(self.backend, z, x, rbf.grid, rbf.denominator, spline, base[0], base[1], folded)

    def _has_stock_parts(self) -> bool:
        """Whether a kernel, which reads the submodules' weights and never calls them, would compute what they do."""
        if type(self.rbf) is not GaussianBasis or not isinstance(self.rbf.denominator, float):
            return False
        if not _is_stock(self.spline_linear, SplineLinear):
            return False
        if not self.use_base_update:
            return True
        activation = self.base_activation
        is_silu = activation is F.silu or (type(activation) is nn.SiLU and not activation.inplace)
        return is_silu and _is_stock(self.base_linear, nn.Linear)

    @torch.no_grad()
    def plot_curve(
        self, input_index: int, output_index: int, num_pts: int = 1000, num_extrapolate_bins: int = 2
    ) -> tuple[Tensor, Tensor]:
        """Sample the learned curve from one input to one output, and return its ``(x, y)``, each shaped (num_pts).

        The curve is the Gaussian branch alone, and ``x`` is its input after any LayerNorm. It spans the grid and
        ``num_extrapolate_bins`` spacings more on each side. An index out of range raises ``IndexError``.
        """
        if not 0 <= input_index < self.input_dim:
            raise IndexError(f"input_index {input_index} is out of range for {self.input_dim} inputs")
        if not 0 <= output_index < self.output_dim:
            raise IndexError(f"output_index {output_index} is out of range for {self.output_dim} outputs")
        heights = self.spline_linear.weight[output_index].reshape(self.input_dim, -1)[input_index]
        margin = num_extrapolate_bins * self.rbf.denominator
        x = torch.linspace(self.rbf.grid_min - margin, self.rbf.grid_max + margin, num_pts, device=heights.device)
        return x, self.rbf(x.to(heights.dtype)) @ heights

    def extra_repr(self) -> str:
        return f"{self.input_dim}, {self.output_dim}, backend={self.backend}"


class FastKAN(nn.Module):
    """A Kolmogorov-Arnold network of :class:`FastKANLayer`, from (..., layers_hidden[0]) to (..., layers_hidden[-1]).

    As published, each layer has a LayerNorm, which erases an input of one or two features; such a layer warns.

    Args:
        layers_hidden: Every width, the input's and the output's included.
        grid_min, grid_max, num_grids: Each layer's Gaussians, as for :class:`FastKANLayer`.
        use_base_update, base_activation, spline_weight_init_scale, backend: Each layer's.

    Example:
        >>> import torch
        >>> model = FastKAN([4, 8, 2], backend="plain")
        >>> model(torch.zeros(5, 4)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        layers_hidden: Sequence[int],
        grid_min: float = -2.0,
        grid_max: float = 2.0,
        num_grids: int = 8,
        use_base_update: bool = True,
        base_activation: Callable[[Tensor], Tensor] = F.silu,
        spline_weight_init_scale: float = 0.1,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if len(layers_hidden) < 2:
            raise ValueError(f"layers_hidden needs at least an input and an output width, got {list(layers_hidden)}")
        for index, width in enumerate(layers_hidden):
            _check_count(f"layers_hidden[{index}]", width, least=1)
        self.layers = nn.ModuleList(
            FastKANLayer(
                input_dim,
                output_dim,
                grid_min=grid_min,
                grid_max=grid_max,
                num_grids=num_grids,
                use_base_update=use_base_update,
                base_activation=base_activation,
                spline_weight_init_scale=spline_weight_init_scale,
                backend=backend,
            )
            for input_dim, output_dim in pairwise(layers_hidden)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def _is_stock(linear: nn.Module, kind: type[nn.Linear]) -> bool:
    # Pruning and weight norm leave the weight as a bare attribute, which a hook recomputes when the module is called.
    return type(linear) is kind and "weight" not in linear.__dict__


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
