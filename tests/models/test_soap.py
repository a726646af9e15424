"""SOAP, against torch's AdamW and against the method as its paper states it."""

import copy

import numpy as np
import pytest
import torch

from lightning_kan import KANClassifier
from lightning_kan.models.soap import SOAP, as_adamw
from tests import toys

pytestmark = pytest.mark.timeout(180)

OPTIONS = {"lr": 0.05, "betas": (0.9, 0.99), "weight_decay": 0.1}


def stepped(optimizer, gradients):
    (weight,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        weight.grad = gradient.to(weight.dtype)
        optimizer.step()
    return weight.detach().clone()


def on_ones(kind, shape, dtype=torch.float64):
    return kind([torch.ones(shape, dtype=dtype, requires_grad=True)], **OPTIONS)


@pytest.mark.parametrize("shape", [(7,), (513, 513), (1, 600)])
def test_what_is_no_matrix_or_is_too_large_gets_adamws_step(shape):
    gradients = torch.randn(22, *shape)
    ours, theirs = (stepped(on_ones(kind, shape), gradients) for kind in (SOAP, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs)


def test_a_step_is_adams_in_the_eigenbasis_of_the_gradients_covariances():
    gradients = np.random.default_rng(0).normal(size=(6, 4, 3))
    optimizer = on_ones(SOAP, (4, 3))
    before = stepped(optimizer, torch.from_numpy(gradients[:5])).numpy()
    first, last, ages = gradients[:5], gradients[5], np.arange(5)[::-1]
    left = np.linalg.eigh(np.einsum("t,tik,tjk->ij", 0.95**ages, first, first))[1]
    right = np.linalg.eigh(np.einsum("t,tki,tkj->ij", 0.95**ages, first, first))[1]
    mean = left.T @ (np.tensordot(0.1 * 0.9 ** (ages + 1), first, 1) + 0.1 * last) @ right
    squares = left.T**2 @ np.tensordot(0.01 * 0.99 ** (ages + 1), first**2, 1) @ right**2
    squares += 0.01 * (left.T @ last @ right) ** 2
    change = left @ (mean / (1 - 0.9**6) / np.sqrt(squares / (1 - 0.99**6))) @ right.T
    after = stepped(optimizer, [torch.from_numpy(last)])
    np.testing.assert_allclose(after, before * (1 - 0.05 * 0.1) - 0.05 * change, atol=1e-6)


def test_a_step_on_several_batches_forgets_the_second_moment_over_as_many_rows():
    gradients, ours, theirs = torch.randn(22, 7), on_ones(SOAP, (7,)), on_ones(torch.optim.AdamW, (7,))
    ours.param_groups[0]["batches"], theirs.param_groups[0]["betas"] = 5.0, (0.9, 0.99**5)
    torch.testing.assert_close(stepped(ours, gradients), stepped(theirs, gradients))


def test_it_fits_correlated_columns_sooner_than_adamw():
    rotation, sizes = torch.linalg.qr(torch.randn(16, 16))[0], torch.logspace(0, -2, 16)
    x = (torch.randn(4000, 16) * sizes) @ rotation
    y, losses = x @ ((torch.randn(8, 16) / sizes.sqrt()) @ rotation).T, []
    for kind in (SOAP, torch.optim.AdamW):
        optimizer = kind([weight := torch.zeros(8, 16, requires_grad=True)], **OPTIONS | {"weight_decay": 0})
        for step, batch in enumerate(torch.randint(4000, (300, 32))):
            optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 300)
            optimizer.zero_grad()
            (x[batch] @ weight.T - y[batch]).square().mean().backward()
            optimizer.step()
        losses.append((x @ weight.T - y).square().mean().item())
    assert losses[0] < 0.8 * losses[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_takes_the_very_same_steps(dtype):
    gradients, whole, resumed = torch.randn(50, 6, 5), on_ones(SOAP, (6, 5), dtype), on_ones(SOAP, (6, 5), dtype)
    resumed.param_groups[0]["params"][0].data.copy_(stepped(whole, gradients[:25]))
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    assert torch.equal(stepped(resumed, gradients[25:]), stepped(whole, gradients[25:]))


def test_the_momentum_carries_over_to_adamw():
    gradients, soap, adamw = torch.randn(45, 6, 5), on_ones(SOAP, (6, 5)), on_ones(torch.optim.AdamW, (6, 5))
    for optimizer in (soap, adamw):
        stepped(optimizer, gradients)
    ours, theirs = as_adamw(soap.state_dict())["state"][0], adamw.state_dict()["state"][0]
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours["exp_avg"], theirs["exp_avg"])
    assert ours["exp_avg_sq"].sum() == pytest.approx(theirs["exp_avg_sq"].sum())


def test_gradients_of_zero_or_nan_do_not_stop_it():
    assert stepped(on_ones(SOAP, (3, 3)), torch.zeros(21, 3, 3)).isfinite().all()
    assert stepped(on_ones(SOAP, (3, 3)), torch.full((21, 3, 3), torch.nan)).isnan().all()


@pytest.mark.parametrize(("first", "second"), [("soap", "adamw"), ("adamw", "soap")])
def test_a_fit_resumes_with_the_other_optimiser(tmp_path, first, second):
    (trainer := toys.trainer(max_steps=10)).fit(KANClassifier([4], optimizer=first), toys.loader())
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    model = KANClassifier([4], optimizer=second)
    (trainer := toys.trainer(max_steps=40)).fit(model, toys.loader(), ckpt_path=path)
    state = trainer.optimizers[0].state[model.network.first.lines.weight]
    assert (int(state["step"]), "row_basis" in state) == (40, second == "soap")
    assert toys.sklearn_aupr(model, *toys.rows(seed=1)) > 0.7
