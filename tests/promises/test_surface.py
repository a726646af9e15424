"""A program that is written against a release keeps working in every later one."""

import pytest

from tests.promises import surface


@pytest.fixture(scope="module")
def listings():
    return surface.LISTING.read_text().splitlines(), surface.listing()


def test_nothing_that_was_listed_is_broken(listings):
    assert surface.breaks(*listings) == []


def test_nothing_is_public_by_accident(listings):
    listed, present = listings
    assert present == listed, "make it private, or promise it: python -m tests.promises.surface"


@pytest.mark.parametrize(
    ("new", "keeps_working"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=0, b=1, c=2, *, d=3)", True),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1, *, see=2)", False),
        ("f", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_break_is_told_from_an_addition(new, keeps_working):
    assert (surface.breaks(["f(a, b=1, *, c=2)"], [new]) == []) == keeps_working


def test_a_new_duty_for_a_subclass_is_a_break():
    old, duty = ["Engine(data)"], f"Engine {surface.OBLIGES} validate"
    assert surface.breaks(old, [*old, duty]) == [f"now {duty}"]
    assert surface.breaks([*old, duty], old) == []
