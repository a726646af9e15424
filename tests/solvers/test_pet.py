import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
import torch

from lightning_kan.data import DataError, ScanDataModule
from lightning_kan.solvers import PET
from lightning_kan.solvers.pet import phantom, ring_system, simulate
from tests.solvers.cases import fit, stepped

pytestmark = pytest.mark.timeout(120)
COUNTS, TRUTH = simulate(phantom(12) + 0.05, 30, 3e4)
SYSTEM = ring_system(12, 30).astype(float)


def roughness(image, penalty, smoothing=0.0):
    squares = np.diff(image, axis=0, append=image[-1:]) ** 2 + np.diff(image, axis=1, append=image[:, -1:]) ** 2
    return np.sqrt(squares + smoothing**2).sum() if penalty == "tv" else squares.sum() / 2


def test_the_ring_holds_the_length_of_each_line_in_each_pixel():
    system, radius = ring_system((4, 6), 9).toarray(), np.hypot(2, 3)
    angles = 2 * np.pi * (np.arange(9) + 0.5) / 9
    places = radius * np.exp(1j * angles)
    for row, (i, j) in enumerate(zip(*np.triu_indices(9, 1), strict=True)):
        points = places[i] + (np.arange(20_000) + 0.5) / 20_000 * (places[j] - places[i])
        hits = np.histogram2d(-points.imag, points.real, (4, 6), [(-2, 2), (-3, 3)])[0]
        np.testing.assert_allclose(system[row], hits.ravel() * abs(places[j] - places[i]) / 20_000, atol=1e-3)
    np.testing.assert_array_equal(ring_system((4, 6), 9, slice(1, None, 3)).toarray(), system[1::3])


def test_without_acceleration_it_is_mlem():
    image = np.full(144, COUNTS.sum() / SYSTEM.sum())
    for _ in range(5):
        image *= SYSTEM.T @ (COUNTS / np.maximum(SYSTEM @ image, 1e-300)) / SYSTEM.sum(0)
    np.testing.assert_allclose(fit(PET(12, accelerate=False), COUNTS, max_steps=5).image.ravel(), image, rtol=1e-9)
    assert fit(PET(12), COUNTS, max_steps=25).objective < fit(PET(12, accelerate=False), COUNTS, max_steps=75).objective


@pytest.mark.parametrize(
    ("penalty", "strength"), [("none", 0), ("quadratic", 0.01), ("quadratic", 30), ("tv", 0.1), ("tv", 10)]
)
def test_it_reaches_the_minimum_that_scipy_finds(penalty, strength):
    def objective(image, smoothing=0.0):
        likelihood = scipy.stats.poisson.logpmf(COUNTS, SYSTEM @ image.ravel() + 0.5).sum()
        return strength * roughness(image.reshape(12, 12), penalty, smoothing) - likelihood

    system, counts = torch.from_numpy(SYSTEM.toarray()), torch.from_numpy(COUNTS)

    def with_gradient(flat, smoothing):
        x = torch.tensor(flat.reshape(12, 12), requires_grad=True)
        means, squares = (
            system @ x.ravel() + 0.5,
            x.diff(1, 0, append=x[-1:]) ** 2 + x.diff(1, 1, append=x[:, -1:]) ** 2,
        )
        rough = (squares + smoothing**2).sqrt().sum() if penalty == "tv" else squares.sum() / 2
        (value := (means - counts * means.log()).sum() + strength * rough).backward()
        return value.item(), x.grad.ravel().numpy()

    best = TRUTH.ravel()
    for smoothing in (0.1, 1e-3) if penalty == "tv" else (0,):
        options = {
            "jac": True,
            "bounds": [(0, None)] * 144,
            "method": "L-BFGS-B",
            "tol": 1e-14,
            "options": {"maxiter": 1000},
        }
        best = scipy.optimize.minimize(with_gradient, best, (smoothing,), **options).x
    solver = fit(
        PET(12, penalty=penalty, regularization=strength, tolerance=1e-7), ScanDataModule(COUNTS, background=0.5)
    )
    assert solver.objective == pytest.approx(objective(solver.image.numpy()), rel=1e-9)
    assert solver.objective <= objective(best) * (1 + 3e-5)


@pytest.mark.parametrize("penalty", ["none", "quadratic", "tv"])
def test_empty_bins_an_unseen_pixel_and_a_blind_detector_give_a_finite_image(penalty, caplog):
    system = SYSTEM.toarray()
    system[:, 50], system[:29] = 0, 0
    solver = fit(PET(penalty=penalty), ScanDataModule(COUNTS, system=scipy.sparse.csr_array(system)))
    assert solver.image.isfinite().all()
    assert (solver.image.ravel()[50] == 0) == (penalty == "none")
    assert f"{COUNTS[:29].sum()} counts are left out" in caplog.text
    nothing = fit(PET(12, penalty=penalty), 0 * COUNTS)
    assert nothing.objective == nothing.image.abs().max() == 0


def test_a_ring_equals_its_own_matrix_on_any_ranks_and_in_any_units():
    square = np.zeros((30, 30))
    square[np.triu_indices(30, 1)] = COUNTS
    expected = stepped(PET(12), COUNTS, 10).image
    torch.testing.assert_close(stepped(PET(12), square + square.T, 10, 3).image, expected)
    torch.testing.assert_close(
        stepped(PET(), ScanDataModule(COUNTS, system=SYSTEM * 1e-9), 10, 2, kernels=False).image / 1e9, expected
    )
    assert np.corrcoef(expected.ravel(), TRUTH.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("size", "data", "complaint"),
    [
        (12, ScanDataModule(COUNTS[1:]), "434 counts, which is not one for each pair"),
        (12, ScanDataModule(-COUNTS), r"bin \d+ of the counts, counted from 0, is -"),
        (12, ScanDataModule(np.arange(9).reshape(3, 3)), "not symmetric"),
        (12, ScanDataModule(COUNTS, background=[1, 2]), "background has 2 values"),
        (12, ScanDataModule(COUNTS, system=SYSTEM.T), "a row for each count"),
        (11, ScanDataModule(COUNTS, system=SYSTEM), r"shaped \(11, 11\), but"),
        (None, ScanDataModule(COUNTS, system=SYSTEM[:, 1:]), "no square"),
    ],
)
def test_mistakes_are_named(size, data, complaint):
    with pytest.raises(DataError, match=complaint):
        fit(PET(size), data)
