"""Each shortcut of planning gives what the plain NumPy call does."""

import numpy as np
import pytest

from lightning_kan.data.encoding.outliers import find_bulk, without_outliers
from lightning_kan.models import ordering

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "one row": [3.0],
    "constant": [2.0] * 5,
    "flag": [0.0, 0.0, 1.0, 0.0],
    "signed zeros": [0.0, -0.0, -1.0, 0.0, -0.0, 1e-40, -1e-40],
    "smooth": RANDOM.normal(size=1001),
    "ties": RANDOM.normal(size=1000).round(1),
    "heavy tails": RANDOM.standard_cauchy(500) ** 3,
    "fill value": np.where(RANDOM.random(500) < 0.7, -9999, RANDOM.normal(size=500)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_sorted_column_gives_the_plain_statistics(name, dtype):
    values = np.array(COLUMNS[name], dtype)
    *_, column = ordering.sorted_columns(np.column_stack([values + 1] * 20 + [values]))
    assert column.bulk() == find_bulk(values)
    assert np.array_equal(column.inliers(), np.sort(without_outliers(values.astype(float))))
    assert np.array_equal(column.distinct, np.unique(values))
    shares = [0, 0.25, 0.5, 1]
    np.testing.assert_allclose(ordering.quantiles(column.values, shares), np.quantile(values.astype(float), shares))
    assert np.array_equal(ordering.stable_order(values), np.argsort(values, kind="stable"))
    edges = np.sort(values[::5])
    assert np.array_equal(ordering.count_below(edges, values), np.searchsorted(edges, values))


@pytest.mark.parametrize("top", [3, 1 << 16, 1 << 40])
def test_integers_of_any_size_keep_the_order_of_their_ties(top):
    keys = np.tile(np.append(np.random.default_rng(0).integers(top, size=300), top), 3)
    assert np.array_equal(ordering.stable_order(keys), np.argsort(keys, kind="stable"))
