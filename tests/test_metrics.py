import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from lightning_kan.metrics import AUPR, average_precision


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([-math.inf, -2.0, -0.0, 0.0, 0.5, 40.0, 41.0, math.inf]), st.booleans())))
def test_equals_the_definition_in_exact_arithmetic(pairs):
    pairs = [*pairs, (0.5, True)]
    precisions = []
    for threshold in (score for score, label in pairs if label):
        flagged = [label for score, label in pairs if score >= threshold]
        precisions.append(Fraction(sum(flagged), len(flagged)))
    assert average_precision(*zip(*pairs, strict=True)) == pytest.approx(sum(precisions) / len(precisions), abs=1e-14)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_ties_in_any_type_equal_scikit_learn_in_float64(dtype):
    torch.manual_seed(0)
    labels = torch.rand(100_000) < 0.3
    scores = (30 + 3 * torch.randn(100_000) + labels).to(dtype)
    expected = average_precision_score(labels, scores.double())
    assert average_precision(scores, labels) == pytest.approx(expected, abs=1e-12)


def test_each_average_leaves_out_empty_labels():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(300, 3)), (rng.random((300, 3)) < [0.1, 0.3, 0.5]).astype(float)
    known = rng.random((300, 3)) < 0.7
    labels[~known] = scores[~known] = np.nan
    each = [average_precision_score(labels[known[:, i], i], scores[known[:, i], i]) for i in range(3)]
    assert average_precision(scores, labels, None) == pytest.approx(each)
    assert average_precision(scores, labels) == pytest.approx(np.mean(each))
    pooled = average_precision_score(labels[known], scores[known])
    assert average_precision(scores, labels, "micro") == pytest.approx(pooled)


def test_batches_are_ranked_together_with_no_guess_at_a_sigmoid():
    metric = AUPR()
    scores, labels = torch.tensor([-0.5]), torch.tensor([0])
    metric.update(scores, labels)
    metric.update(scores.fill_(0.2), labels.fill_(1))
    assert metric.compute().item() == 1
    metric.reset()
    metric.update(torch.zeros(10), torch.arange(10) < 3)
    assert metric.compute().item() == pytest.approx(0.3)


def test_the_input_is_not_reordered():
    scores = np.array([3.0, 1.0, 2.0])
    average_precision(scores, [0, 0, 1])
    assert scores.tolist() == [3, 1, 2]


@pytest.mark.parametrize("n", [0, 3])
def test_no_positives_is_nan_with_a_warning(n):
    with pytest.warns(UserWarning, match="no positive"):
        assert math.isnan(average_precision(torch.ones(n), torch.zeros(n)))


def test_a_label_without_positives_is_left_out_of_the_mean():
    with pytest.warns(UserWarning, match=r"labels \[0\]"):
        assert average_precision([[1, 1], [0, 2]], [[0, 1], [0, 0]]) == 0.5


@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        ([0.1, math.nan], [1, 0], "1 of 2 scores are NaN"),
        ([math.nan, 0.1], [1, 0], "1 of 2 scores are NaN"),
        ([math.nan, 0.1], [0, 0], "1 of 2 scores are NaN"),
        ([0.1, 0.2], [1, -1], "found -1"),
        ([0.1, 0.2], ["a", "b"], "labels must be real numbers"),
        ([[0.1, 0.2], [0.3, 0.4]], [0, 1], r"shaped \(2, 2\) do not match labels shaped \(2,\)"),
    ],
)
def test_bad_input_is_named(scores, labels, message):
    with pytest.raises(ValueError, match=message):
        average_precision(scores, labels)
