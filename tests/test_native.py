"""The native kernels' functions, products and cache."""

import itertools
import random
import sys

import pytest
import torch

from lightning_kan._native import compiler, functions
from lightning_kan._native.language import Floats, Int, Kernel, exact_runs
from lightning_kan._native.products import multiply
from lightning_kan._native.program import Program

pytestmark = pytest.mark.timeout(120)

ALL = torch.cat([torch.linspace(-50, 50, 10001), torch.logspace(-30, 30, 601), torch.tensor([torch.nan])])
EXACT = {
    functions.sigmoid: (torch.sigmoid, ALL),
    functions.tanh: (torch.tanh, ALL),
    functions.log1p: (torch.log1p, ALL.abs()),
    functions.sine: (lambda turns: (2 * torch.pi * turns).sin(), torch.linspace(-2, 2, 1001)),
}


@Kernel
def apply(y: Floats, x: Floats, count: Int) -> None:
    for number, function in enumerate(EXACT):
        for at in exact_runs(count):
            (y + count * number)[at] = function(x[at])


def applied(x):
    program, y = Program(), torch.empty(len(EXACT), len(x))
    program.task()
    program.add(apply, y, x, len(x))
    program.run()
    return dict(zip(EXACT, y, strict=True))


@pytest.mark.parametrize("function", EXACT)
def test_a_function_has_the_precision_of_float32(function):
    exact, x = EXACT[function]
    torch.testing.assert_close(applied(x)[function], exact(x.double()).float(), rtol=3e-7, atol=3e-7, equal_nan=True)


def test_a_product_of_any_shape_and_layout_writes_its_result_and_nothing_else():
    sizes = random.Random(0)
    for flip_a, flip_b, keep in [*itertools.product((False, True), (False, True), (0.0, 0.5))] * 25:
        rows, columns, depth = sizes.choices([1, 2, 7, 8, 16, 33, 64, 70, 300], k=3)
        a = torch.randn(depth, rows).T if flip_a else torch.randn(rows, depth)
        b = torch.randn(columns, depth).T if flip_b else torch.randn(depth, columns)
        c = torch.randn(rows + 1, columns + 1)
        expected = c.clone()
        expected[:-1, :-1] = 2 * a.double() @ b.double() + keep * c[:-1, :-1]
        c[:-1, :-1] += 0 if keep else torch.nan
        (program := Program()).task()
        multiply(program, *map(program.view, (c[:-1, :-1], a, b)), 2.0, keep)
        program.run()
        torch.testing.assert_close(c, expected, rtol=0, atol=1e-3)


def test_stored_code_is_used_unless_it_is_damaged(tmp_path, monkeypatch):
    def loaded():
        library = compiler._library.__wrapped__(sys.modules[__name__])
        assert library.get_function_address(apply.name)
        (file,) = tmp_path.rglob("*.o")
        return file, file.stat().st_ino

    monkeypatch.setattr("sys.pycache_prefix", str(tmp_path))
    file, first = loaded()
    whole = file.read_bytes()
    assert loaded() == (file, first)
    file.write_bytes(whole[:-100] + bytes(100))
    assert loaded()[0].read_bytes() == whole
