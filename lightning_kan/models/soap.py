"""SOAP (Vyas et al., 2024): AdamW in the eigenbasis of each weight matrix's gradient covariances.

Neighbouring Gaussians overlap, so a KAN's gradients are strongly correlated, and its matrices are small enough for
their eigenvectors to be cheap.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_LONGEST_SIDE, _MOST_WEIGHTS = 512, 1 << 21
_FIRST_BASIS, _STEPS_BETWEEN_BASES = 5, 20
_STEPS_BETWEEN_COVARIANCES, _COVARIANCE_DECAY = 2, 0.95
_COVARIANCES, _BASES = ("row_covariance", "column_covariance"), ("row_basis", "column_basis")

State = dict[str, Any]


class SOAP(torch.optim.AdamW):
    """The SOAP optimiser. It preconditions each side of up to 512 entries, in a matrix of up to two million.

    Any other parameter gets AdamW's own step. The state is AdamW's, in at least float32 and in the present bases, plus
    the covariances and bases. So it carries on from AdamW's state, and `as_adamw` gives the way back.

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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_agree": self._agree}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state in at least float32. Torch's own would round it to the type of half-precision weights."""
        super().load_state_dict(state_dict)
        for group, stored in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, number in zip(group["params"], stored["params"], strict=True):
                for name, value in state_dict["state"].get(number, {}).items():
                    place = ("cpu", torch.float32) if name == "step" else (weight.device, _state_type(weight))
                    self.state[weight][name] = value.to(*place, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad.to(_state_type(weight)), group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
        step, rotated = int(state["step"].add_(1)), _into_bases(gradient, state)
        state["exp_avg"].lerp_(rotated, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        correction = math.sqrt(1 - beta2**step)
        change = _out_of_bases(state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(group["eps"] * correction), state)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(change, alpha=-group["lr"] * correction / (1 - beta1**step))

        if weight.ndim != 2 or weight.numel() > _MOST_WEIGHTS:
            return
        sides = [side for side, length in enumerate(weight.shape) if 1 < length <= _LONGEST_SIDE]
        if step <= _FIRST_BASIS or step % _STEPS_BETWEEN_COVARIANCES == 0:
            for side in sides:
                rows = gradient.T if side else gradient
                if _COVARIANCES[side] not in state:
                    state[_COVARIANCES[side]] = rows.new_zeros(len(rows), len(rows))
                state[_COVARIANCES[side]].addmm_(rows, rows.T, beta=_COVARIANCE_DECAY)
        if sides and (step == _FIRST_BASIS or step % _STEPS_BETWEEN_BASES == 0):
            momentum = _out_of_bases(state["exp_avg"], state)
            for side in sides:
                self._renew_basis(state, side)
            state["exp_avg"] = _into_bases(momentum, state)

    def _renew_basis(self, state: State, side: int) -> None:
        """Update one side's eigenbasis: exactly the first time, and then by a step of the power method."""
        covariance, earlier = state[_COVARIANCES[side]].nan_to_num(0, 0, 0), state.get(_BASES[side])
        covariance = covariance / covariance.diagonal().mean().clamp(min=1e-30)
        covariance.diagonal().add_(1e-6)
        if earlier is None:
            basis = torch.linalg.eigh(covariance.double())[1].flip(1).to(covariance.dtype).contiguous()
            self._share(basis)
            squares = state["exp_avg_sq"]
            state["exp_avg_sq"] = squares @ basis.square() if side else basis.square().T @ squares
        else:
            product = covariance @ earlier
            order = (earlier * product).sum(0).argsort(descending=True, stable=True)
            basis = torch.linalg.qr(product[:, order])[0].contiguous()
            self._share(order, basis)
            state["exp_avg_sq"] = state["exp_avg_sq"].index_select(side, order)
        state[_BASES[side]] = basis

    def _share(self, *tensors: Tensor) -> None:
        if self._agree is not None:
            for tensor in tensors:
                self._agree(tensor)


def as_adamw(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return an optimiser's state dict as one from which AdamW can carry on."""

    def plain(state: State) -> State:
        squared = {name: state[name].square() for name in _BASES if name in state}
        moments = {"exp_avg": _out_of_bases(state["exp_avg"], state)}
        moments["exp_avg_sq"] = _out_of_bases(state["exp_avg_sq"], squared)
        return {"step": state["step"], **moments}

    states = state_dict["state"].items()
    return state_dict | {"state": {key: plain(each) if each.keys() & _COVARIANCES else each for key, each in states}}


def _state_type(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _into_bases(matrix: Tensor, state: State) -> Tensor:
    rows, columns = map(state.get, _BASES)
    matrix = matrix if rows is None else rows.T @ matrix
    return matrix if columns is None else matrix @ columns


def _out_of_bases(matrix: Tensor, state: State) -> Tensor:
    rows, columns = map(state.get, _BASES)
    matrix = matrix if rows is None else rows @ matrix
    return matrix if columns is None else matrix @ columns.T
