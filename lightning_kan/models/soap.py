"""SOAP (Vyas et al., 2024): AdamW in the eigenbasis of each weight matrix's gradient covariances.

Neighbouring Gaussians overlap, so a KAN's gradients are strongly correlated, and its matrices are small enough for
their eigenvectors to be cheap.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_kan._core.internals import count_up_each
from lightning_kan.models.fused.soap import BASES, COVARIANCES, Scalars, Step
from lightning_kan.models.fused.stock import is_ordinary

_LONGEST_SIDE, _MOST_WEIGHTS = 512, 1 << 21
_FIRST_BASIS, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 5, 20, 80
_COVARIANCES_TO_A_BASIS, _COVARIANCE_DECAY = 10, 0.95

State = dict[str, Any]
Programs = dict[tuple[int, ...], Step]
"""By the addresses of their tensors."""


class Turn(NamedTuple):
    """What one step does: its numbers, whether it adds to the covariances, and whether the bases are then renewed."""

    scalars: Scalars
    measures: bool
    renews: bool


class SOAP(torch.optim.AdamW):
    """The SOAP optimiser. It preconditions each side of up to 512 entries, in a matrix of up to two million.

    Any other parameter gets AdamW's own step. The state is AdamW's, in at least float32 and in the present bases, plus
    the covariances and bases. So it carries on from AdamW's state, and `as_adamw` gives the way back.

    A group's `batches`, if it has that setting, is how many batches' gradients are averaged for a step. The second
    moment then forgets over as many rows as it would otherwise, and the bases are renewed twice as often.

    Args:
        agree: For ranks that must take the same step: overwrites a tensor with that of the first rank. Eigenvectors
            are sensitive to rounding, which differs between processors.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        agree: Callable[[Tensor], object] | None = None,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay)
        self._agree = agree
        self._programs: Programs = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_agree": self._agree, "_programs": {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state in at least float32. Torch's own would round it to the type of half-precision weights."""
        super().load_state_dict(state_dict)
        for group, stored in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, number in zip(group["params"], stored["params"], strict=True):
                for name, value in state_dict["state"].get(number, {}).items():
                    place = ("cpu", torch.float32) if name == "step" else (weight.device, _state_type(weight))
                    self.state[weight][name] = value.to(*place, copy=True, memory_format=torch.contiguous_format)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        earlier, self._programs = self._programs, {}
        with torch.no_grad():
            for group in self.param_groups:
                by_step: dict[int, list[Tensor]] = {}
                trained = [weight for weight in group["params"] if weight.grad is not None]
                if counters := [self._state_of(weight)["step"] for weight in trained]:
                    count_up_each(counters)
                for weight, counter in zip(trained, counters, strict=True):
                    by_step.setdefault(int(counter.item()), []).append(weight)
                for step, weights in by_step.items():
                    self._update(group, step, weights, earlier)
        return loss

    def _state_of(self, weight: Tensor) -> State:
        if not (state := self.state[weight]):
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = weight.new_zeros(weight.shape, dtype=_state_type(weight))
        if len(state) == 3:  # It is new, or AdamW's.
            for side in _sides(weight):
                state[COVARIANCES[side]] = state["exp_avg"].new_zeros([weight.shape[side]] * 2)
        return state

    # A step in three parts, of which `move` alone works on the device, and can be replayed as a CUDA graph.

    def is_steady(self, weights: Collection[Tensor]) -> bool:
        """Whether these are all its weights, at the same step and with their first bases, so that no state is added."""
        own = [weight for weight in self.param_groups[0]["params"] if weight.requires_grad]
        states = [self.state.get(weight, {}) for weight in weights]
        counts = {state["step"].item() if state else 0 for state in states}
        is_whole = len(self.param_groups) == len(counts) == 1 and [*map(id, own)] == [*map(id, weights)]
        has_bases = (
            BASES[side] in state for weight, state in zip(own, states, strict=False) for side in _sides(weight)
        )
        return is_whole and min(counts) >= _FIRST_BASIS and all(has_bases)

    def count_step(self, weights: Sequence[Tensor]) -> Turn:
        count_up_each(counters := [self.state[weight]["step"] for weight in weights])
        return _turn(self.param_groups[0], int(counters[0]))

    @torch.no_grad()
    def move(self, weights: list[Tensor], gradients: list[Tensor], scalars: Scalars, measures: bool | Tensor) -> None:
        """The scalars may be tensors."""
        for weight, gradient in zip(weights, gradients, strict=True):
            _step(weight, gradient.to(_state_type(weight)), self.state[weight], scalars, measures)

    @torch.no_grad()
    def renew_bases(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            if sides := _sides(weight):
                momentum = _out_of_bases((state := self.state[weight])["exp_avg"], state)
                for side in sides:
                    self._renew_basis(state, side)
                state["exp_avg"].copy_(_into_bases(momentum, state))

    def _update(self, group: dict[str, Any], step: int, weights: list[Tensor], earlier: Programs) -> None:
        states, (scalars, measures, renews) = [self.state[weight] for weight in weights], _turn(group, step)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if (program := self._program(weights, states, earlier)) is not None and all(map(is_ordinary, gradients)):
            program(gradients, scalars, measures=measures)
            torch.autograd.graph.increment_version(weights)
        else:
            self.move(weights, gradients, scalars, measures)
        if renews:
            self.renew_bases(weights)

    def _program(self, weights: list[Tensor], states: list[State], earlier: Programs) -> Step | None:
        """Return the native step, if these tensors have one. It lasts until one of them is replaced."""
        if not weights[0].is_cpu:
            return None
        tensors = [*weights, *(value for state in states for value in state.values())]
        addresses = tuple([tensor.data_ptr() for tensor in tensors])
        if addresses not in earlier and not all(map(is_ordinary, tensors)):
            return None
        return self._programs.setdefault(addresses, earlier.get(addresses) or Step(weights, states))

    def _renew_basis(self, state: State, side: int) -> None:
        """Update one side's eigenbasis: exactly the first time, and then by a step of the power method."""
        lower, earlier = state[COVARIANCES[side]].tril().nan_to_num_(0, 0, 0), state.get(BASES[side])
        covariance = (lower + lower.T).div_(lower.diagonal().mean().clamp(min=1e-30))
        covariance.diagonal().mul_(0.5).add_(1e-6)
        squares = state["exp_avg_sq"]
        if earlier is None:
            basis = torch.linalg.eigh(covariance.double())[1].flip(1).to(covariance.dtype).contiguous()
            self._share(basis)
            squares.copy_(squares @ basis.square() if side else basis.square().T @ squares)
            state[BASES[side]] = basis
        else:
            product = earlier.T @ covariance  # Transposed, as LAPACK stores it.
            order = (earlier.T * product).sum(1).argsort(descending=True, stable=True)
            earlier.copy_(torch.linalg.qr(product.index_select(0, order).T)[0])
            self._share(order, earlier)
            squares.copy_(squares.index_select(side, order))

    def _share(self, *tensors: Tensor) -> None:
        if self._agree is not None:
            for tensor in tensors:
                self._agree(tensor)


def as_adamw(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return an optimiser's state dict as one from which AdamW can carry on."""

    def plain(state: State) -> State:
        squared = {name: state[name].square() for name in BASES if name in state}
        moments = {"exp_avg": _out_of_bases(state["exp_avg"], state)}
        moments["exp_avg_sq"] = _out_of_bases(state["exp_avg_sq"], squared)
        return {"step": state["step"], **moments}

    states = state_dict["state"].items()
    return state_dict | {"state": {key: plain(each) if each.keys() & COVARIANCES else each for key, each in states}}


def _turn(group: dict[str, Any], step: int) -> Turn:
    (beta1, beta2), rate = group["betas"], float(group["lr"])
    beta2 **= (batches := group.get("batches", 1.0))
    correction = math.sqrt(1 - beta2**step)
    scaled = group["eps"] * correction, -rate * correction / (1 - beta1**step), 1 - rate * group["weight_decay"]
    interval = _steps_between_bases(step) // (2 if batches > 1 else 1)
    measures = step <= _FIRST_BASIS or step % (interval // _COVARIANCES_TO_A_BASIS) == 0
    return Turn(
        Scalars(beta1, beta2, *scaled, _COVARIANCE_DECAY), measures, step == _FIRST_BASIS or not step % interval
    )


def _step(weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, measures: bool | Tensor) -> None:
    rotated = _into_bases(gradient, state)
    state["exp_avg"].lerp_(rotated, 1 - scalars.beta1)
    state["exp_avg_sq"].lerp_(rotated.square(), 1 - scalars.beta2)
    change = _out_of_bases(state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(scalars.eps), state)
    weight.mul_(scalars.kept).add_(change.mul_(scalars.rate))
    for side in () if measures is False else _sides(weight):
        rows, covariance = gradient.T if side else gradient, state[COVARIANCES[side]]
        covariance.mul_(1 - measures * (1 - scalars.covariance_decay)).addmm_(rows * measures, rows.T)


def _steps_between_bases(step: int) -> int:
    """The eigenvectors settle as training goes on, so the interval doubles each time that the steps quadruple."""
    return min(_SHORTEST_INTERVAL << int(math.log(max(step / _SHORTEST_INTERVAL, 1), 4)), _LONGEST_INTERVAL)


def _sides(weight: Tensor) -> list[int]:
    if weight.ndim != 2 or weight.numel() > _MOST_WEIGHTS:
        return []
    return [side for side, length in enumerate(weight.shape) if 1 < length <= _LONGEST_SIDE]


def _state_type(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _into_bases(matrix: Tensor, state: State) -> Tensor:
    rows, columns = map(state.get, BASES)
    matrix = matrix if rows is None else rows.T @ matrix
    return matrix if columns is None else matrix @ columns


def _out_of_bases(matrix: Tensor, state: State) -> Tensor:
    rows, columns = map(state.get, BASES)
    matrix = matrix if rows is None else rows @ matrix
    return matrix if columns is None else matrix @ columns.T
