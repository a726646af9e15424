"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from lightning_kan import estimators

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore")]

_REPEATING = "repeating a row is not weighting it: it changes "
_WEIGHTS = "check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"
EXCEPTIONS = {
    "KAN": dict.fromkeys(_WEIGHTS, _REPEATING + "the validation split and the batches"),
    "Falkon": dict.fromkeys(_WEIGHTS, _REPEATING + "the columns' scales and the bandwidth"),
}
ESTIMATORS = [
    estimators.KANClassifier([8], members=1, max_steps=12, learning_rate=0.05),
    estimators.KANRegressor([8], members=1, max_steps=12, learning_rate=0.05),
    estimators.FalkonClassifier(40, regularization=1e-3),
    estimators.FalkonRegressor(40),
    estimators.NMF(2),
    estimators.MDS(),
    estimators.CoxLasso(path_length=3, tolerance=1e-10),
]


def exceptions(estimator):
    return next((known for name, known in EXCEPTIONS.items() if type(estimator).__name__.startswith(name)), {})


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=exceptions)
def test_it_passes(estimator, check):
    check(estimator)
