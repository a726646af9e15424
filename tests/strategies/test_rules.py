import numpy as np
import pytest

from lightning_kan._distributed.exchange.rules import RULES, EnsembleAverage, RunningAverage


def vector(*values):
    array = np.array(values, dtype=np.float32)
    array.flags.writeable = False
    return array


def test_running_halves_the_distance_to_each_arrival():
    rule = RunningAverage(vector(0, 8), workers=2)
    assert rule.merge(0, vector(4, 0), None) is None
    assert rule.weights.tolist() == [2, 4]
    rule.merge(0, vector(4, 0), None)
    assert rule.weights.tolist() == [3, 2]


@pytest.mark.parametrize("kind", RULES.values())
def test_with_one_live_worker_the_server_takes_its_weights_unchanged(kind):
    rule = kind(vector(0), workers=2)
    rule.lose(1)
    assert rule.merge(0, vector(7), vector(1)) is None
    assert rule.weights.tolist() == [7]


def test_the_last_worker_running_does_not_overwrite_those_that_finished():
    rule = RunningAverage(vector(0), workers=2)
    rule.merge(1, vector(16), None)
    rule.finish(1)
    rule.merge(0, vector(2), None)
    assert rule.weights.tolist() == [5]
    rule.merge(0, vector(6), None)
    assert rule.weights.tolist() == [6]


def test_ensemble_averages_the_latest_of_each_live_worker():
    rule = EnsembleAverage(vector(100), workers=4)
    rule.merge(0, vector(50), vector(50))
    rule.merge(1, vector(3), vector(30))
    rule.merge(2, vector(6), vector(60))
    assert rule.merge(0, vector(0), vector(0)).tolist() == pytest.approx([30])
    assert rule.weights.tolist() == pytest.approx([3])
    rule.lose(1)
    rule.finish(2)
    assert rule.merge(0, vector(2), vector(5)) is None
    assert rule.weights.tolist() == [4]


def test_the_ensemble_keeps_to_the_exact_mean_and_soon_forgets_a_huge_gradient():
    random, rule, latest = np.random.default_rng(0), EnsembleAverage(vector(0), workers=5), {}
    for arrival in range(500):
        weights, gradient = (vector(*random.normal(size=20)) for _ in range(2))
        latest[rank := (arrival + (random.random() < 0.3)) % 5] = weights, gradient
        reply = rule.merge(rank, weights, gradient * np.float32(1e20 if arrival == 100 else 1))
        expected = np.mean([*latest.values()], 0, np.float64)
        np.testing.assert_allclose(rule.weights, expected[0], atol=1e-6)
        if len(latest) > 1 and not 100 <= arrival < 125:
            np.testing.assert_allclose(reply, expected[1], atol=1e-6)


def test_a_silent_worker_does_not_hold_the_ensemble_at_its_old_weights():
    rule = EnsembleAverage(vector(0), workers=2)
    rule.merge(1, vector(0), vector(0))
    for _ in range(8):
        assert rule.merge(0, vector(10), vector(2)).tolist() == [1]
        assert rule.weights.tolist() == [5]
    assert rule.merge(0, vector(10), vector(2)) is None
    assert rule.weights.tolist() == [10]
    rule.merge(1, vector(4), None)
    assert rule.weights.tolist() == [7]


@pytest.mark.parametrize("kind", RULES.values())
def test_a_weight_that_no_worker_changed_stays_exact(kind):
    frozen = vector(*np.random.default_rng(0).normal(size=1000), 3e38)
    rule = kind(frozen, workers=7)
    for arrival in range(30):
        rule.merge(arrival % 7, frozen, None)
    assert np.array_equal(rule.weights, frozen)
