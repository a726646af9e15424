"""DistMatrix against plain torch, over seeded shapes, splits, shares, layouts and types."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from torch.testing import assert_close

from lightning_kan.matrix import DistMatrix, partitioned
from tests.ranks import on_ranks, outcomes

pytestmark = [pytest.mark.timeout(120), pytest.mark.parametrize("ranks", [1, 2, 3])]
SPLITS = ("rows", "columns")
KINDS = [*itertools.product(SPLITS, (False, True))]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(partitioned, "BLOCK_VALUES", 20)


class Draws:
    """The same draws on every rank."""

    def __init__(self, seed, communicator):
        self.random, self.communicator = random.Random(seed), communicator
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = (torch.float32, torch.float64)[seed % 2]

    def sizes(self, count):
        return [self.random.randint(2, 7) for _ in range(count)]

    def counts(self, total):
        cuts = sorted(self.random.randint(0, total) for _ in range(self.communicator.size - 1))
        return [b - a for a, b in itertools.pairwise([0, *cuts, total])]

    def whole(self, shape, sparse=False):
        values = torch.randn(shape, generator=self.generator, dtype=self.dtype)
        return values * (torch.rand(shape, generator=self.generator) < 0.4) if sparse else values

    def matrix(self, shape, split, sparse):
        whole, source = self.whole(shape, sparse), self.random.randrange(self.communicator.size)
        given = (whole.to_sparse() if sparse else whole.clone()) if self.communicator.rank == source else None
        counts = self.counts(shape[split == "columns"])
        return whole, DistMatrix.scatter(given, split, source=source, counts=counts, communicator=self.communicator)


def for_seeds(ranks, check, seeds=6):
    on_ranks(ranks, lambda communicator: [check(Draws(seed, communicator)) for seed in range(seeds)])


def same(result, expected):
    whole = result.gather() if isinstance(result, DistMatrix) else result
    assert_close(whole.to_dense(), expected, equal_nan=True)


def test_it_moves_without_changing(ranks):
    def check(draws):
        for (split, sparse), other in itertools.product(KINDS, SPLITS):
            whole, matrix = draws.matrix(draws.sizes(2), split, sparse)
            assert (matrix.shape, matrix.is_sparse) == (whole.shape, sparse)
            assert matrix.communicator is draws.communicator
            own = whole[matrix.part] if split == "rows" else whole[:, matrix.part]
            same(matrix.to_dense().local, own)
            same(DistMatrix(matrix.local, split, draws.communicator), whole)
            same(matrix.T, whole.T)
            counts = draws.counts(whole.shape[other == "columns"])
            moved = matrix.resplit(other, counts)
            assert (moved.split, moved.counts, moved.is_sparse) == (other, counts, sparse)
            same(moved, whole)
            gathered = matrix.gather(to=ranks - 1)
            assert (gathered is None) == (draws.communicator.rank != ranks - 1)
            if gathered is not None:
                same(gathered, whole)

    for_seeds(ranks, check)


def test_arithmetic_broadcasts(ranks):
    def check(draws):
        rows, columns = draws.sizes(2)
        for split, operation in itertools.product(SPLITS, (operator.add, operator.sub, operator.mul, operator.truediv)):
            whole, matrix = draws.matrix((rows, columns), split, False)
            for shape in ((rows, columns), (1, columns), (rows, 1), (1, 1), (columns,), ()):
                other = draws.whole(shape)
                same(operation(matrix, other), operation(whole, other))
                same(operation(other, matrix), operation(other, whole))
                if len(shape) == 2:
                    other, split_other = draws.matrix(shape, draws.random.choice(SPLITS), False)
                    same(operation(matrix, split_other), operation(whole, other))
                    same(operation(split_other, matrix), operation(other, whole))
            same(operation(2, matrix), operation(2, whole))
            same(operation(whole.numpy(), matrix), operation(whole, whole))
        same(2**matrix - abs(-matrix) ** 1.5, 2**whole - whole.abs() ** 1.5)
        same(torch.clamp(torch.exp(matrix), max=2), whole.exp().clamp(max=2))
        total = whole.clone()
        total += matrix
        same(total, 2 * whole)
        same(torch.maximum(matrix, torch.tensor(0.1)), whole.clamp(min=0.1))

    for_seeds(ranks, check, 3)


def test_sparse_arithmetic_stays_sparse_or_says_why_not(ranks):
    def check(draws):
        shape = draws.sizes(2)
        for split, other_split in itertools.product(SPLITS, SPLITS):
            (a, first), (b, second) = draws.matrix(shape, split, True), draws.matrix(shape, other_split, True)
            scales = draws.whole(shape[1:])
            for result, expected in (
                (first + second, a + b),
                (first - second, a - b),
                (first * second, a * b),
                (3 * first / 2, 1.5 * a),
                (scales * first / scales.abs(), a * scales.sign()),
                (torch.tanh(first) ** 2, a.tanh() ** 2),
            ):
                assert result.is_sparse
                same(result, expected)
            same(first + second.to_dense(), a + b)
            for fills in (lambda m: m + 1, torch.exp, lambda m: m / m, lambda m: m - m.mean(0)):
                with pytest.raises(ValueError, match="to_dense"):
                    fills(first)

    for_seeds(ranks, check, 3)


def test_reductions_running_sums_and_diagonals(ranks):
    def check(draws):
        for split, sparse in KINDS:
            whole, matrix = draws.matrix(draws.sizes(2), split, sparse)
            for name, dim in itertools.product(("sum", "mean", "var", "std", "amax", "amin", "norm"), (None, 0, -1)):
                keepdim = draws.random.random() < 0.5
                expected = getattr(whole, name)(dim=(0, 1) if dim is None else dim, keepdim=keepdim)
                same(getattr(matrix, name)(dim, keepdim), expected)
            for dim in (0, 1):
                same(matrix.cumsum(dim), whole.cumsum(dim))
            for offset in (-9, -1, 0, 2):
                same(matrix.diagonal(offset), whole.diagonal(offset))
            values, filled = draws.whole((min(whole.shape),)), whole.clone()
            filled.diagonal().copy_(values)
            same(matrix.to_dense().fill_diagonal_(values), filled)

    for_seeds(ranks, check)


def test_a_large_offset_spoils_no_variance_or_distance_and_a_nan_is_not_dropped(ranks):
    whole = torch.arange(90.0).reshape(30, 3) + 1e6

    def work(communicator):
        matrix = DistMatrix.scatter(whole.clone(), communicator=communicator)
        same(matrix.var(0), whole.double().var(0).float())
        same(matrix.cdist(), torch.cdist(whole.double() - 1e6, whole.double() - 1e6).float())
        if communicator.rank == ranks - 1:
            matrix.local[0, 1] = math.nan
        assert matrix.amax(0).isnan().tolist() == [False, True, False]

    on_ranks(ranks, work)


def test_products_of_every_pairing(ranks):
    def check(draws):
        rows, inner, columns = draws.sizes(3)
        for left_kind, right_kind in itertools.product(KINDS, KINDS):
            (a, left), (b, right) = draws.matrix((rows, inner), *left_kind), draws.matrix((inner, columns), *right_kind)
            product = left @ right
            assert isinstance(product, torch.Tensor) == ((left.split, right.split) == ("columns", "rows"))
            same(product, a @ b)
            same(left @ (b.to_sparse() if right.is_sparse else b), a @ b)
            same((a.to_sparse() if left.is_sparse else a) @ right, a @ b)
            same(left @ b[:, 0], a @ b[:, 0])
            same(a[0] @ right, a[0] @ b)
            for split in SPLITS:
                asked = left.matmul(right, split)
                assert asked.split == split
                same(asked, a @ b)
            p = draws.random.choice([1.0, 2.0])
            same(left.cdist(right.T, p), torch.cdist(a, b.T, p))
            same(left.cdist(b.T), torch.cdist(a, b.T))

    for_seeds(ranks, check, 2)


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_random_matrices_depend_on_the_seed_alone(ranks, distribution):
    options = {"distribution": distribution, "dtype": torch.float64}
    alone = DistMatrix.random((200, 101), seed=3, **options).gather()

    def work(communicator):
        for split in SPLITS:
            matrix = DistMatrix.random((200, 101), split, seed=3, communicator=communicator, **options)
            assert torch.equal(matrix.gather(), alone)

    on_ranks(ranks, work)
    other = DistMatrix.random((200, 101), seed=4, **options).gather()
    assert scipy.stats.kstest(alone.flatten(), {"normal": "norm"}.get(distribution, distribution)).pvalue > 0.01
    for a, b in ((alone, other), (alone[1:], alone[:-1]), (alone[:, 1:], alone[:, :-1]), (alone[:101].T, alone[:101])):
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.05


def test_each_rank_loads_its_own_part(ranks, tmp_path):
    whole = np.arange(35.0).reshape(7, 5) % 3
    np.save(tmp_path / "c.npy", whole)
    np.save(tmp_path / "f.npy", np.asfortranarray(whole))
    scipy.sparse.save_npz(tmp_path / "s.npz", scipy.sparse.csr_array(whole))

    def work(communicator):
        for name, split in itertools.product(("c.npy", "f.npy", "s.npz"), SPLITS):
            matrix = DistMatrix.load(tmp_path / name, split, communicator=communicator)
            assert matrix.is_sparse == (name == "s.npz")
            assert max(matrix.counts) == math.ceil(whole.shape[split == "columns"] / ranks)
            same(matrix, torch.from_numpy(whole))

    on_ranks(ranks, work)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (np.asarray, "never gathered silently"),
        (torch.sort, "torch.sort does not take"),
        (lambda m: torch.ones(4, 3).add_(m), "torch.add_ does not take"),
        (lambda m: DistMatrix.load("x.npy", dtype=torch.int8), "give torch.float32"),
        (lambda m: m @ m, r"shaped \(4, 3\) by one shaped \(4, 3\)"),
        (lambda m: m + torch.ones(4), r"\(4, 3\) and \(4,\) do not broadcast"),
        (lambda m: m @ torch.ones(3, dtype=torch.float64), "convert one"),
        (lambda m: m.resplit("rows", [1]), "add up to 4"),
        (lambda m: m.sum(2), "only 0 and 1"),
    ],
)
def test_mistakes_are_named(ranks, mistake, message):
    def work(communicator):
        with pytest.raises((TypeError, ValueError), match=message):
            mistake(DistMatrix.scatter(torch.ones(4, 3), communicator=communicator))

    on_ranks(ranks, work)


def test_one_ranks_bad_share_is_refused_on_all(ranks):
    def work(communicator):
        DistMatrix(torch.ones(2) if communicator.rank == ranks - 1 else torch.ones(2, 2), "rows", communicator)

    assert {str(error) for error in outcomes(ranks, work)} == {
        "give a matrix of float32 or float64; got torch.float32 shaped (2,)"
    }
